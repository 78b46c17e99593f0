/* Chooses a row of the table: a pure function of the request and the device. Of the rows that the
 * GPU can run and whose properties admit the request, it takes the one of the least cost. */
#pragma once

#include "table.h"

typedef struct KernelQuery {
  const char *op;
  const char *role;
  const void *request;     /* the role's struct of values; see DECLARE_ROLE */
  const char *forced_name; /* or null */
  bool portable_only;
  /* Null for no preference. Ties go to the more specific target, and then to the first listed. */
  float (*cost)(const KernelRow *row, const void *work);
  const void *work; /* what that needs to know */
} KernelQuery;

/* A refusal names the first property that no row admits together with those before it. */
cubinet_status match_kernel(const KernelQuery *query, const cubinet_device *device,
                            const KernelRow **row);

/* The same without a forced name or a refusal: null if there is none. */
const KernelRow *find_kernel(const KernelQuery *query, const cubinet_device *device);

/* Null if there is none. */
const KernelRow *row_named(const char *name);

/* For an operator whose call launches several roles: `name`, unless it forces another of them. */
const char *forced_in_role(const char *name, const char *op, const char *role);

/* Matches the kernel of `role`, a role without properties, that goes with `main`. It prefers that
 * one's target. */
cubinet_status find_helper(const KernelRow *main, const char *role, const cubinet_device *device,
                           const KernelRow **helper);

/* Whether automatic selection could reach the row on this GPU. */
bool is_selectable(const KernelRow *row, const cubinet_device *device);

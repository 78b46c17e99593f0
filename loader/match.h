/* Chooses a row of the table: a pure function of the request and the device. It filters by what
 * the GPU can run and by the rows' properties, then ranks by target and by the operator's cost. */
#ifndef CUBINET_MATCH_H
#define CUBINET_MATCH_H

#include "table.h"

typedef struct KernelQuery {
  const char *op;
  const char *role;
  const int *demands; /* a value for each of the role's first properties, in their order */
  int demand_count;
  const char *forced_name; /* or null */
  bool portable_only;
  int (*cost)(const KernelRow *row, const void *work); /* or null; lower wins, then order */
  const void *work;                                    /* what that needs to know */
} KernelQuery;

/* A refusal names the first demand that no row meets together with those before it. */
cubinet_status match_kernel(const KernelQuery *query, const cubinet_device *device,
                            const KernelRow **row);

/* Null if there is none. */
const KernelRow *row_named(const char *name);

/* The kernel of `role`, a role without properties, that goes with `main`: same operator and
 * target. */
cubinet_status find_helper(const KernelRow *main, const char *role, const KernelRow **helper);

/* Whether automatic selection could reach the row on this GPU. */
bool is_selectable(const KernelRow *row, const cubinet_device *device);

#endif

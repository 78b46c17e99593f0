/* The launches that make up one call, with their parameters. An operator fills a plan, and may have
 * another operator add to it; this reports it or carries it out. */
#pragma once

#include "context.h"

enum { PLAN_STORAGE_BYTES = 2304, PARAMS_ALIGNMENT = 128 };

typedef struct Launch {
  const KernelRow *row;
  void *params; /* in the plan's storage */
  uint32_t grid[3];
  uint32_t threads; /* if fewer than the row's, they take as much less shared memory */
  uint32_t cluster; /* blocks, along y; 0 for none */
  /* A kernel that starts early gets the first places that become free, so a few blocks crowd on a
   * part of the GPU. This makes it wait. */
  bool starts_late;
} Launch;

typedef struct Plan {
  _Alignas(PARAMS_ALIGNMENT) char storage[PLAN_STORAGE_BYTES];
  size_t stored_bytes;
  const cubinet_device *device; /* while it is being made */
  const ContextScope *scope;    /* null for a query */
  Launch launches[CUBINET_MAX_LAUNCHES];
  int launch_count;
  int main_launch;
  bool starts_early; /* under the caller's previous kernel */
  size_t workspace_bytes;
} Plan;

void start_plan(Plan *plan, const cubinet_device *device, const ContextScope *scope,
                bool starts_early);

/* The SMs that a call plans for. A budget of 0 stands for all. */
static inline int usable_sms(const Plan *plan, int sm_budget) {
  return sm_budget != 0 && sm_budget < plan->device->sm_count ? sm_budget : plan->device->sm_count;
}

/* Zeroed room for parameters, and for whatever binding them needs. The first starts the storage.
 * An operator asserts that all of its own fit. */
void *store(Plan *plan, size_t bytes);

/* Returns the offset of so many more bytes of workspace, which is a multiple of 16. */
size_t reserve(Plan *plan, size_t bytes);

/* Several launches may share their `params`. */
Launch *add_launch(Plan *plan, const KernelRow *row, void *params, int x, int y, int z);

cubinet_status report_plan(const Plan *plan, cubinet_plan *result);

cubinet_status check_workspace(const Plan *plan, const void *workspace, uint64_t bytes);

/* The most blocks that a cluster of this kernel can have in the call's context. A green context may
 * allow fewer than its GPU. */
cubinet_status largest_cluster(const KernelRow *row, const ContextScope *scope, int *blocks);

/* All kernels are loaded before the first is launched. */
cubinet_status run_plan(const Plan *plan);

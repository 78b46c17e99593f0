/* The launches that make up one call. An operator fills a plan; this reports it or carries it out.
 */
#ifndef CUBINET_PLAN_H
#define CUBINET_PLAN_H

#include "context.h"

typedef struct Launch {
  const KernelRow *row;
  uint32_t grid[3];
  uint32_t threads; /* if fewer than the row's, they take as much less shared memory */
  uint32_t cluster; /* blocks, along y; 0 for none */
} Launch;

typedef struct Plan {
  Launch launches[CUBINET_MAX_LAUNCHES];
  int launch_count;
  int main_launch;
  size_t workspace_bytes;
} Plan;

static inline void add_launch(Plan *plan, const KernelRow *row, int x, int y, int z) {
  plan->launches[plan->launch_count++] =
      (Launch){row, {(uint32_t)x, (uint32_t)y, (uint32_t)z}, (uint32_t)row->threads};
}

cubinet_status report_plan(const Plan *plan, cubinet_plan *result);

cubinet_status check_workspace(const Plan *plan, const void *workspace, uint64_t bytes);

/* The most blocks that a cluster of this kernel can have in the call's context. A green context may
 * allow fewer than its GPU. */
cubinet_status largest_cluster(const KernelRow *row, const ContextScope *scope, int *blocks);

/* Every launch gets the same `params`, or as much of their start as it takes. All kernels are
 * loaded before the first is launched. */
cubinet_status run_plan(const Plan *plan, const ContextScope *scope, void *params,
                        size_t params_bytes);

/* For CUBINET_LOG: one line with the request, the launches and the reason for the choice. */
void log_plan(const Plan *plan, const Phrase *request, const Phrase *reason);

#endif

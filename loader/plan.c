#include "plan.h"

#include <inttypes.h>
#include <string.h>

#include "sized.h"

void start_plan(Plan *plan, const cubinet_device *device, const ContextScope *scope,
                bool starts_early) {
  plan->starts_early = starts_early;
  plan->device = device;
  plan->scope = scope;
  plan->stored_bytes = plan->workspace_bytes = 0;
  plan->launch_count = plan->main_launch = 0;
}

void *store(Plan *plan, size_t bytes) {
  const size_t offset = (plan->stored_bytes + PARAMS_ALIGNMENT - 1) & -(size_t)PARAMS_ALIGNMENT;
  plan->stored_bytes = offset + bytes;
  return memset(plan->storage + offset, 0, bytes);
}

size_t reserve(Plan *plan, size_t bytes) {
  const size_t offset = (plan->workspace_bytes + 15) & -(size_t)16;
  plan->workspace_bytes = offset + bytes;
  return offset;
}

Launch *add_launch(Plan *plan, const KernelRow *row, void *params, int x, int y, int z) {
  Launch *launch = &plan->launches[plan->launch_count++];
  *launch = (Launch){row, params, {(uint32_t)x, (uint32_t)y, (uint32_t)z}, (uint32_t)row->threads};
  return launch;
}

static uint32_t shared_bytes_of(const Launch *launch) {
  return (uint32_t)launch->row->shared_bytes * launch->threads / (uint32_t)launch->row->threads;
}

cubinet_status report_plan(const Plan *plan, cubinet_plan *result) {
  cubinet_plan report = {.launch_count = plan->launch_count,
                         .main_launch = plan->main_launch,
                         .workspace_bytes = plan->workspace_bytes};
  for (int i = 0; i < plan->launch_count; ++i) {
    report.launches[i].kernel = row_index(plan->launches[i].row);
    report.launches[i].threads = plan->launches[i].threads;
    report.launches[i].shared_bytes = shared_bytes_of(&plan->launches[i]);
    report.launches[i].cluster = plan->launches[i].cluster;
    memcpy(report.launches[i].grid, plan->launches[i].grid, sizeof report.launches[i].grid);
  }
  return write_sized(SIZED_TYPE(cubinet_plan, launches), &report, result);
}

cubinet_status check_workspace(const Plan *plan, const void *workspace, uint64_t bytes) {
  if (bytes < plan->workspace_bytes)
    return FAIL(CUBINET_WORKSPACE_TOO_SMALL,
                "workspace_bytes is %" PRIu64 ", but this call needs %zu", bytes,
                plan->workspace_bytes);
  if (workspace == NULL && plan->workspace_bytes != 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "workspace is null, but this call needs %zu bytes of it",
                plan->workspace_bytes);
  return CUBINET_OK;
}

cubinet_status largest_cluster(const KernelRow *row, const ContextScope *scope, int *blocks) {
  DriverFunction function = NULL;
  TRY(load_kernel(scope->state, row, &function));
  const DriverLaunchConfig config = {.grid = {1, 1, 1},
                                     .block = {(unsigned)row->threads, 1, 1},
                                     .shared_bytes = (unsigned)row->shared_bytes,
                                     .stream = scope->stream};
  return DRIVER_CALL(cuOccupancyMaxPotentialClusterSize, blocks, function, &config);
}

static cubinet_status start(const Launch *launch, DriverFunction function, bool may_start_early,
                            DriverStream stream) {
  void *params = launch->params;
  const unsigned threads = launch->threads, shared_bytes = shared_bytes_of(launch);
  const uint32_t *grid = launch->grid;
  DriverLaunchAttribute attributes[2];
  unsigned count = 0;
  if (may_start_early && launch->row->is_dependent_launch && !launch->starts_late)
    attributes[count++] =
        (DriverLaunchAttribute){DRIVER_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
  if (launch->cluster != 0)
    attributes[count++] = (DriverLaunchAttribute){DRIVER_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                                  {1, (int)launch->cluster, 1}};
  if (count == 0)
    return DRIVER_CALL(cuLaunchKernel, function, grid[0], grid[1], grid[2], threads, 1, 1,
                       shared_bytes, stream, &params, NULL);
  const DriverLaunchConfig config = {
      {grid[0], grid[1], grid[2]}, {threads, 1, 1}, shared_bytes, stream, attributes, count};
  return DRIVER_CALL(cuLaunchKernelEx, &config, function, &params, NULL);
}

cubinet_status run_plan(const Plan *plan) {
  DriverFunction functions[CUBINET_MAX_LAUNCHES] = {0};
  for (int i = 0; i < plan->launch_count; ++i) {
    const Launch *launch = &plan->launches[i];
    if ((const char *)launch->params + launch->row->params_bytes >
        plan->storage + plan->stored_bytes)
      return FAIL(CUBINET_BAD_IMAGE, "%s takes %d bytes of parameters, but the loader has fewer",
                  launch->row->name, launch->row->params_bytes);
    TRY(load_kernel(plan->scope->state, launch->row, &functions[i]));
  }
  for (int i = 0; i < plan->launch_count; ++i)
    TRY(start(&plan->launches[i], functions[i], i > 0 || plan->starts_early, plan->scope->stream));
  return CUBINET_OK;
}

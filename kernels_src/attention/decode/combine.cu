// Finishes the requests that the decode kernel left in splits, on that kernel's grid (task.cuh).
// There is no shared memory and no barrier. A thread waits for the decode kernel before it reads a
// split, and writes only rows that the decode kernel does not.
//
// A variant defines HAS_OPTIONS. With both paths in one kernel, short plain calls take 0.25 us
// more.
#include "attention/decode/task.cuh"
#include "common/kernel.cuh"

namespace {

constexpr int kWarps = 4; // 2 and 8 measured the same, within 0.5 us
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kBlocksPerSm = 4;
constexpr int kRegisters = ptx::kHasDependentLaunch ? 56 : 64; // to fit beside the decode kernel

DEVICE void combine(const AttentionParams &params) {
  const Task task = find_task(params);
  if (task.splits < 2)
    return;
  const RowGroup rows = find_rows(params, task.request.queries);
  combine_rows(params, locate_splits(params, task, rows), rows.count,
               find_warp_index() * task.blocks + task.rank, kWarps * task.blocks,
               [&](int row) { return locate_result(params, task.request, rows, row); });
}

} // namespace

#if HAS_OPTIONS
#define ROLE "options_combine"
#else
#define ROLE "combine"
#endif

KERNEL_TRAITS(.op = "attention", .role = ROLE, .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(AttentionParams), .threads = kThreads,
              .blocks_per_sm = kBlocksPerSm, .is_dependent_launch = ptx::kHasDependentLaunch)

KERNEL_ENTRY(AttentionParams, kRegisters) {
  ptx::griddep_launch_dependents();
  combine(knowing_options(params, HAS_OPTIONS));
  end_after_splits();
}

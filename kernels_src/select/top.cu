// A block makes one list from its row of scores; see top.cuh.
#include "common/kernel.cuh"
#include "select/top.cuh"

constexpr int kWarps = 32;

KERNEL_TRAITS(.op = "select_keys", .role = "top", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(SelectParams), .threads = kWarps * kWarpLanes,
              .shared_bytes = sizeof(TopShared), .blocks_per_sm = 1,
              .is_dependent_launch = ptx::kHasDependentLaunch)

KERNEL_ENTRY(SelectParams, 64) {
  await_previous_kernel();
  const i64 number = i64(blockIdx.x) * params.lists + blockIdx.y;
  write_list<kWarps>(params, Sight(params, int(blockIdx.x)),
                     params.scores + number * params.scores_stride, number);
}

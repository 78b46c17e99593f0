// Sorts the columns by their group, keeping the order within each. Warp x lists those of group x.
// There is no shared memory and no barrier, and the packing kernel starts after this one has ended.
#include "common/kernel.cuh"
#include "common/warp.cuh"
#include "pack/params.h"
#include "ptx/memory.cuh"

KERNEL_TRAITS(.op = "pack", .role = "order", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(PackParams), .threads = kWarpLanes, .blocks_per_sm = 16,
              .is_dependent_launch = ptx::kHasDependentLaunch)

KERNEL_ENTRY(PackParams, 32) {
  await_previous_kernel();
  const int group = int(blockIdx.x);
  int next = group * params.group_size;
#pragma unroll 4
  for (int first = 0; first < params.k; first += kWarpLanes) {
    const int column = first + lane_index();
    const bool is_member =
        column < params.k && ptx::load_constant(params.group_index + column) == group;
    const u32 members = ptx::ballot(is_member);
    if (is_member)
      params.packed.order[next + rank_among(members)] = column;
    next += __popc(members);
  }
}

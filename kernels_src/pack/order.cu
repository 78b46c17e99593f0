// Sorts the columns by their group, keeping the order within each. Warp x lists those of group x,
// and then its padding. The packing kernel starts after this one has ended.
//
// Where groups are uneven, a warp first counts the columns of all groups in shared memory, between
// warp barriers.
#include "common/kernel.cuh"
#include "common/warp.cuh"
#include "pack/params.h"
#include "ptx/memory.cuh"

namespace {

using GroupSizes = int[MOST_UNEVEN_GROUPS];

DEVICE int padded(const PackParams &params, int columns) {
  return (columns + params.group_size - 1) / params.group_size * params.group_size;
}

DEVICE int count_columns_before(const PackParams &params, int group) {
  auto &sizes = *reinterpret_cast<GroupSizes *>(ptx::shared_memory());
  for (int i = lane_index(); i < group; i += kWarpLanes)
    sizes[i] = 0;
  ptx::sync_warp();
  for (int column = lane_index(); column < params.k; column += kWarpLanes)
    if (const int own = ptx::load_constant(params.group_index + column); u32(own) < u32(group))
      ptx::red_add_one(ptx::shared_address(&sizes[own]));
  ptx::sync_warp();
  int columns = 0;
  for (int i = lane_index(); i < group; i += kWarpLanes)
    columns += padded(params, sizes[i]);
  return from_lane(running_sum(columns), kWarpLanes - 1);
}

} // namespace

KERNEL_TRAITS(.op = "pack", .role = "order", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(PackParams), .threads = kWarpLanes,
              .shared_bytes = sizeof(GroupSizes), .blocks_per_sm = 4,
              .is_dependent_launch = ptx::kHasDependentLaunch)

KERNEL_ENTRY(PackParams, 32) {
  await_previous_kernel();
  const int group = int(blockIdx.x);
  int next = params.is_uneven ? count_columns_before(params, group) : group * params.group_size;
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
  const int end = min(padded(params, next), params.depth);
  for (int column = next + lane_index(); column < end; column += kWarpLanes)
    params.packed.order[column] = -1;
}

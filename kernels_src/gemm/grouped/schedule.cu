// Cuts each expert's rows into tiles and, where slots name their experts, sorts the slots into a
// list. Every block counts all slots, and then lists its own share of them. The order of an
// expert's slots may differ from call to call, but no result depends on it.
//
// Shared memory holds four numbers for each expert, and the warps' totals for a running sum. A
// barrier ends each step.
#include "common/experts.cuh"
#include "common/kernel.cuh"
#include "common/warp.cuh"
#include "gemm/grouped/params.h"
#include "ptx/tickets.cuh"

namespace {

constexpr int kThreads = 1024;
constexpr int kOwnExperts = MOST_EXPERTS / kThreads; // adjacent ones

struct SharedStorage {
  int counts[MOST_EXPERTS];
  int listed[MOST_EXPERTS]; // by the blocks before, and then by this one
  int firsts[MOST_EXPERTS];
  int first_tiles[MOST_EXPERTS];
  int of_warps[2][kThreads / kWarpLanes];
};

template <class Use>
DEVICE void for_each_slot(const ScheduleParams &params, int begin, int end, Use use) {
  constexpr int kLoads = 8;
#pragma unroll 1
  for (int first = begin + int(threadIdx.x); first < end; first += kLoads * kThreads) {
    int experts[kLoads];
    find_experts(experts, params.ids, u32(first), kThreads, u32(end));
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      if (experts[i] >= 0)
        use(first + i * kThreads, experts[i]);
  }
}

DEVICE void count_slots(SharedStorage &shared, const ScheduleParams &params, int begin, int end) {
  for_each_slot(params, begin, end, [&](int, int expert) {
    ptx::red_add_one(ptx::shared_address(&shared.counts[expert]));
  });
  ptx::sync_block();
}

// Numbers outside the matrix are cut off at its ends.
DEVICE void read_ranges(SharedStorage &shared, const ScheduleParams &params) {
  const auto number = [&](int expert) {
    return clamped(ptx::load_fresh(params.numbers + expert), 0, params.rows);
  };
  for (int expert = int(threadIdx.x); expert < params.ids.experts; expert += kThreads) {
    const int before = params.grouping == ROWS_BY_END && expert > 0 ? number(expert - 1) : 0;
    const int first = (before + params.alignment - 1) / params.alignment * params.alignment;
    shared.firsts[expert] = first;
    shared.listed[expert] = 0;
    shared.counts[expert] = params.grouping == ROWS_BY_ID ? 0 : max(number(expert) - first, 0);
  }
}

// Writes the sum of size(e) over the experts before each.
template <class Size>
DEVICE void sum_before(int (&sums)[MOST_EXPERTS], int (&of_warps)[kWarpLanes], int experts,
                       Size size) {
  const int first = int(threadIdx.x) * kOwnExperts, end = min(first + kOwnExperts, experts);
  int own = 0;
  for (int expert = first; expert < end; ++expert)
    own += size(expert);
  const int in_warp = running_sum(own), warp = int(threadIdx.x) / kWarpLanes;
  if (lane_index() == kWarpLanes - 1)
    of_warps[warp] = in_warp;
  ptx::sync_block();
  const int earlier_warps = running_sum(lane_index() < warp ? of_warps[lane_index()] : 0);
  int sum = from_lane(earlier_warps, kWarpLanes - 1) + in_warp - own;
  for (int expert = first; expert < end; ++expert) {
    sums[expert] = sum;
    sum += size(expert);
  }
}

// It belongs to the last expert that starts at or before it.
DEVICE GroupTile find_tile(const SharedStorage &shared, const ScheduleParams &params, int tile) {
  int expert = 0;
#pragma unroll 1
  for (int step = MOST_EXPERTS / 2; step > 0; step /= 2)
    if (expert + step < params.ids.experts && shared.first_tiles[expert + step] <= tile)
      expert += step;
  const int before = (tile - shared.first_tiles[expert]) * params.tile_tokens;
  return {expert, shared.firsts[expert] + before,
          clamped(shared.counts[expert] - before, 0, params.tile_tokens)};
}

} // namespace

KERNEL_TRAITS(.op = "grouped_gemm", .role = "schedule", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(ScheduleParams), .threads = kThreads,
              .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = 1,
              .is_dependent_launch = ptx::kHasDependentLaunch)

KERNEL_ENTRY(ScheduleParams, 64) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  const bool sorts = params.grouping == ROWS_BY_ID;
  await_previous_kernel();
  read_ranges(shared, params);
  ptx::sync_block();
  const int begin = min(int(blockIdx.x) * params.block_slots, params.rows);
  if (begin > 0) {
    count_slots(shared, params, 0, begin);
    for (int expert = int(threadIdx.x); expert < params.ids.experts; expert += kThreads)
      shared.listed[expert] = shared.counts[expert];
    ptx::sync_block();
  }
  if (sorts) {
    count_slots(shared, params, begin, params.rows);
    sum_before(shared.firsts, shared.of_warps[0], params.ids.experts,
               [&](int expert) { return shared.counts[expert]; });
  }
  // The bound keeps ends that go back and forth from overflowing the sum.
  sum_before(shared.first_tiles, shared.of_warps[1], params.ids.experts, [&](int expert) {
    return min((shared.counts[expert] + params.tile_tokens - 1) / params.tile_tokens,
               params.tile_count);
  });
  ptx::sync_block();
  for (int tile = int(threadIdx.x); blockIdx.x == 0 && tile < params.tile_count; tile += kThreads)
    params.tiles[tile] = find_tile(shared, params, tile);
  if (!sorts)
    return;
  for_each_slot(params, begin, min(begin + params.block_slots, params.rows),
                [&](int slot, int expert) {
                  const int place =
                      shared.firsts[expert] +
                      int(ptx::atom_shared_add_one(ptx::shared_address(&shared.listed[expert])));
                  params.slots[place] = slot;
                  if (params.places != nullptr)
                    params.places[slot] = place;
                });
}

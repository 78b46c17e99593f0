// Finishes the requests that a latent kernel left in splits.
//
// Blocks find their request as for decode (task.cuh), and x divides its rows. Here there are many
// wide rows, so a warp keeps to one, and loads slices of 128 channels. Where there are many splits,
// several warps divide them: one barrier publishes their parts, and another frees the room. A
// thread waits for the latent kernel before it reads a split.
#include "attention/decode/task.cuh"
#include "attention/latent/items.cuh"
#include "common/kernel.cuh"

namespace {

constexpr int kWarps = 4;
constexpr int kSliceChannels = 4 * kWarpLanes, kRowSlices = kValueChannels / kSliceChannels;
constexpr int kLoads = 16; // that a lane has in flight

struct SharedStorage {
  float4 values[kWarps][kWarpLanes];
  float2 stats[kWarps];
};

// Merges every `ways`-th run of splits, from run `way` on. Each lane of a run weighs one split.
template <int kSlices>
DEVICE void merge_runs(Partial (&totals)[kSlices], const AttentionParams &params,
                       const Splits &splits, int way, int ways, int row, int channel) {
  constexpr int kRun = kLoads / kSlices;
#pragma unroll 1
  for (int first = way * kRun; first < splits.count; first += ways * kRun) {
    const auto cell = [&](int i) {
      return PartialCell(params, row + splits.start(first + i), channel);
    };
    ptx::griddep_wait();
    const int own = lane_index() % kRun;
    const float2 stats =
        first + own < splits.count ? cell(own).load_stats() : float2{kLowestScore, 0};
    float4 values[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      values[i] = first + i / kSlices < splits.count
                      ? cell(i / kSlices).load_values(i % kSlices * kSliceChannels)
                      : float4{};

    const float base = fmaxf(totals[0].base, max_over_lanes(stats.x, 1, kRun));
    const float factor = ptx::exp2(stats.x - base), shrink = ptx::exp2(totals[0].base - base);
    const float sum = fmaf(totals[0].sum, shrink, sum_over_lanes(factor * stats.y, 1, kRun));
#pragma unroll
    for (Partial &total : totals)
      total = {base, sum, times(total.values, shrink)};
#pragma unroll
    for (int split = 0; split < kRun; ++split) {
      const float weight = from_lane(factor, split);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        totals[slice].add_values(weight, values[split * kSlices + slice]);
    }
  }
}

// The first of each `ways` warps gets their total.
DEVICE Partial merge_warps(const Partial &own, int warp, int ways) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  shared.values[warp][lane_index()] = own.values;
  if (lane_index() == 0)
    shared.stats[warp] = {own.base, own.sum};
  ptx::sync_block();
  Partial parts[kWarps] = {own};
#pragma unroll
  for (int i = 1; i < kWarps; ++i)
    if (i < ways && warp + i < kWarps)
      parts[i] = {shared.stats[warp + i].x, shared.stats[warp + i].y,
                  shared.values[warp + i][lane_index()]};
  ptx::sync_block();
  return merge(parts);
}

// A unit is kSlices slices of a row, and 2^way_shift warps share it.
template <int kSlices>
DEVICE void combine_units(const AttentionParams &params, const Task &task, int way_shift) {
  constexpr int kRowUnits = kRowSlices / kSlices;
  const RowGroup rows = find_lap_rows(params, task.request, params.combined_rows);
  const Splits splits = locate_splits(params, task, rows);
  const int warp = find_warp_index(), ways = 1 << way_shift, way = warp & (ways - 1);
  const int at_once = kWarps >> way_shift;
  // The units are a multiple of at_once wherever warps meet.
#pragma unroll 1
  for (int unit = task.rank * at_once + (warp >> way_shift); unit < rows.count * kRowUnits;
       unit += task.blocks * at_once) {
    const int row = unit / kRowUnits,
              channel = unit % kRowUnits * kSliceChannels + 4 * lane_index();
    const ResultRow result = locate_result(params, item_of_rows(task.request, rows), row);
    Partial totals[kSlices];
    merge_runs(totals, params, splits, way, ways, row, channel);
    if (ways > 1)
      totals[0] = merge_warps(totals[0], warp, ways);
    if (way != 0)
      continue;
    const float factor = finish_row(params, result, totals[0].base, totals[0].sum, channel == 0);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      store_channels(params, row_address(params.out, result.token, result.head), result.head,
                     output_scale(params, result), channel + slice * kSliceChannels,
                     times(totals[slice].values, factor));
  }
}

DEVICE void combine(const AttentionParams &params) {
  const Task task = find_task(params);
  if (task.splits > kLoads / kRowSlices)
    combine_units<1>(params, task, int(task.splits > kLoads) + int(task.splits > 2 * kLoads));
  else if (task.splits > 1)
    combine_units<kRowSlices>(params, task, 0);
}

} // namespace

KERNEL_TRAITS(.op = "attention", .role = "latent_combine", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(AttentionParams), .threads = kWarpLanes * kWarps,
              .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = 4,
              .is_dependent_launch = ptx::kHasDependentLaunch)

KERNEL_ENTRY(AttentionParams, 128) {
  ptx::griddep_launch_dependents();
  if (LAID_LAST(params.has_options > NO_OPTIONS))
    combine(knowing_options(params, true, true));
  else
    combine(knowing_options(params, false));
  end_after_splits();
}

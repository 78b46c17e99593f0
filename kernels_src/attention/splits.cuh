// Merges the splits of some rows from the workspace into the output, for the combining kernels.
#pragma once

#include "attention/output.cuh"
#include "ptx/launch.cuh"

constexpr int kSplitsPerLoad = 4; // that one lane has in flight

// Where each split starts among the workspace's rows.
struct Splits {
  int count;
  int first;
  int later; // split i > 0 is at later + i * stride
  int stride;

  DEVICE int start(int split) const { return split == 0 ? first : later + split * stride; }
};

// Merges splits `first`, `first + stride` and so on, for four channels of one row. A load past the
// last split repeats it and is then ignored, which leaves no branch behind the wait.
template <class List>
DEVICE Partial merge_splits(const AttentionParams &params, const List &splits, int first,
                            int stride, int row, int channel) {
  Partial total;
#pragma unroll 1
  for (int round = 0; round < splits.count; round += kSplitsPerLoad * stride) {
    const auto split = [&](int i) { return round + first + i * stride; };
    const auto cell = [&](int i) {
      return PartialCell(params, row + splits.start(min(split(i), splits.count - 1)), channel);
    };
    const PartialCell cells[kSplitsPerLoad] = {cell(0), cell(1), cell(2), cell(3)};
    Partial parts[kSplitsPerLoad + 1] = {total};
    ptx::sync_warp(); // these keep the loads together, straight after the wait
    ptx::griddep_wait();
#pragma unroll
    for (int i = 0; i < kSplitsPerLoad; ++i)
      parts[i + 1] = cells[i].load();
    ptx::sync_warp();
#pragma unroll
    for (int i = 0; i < kSplitsPerLoad; ++i)
      parts[i + 1].base = split(i) < splits.count ? parts[i + 1].base : minus_infinity();
    total = merge(parts);
  }
  return total;
}

// This warp is number `rank` of the `warps` that divide the rows. locate(row) gives a ResultRow.
template <class List = Splits, class Locate>
DEVICE void combine_rows(const AttentionParams &params, const List &splits, int rows, int rank,
                         int warps, Locate locate) {
  // A cell is four channels of one row. As many lanes work on each as the splits need, and as the
  // warps have.
  const u32 cells_per_row = u32(params.head_dim_v) / 4;
  const int cells = rows * int(cells_per_row);
  const int needed = 32 - __clz((splits.count - 1) / kSplitsPerLoad);
  const int spare = 31 - __clz(int(u32(warps) * kWarpLanes / u32(max(cells, 1))));
  const int lane_shift = clamped(min(needed, spare), 0, 5);
  const int cells_per_warp = kWarpLanes >> lane_shift;
  const int first_split = lane_index() >> (5 - lane_shift);

#pragma unroll 1
  for (int base = rank * cells_per_warp; base < cells; base += warps * cells_per_warp) {
    const int own = base + (lane_index() & (cells_per_warp - 1));
    const u32 cell = u32(min(own, cells - 1));
    const int row = int(cell / cells_per_row), channel = int(cell % cells_per_row * 4);
    const ResultCell result(params, locate(row), channel);
    const Partial total = merge_over_lanes(
        merge_splits(params, splits, first_split, 1 << lane_shift, row, channel), cells_per_warp);
    if (own < cells && first_split == 0)
      result.store(total);
  }
}

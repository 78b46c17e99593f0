// Merges the pieces of some rows from the workspace into the output, for the combining kernels.
#pragma once

#include "attention/output.cuh"
#include "ptx/launch.cuh"

constexpr int kPiecesPerLoad = 4; // that one lane has in flight

// Where each piece starts among the workspace's rows.
struct Pieces {
  int count;
  int first;
  int later; // piece i > 0 is at later + i * stride
  int stride;

  DEVICE int start(int piece) const { return piece == 0 ? first : later + piece * stride; }
};

// Merges pieces `first`, `first + stride` and so on, for four channels of one row. A load past
// the last piece repeats it and is then ignored, which leaves no branch behind the wait.
DEVICE Partial merge_pieces(const AttentionParams &params, const Pieces &pieces, int first,
                            int stride, int row, int channel) {
  Partial total;
#pragma unroll 1
  for (int round = 0; round < pieces.count; round += kPiecesPerLoad * stride) {
    const auto piece = [&](int i) { return round + first + i * stride; };
    const auto cell = [&](int i) {
      return PartialCell(params, row + pieces.start(min(piece(i), pieces.count - 1)), channel);
    };
    const PartialCell cells[kPiecesPerLoad] = {cell(0), cell(1), cell(2), cell(3)};
    Partial parts[kPiecesPerLoad + 1] = {total};
    ptx::await_previous_kernel();
#pragma unroll
    for (int i = 0; i < kPiecesPerLoad; ++i) {
      parts[i + 1] = cells[i].load();
      parts[i + 1].base = piece(i) < pieces.count ? parts[i + 1].base : minus_infinity();
    }
    total = merge(parts);
  }
  return total;
}

// This warp is number `rank` of the `warps` that divide the rows. locate(row) gives a ResultRow.
template <class Locate>
DEVICE void combine_rows(const AttentionParams &params, const Pieces &pieces, int rows, int rank,
                         int warps, Locate locate) {
  // A cell is four channels of one row. As many lanes work on each as the pieces need, and as the
  // warps have.
  const u32 cells_per_row = u32(params.head_dim_v) / 4;
  const int cells = rows * int(cells_per_row);
  const int needed = 32 - __clz((pieces.count - 1) / kPiecesPerLoad);
  const int spare = 31 - __clz(int(u32(warps) * kWarpLanes / u32(max(cells, 1))));
  const int lane_shift = clamped(min(needed, spare), 0, 5);
  const int cells_per_warp = kWarpLanes >> lane_shift;
  const int first_piece = lane_index() >> (5 - lane_shift);

#pragma unroll 1
  for (int base = rank * cells_per_warp; base < cells; base += warps * cells_per_warp) {
    const int own = base + (lane_index() & (cells_per_warp - 1));
    const u32 cell = u32(min(own, cells - 1));
    const int row = int(cell / cells_per_row), channel = int(cell % cells_per_row * 4);
    const ResultCell result(params, locate(row), channel);
    const Partial total = merge_over_lanes(
        merge_pieces(params, pieces, first_piece, 1 << lane_shift, row, channel), cells_per_warp);
    if (own < cells && first_piece == 0)
      result.store(total);
  }
}

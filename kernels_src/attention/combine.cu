// Finishes the requests that the decode kernel left in pieces.
//
// It runs on the decode kernel's grid and derives the same shares from the lengths, so it reads
// only slots that were just written and the workspace needs no clearing. A request in n pieces is
// continued by n - 1 shares, whose blocks divide its output among them: however ragged the batch,
// every block reads about the same number of bytes. There is no shared memory and no barrier.
#include "attention/output.cuh"
#include "attention/schedule.cuh"
#include "common/kernel.cuh"
#include "ptx/launch.cuh"

namespace {

#ifndef X_CWARPS
#define X_CWARPS 8
#endif
constexpr int kWarps = X_CWARPS;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kBlocksPerSm = 4;
constexpr int kPiecesPerLoad = 4; // that one lane has in flight

// The shares that hold a request.
struct Pieces {
  int first_share;
  int count;
};

DEVICE Pieces find_pieces(const AttentionParams &params, const Share &share) {
  const u32 begin = blockIdx.z * u32(share.full_steps) - u32(share.first_step);
  const u32 last = begin + u32(request_steps(params, share.request)) - 1;
  const int first_share = int(begin / u32(share.full_steps));
  return {first_share, int(last / u32(share.full_steps)) - first_share + 1};
}

// Merges pieces `first`, `first + stride` and so on, for four channels of one head.
DEVICE Partial merge_pieces(const AttentionParams &params, const Pieces &pieces, int first,
                            int stride, int head, int channel) {
  Partial total;
  for (int base = first; base < pieces.count; base += kPiecesPerLoad * stride) {
    Partial parts[kPiecesPerLoad + 1] = {total};
    ptx::await_previous_kernel();
#pragma unroll
    for (int i = 0; i < kPiecesPerLoad; ++i) {
      const int piece = base + i * stride;
      const int slot = partial_slot(pieces.first_share + piece, piece == 0);
      if (piece < pieces.count)
        parts[i + 1] = PartialCell(params, slot, head, channel).load();
    }
    total = merge(parts);
  }
  return total;
}

} // namespace

KERNEL_TRAITS("attention", "combine",
              KERNEL_PORTABLE | (ptx::kHasDependentLaunch ? KERNEL_DEPENDENT_LAUNCH : 0), kThreads,
              0, kBlocksPerSm, sizeof(AttentionParams), {})

KERNEL_ENTRY(AttentionParams, kThreads, kBlocksPerSm) {
  // The first share continues nothing. Its blocks still wait, so that the end of this kernel
  // always means the end of the call.
  if (blockIdx.z == 0) {
    ptx::await_previous_kernel();
    return;
  }
  const Share share = find_share(params);
  if (share.steps <= 0 || share.first_step == 0)
    return;
  const Pieces pieces = find_pieces(params, share);
  const HeadGroup heads = find_head_group(params);

  // A cell is four channels of one head. The more pieces, the more lanes work on each cell.
  int lanes_per_cell = 1;
  while (lanes_per_cell < kWarpLanes && lanes_per_cell * kPiecesPerLoad < pieces.count)
    lanes_per_cell *= 2;
  const int cells_per_warp = kWarpLanes / lanes_per_cell;
  const int cells_per_head = params.head_dim_v / 4;
  const int cells = heads.count * cells_per_head;
  const int blocks = pieces.count - 1;
  const int rank = find_warp_index() * blocks + int(blockIdx.z) - pieces.first_share - 1;
  const int first_piece = lane_index() / cells_per_warp;

  for (int base = rank * cells_per_warp; base < cells; base += kWarps * blocks * cells_per_warp) {
    const int cell = base + lane_index() % cells_per_warp;
    const int head = heads.first + cell / cells_per_head;
    const int channel = cell % cells_per_head * 4;
    Partial total;
    if (cell < cells)
      total = merge_pieces(params, pieces, first_piece, lanes_per_cell, head, channel);
    total = merge_over_lanes(total, cells_per_warp);
    if (cell < cells && first_piece == 0)
      store_result(params, share.request, head, channel, total);
  }
}

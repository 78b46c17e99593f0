// Finishes the requests that a latent kernel left in pieces.
//
// Blocks find their request as in decode/combine.cu, and x divides its rows. Here there are many
// wide rows, so adjacent threads keep to adjacent cells and whole warps divide the pieces. Those
// then meet in shared memory: one barrier publishes their parts, and another frees the room.
#include "attention/decode/task.cuh"
#include "attention/latent/items.cuh"
#include "common/kernel.cuh"

namespace {

constexpr int kThreadShift = 8, kThreads = 1 << kThreadShift, kWarps = kThreads / kWarpLanes;
constexpr int kCellsPerRow = kValueChannels / 4;

struct SharedStorage {
  float4 values[kThreads];
  float2 stats[kThreads];
};

// The first `cells` threads get the totals of those that lie a multiple of `cells` apart.
DEVICE Partial merge_over_threads(const Partial &own, int cells) {
  if (cells == kThreads)
    return own;
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  Partial total = merge_over_lanes(own, cells);
  shared.values[threadIdx.x] = total.values;
  shared.stats[threadIdx.x] = {total.base, total.sum};
  ptx::sync_block();
  if (int(threadIdx.x) < cells) {
    Partial parts[kWarps] = {total};
#pragma unroll
    for (int i = 1; i < kWarps; ++i)
      if (const int other = int(threadIdx.x) + i * max(cells, kWarpLanes); other < kThreads)
        parts[i] = {shared.stats[other].x, shared.stats[other].y, shared.values[other]};
    total = merge(parts);
  }
  ptx::sync_block();
  return total;
}

DEVICE void combine(const AttentionParams &params) {
  const Task task = find_task(params);
  if (task.pieces < 2)
    return;
  const RowGroup rows = find_rows(params, task.request.queries, params.combined_rows);
  const Item item = item_of_rows(task.request, rows);
  const Pieces pieces = locate_pieces(params, task, rows);
  const int split_shift = split_shift_for(pieces), cells = kThreads >> split_shift;
  const int first_piece = int(threadIdx.x) >> (kThreadShift - split_shift);
  const int end = rows.count * kCellsPerRow;

#pragma unroll 1
  for (int base = task.rank * cells; base < end; base += task.blocks * cells) {
    const int own = base + (int(threadIdx.x) & (cells - 1));
    const u32 cell = u32(min(own, end - 1));
    const int row = int(cell / kCellsPerRow), channel = int(cell % kCellsPerRow * 4);
    const ResultCell result(params, locate_result(params, item, row), channel);
    const Partial total = merge_over_threads(
        merge_pieces(params, pieces, first_piece, 1 << split_shift, row, channel), cells);
    if (own < end && first_piece == 0)
      result.store(total);
  }
}

} // namespace

KERNEL_TRAITS("attention", "latent_combine",
              KERNEL_PORTABLE | (ptx::kHasDependentLaunch ? KERNEL_DEPENDENT_LAUNCH : 0), kThreads,
              sizeof(SharedStorage), 4, sizeof(AttentionParams), {})

KERNEL_ENTRY(AttentionParams, 64) {
  run_after_pieces(params, [](const AttentionParams &own) { combine(own); });
}

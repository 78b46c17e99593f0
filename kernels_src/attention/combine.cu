// Finishes the requests that the decode kernel left in pieces.
//
// It derives the same pieces from the lengths, so it reads only slots that were just written and
// the workspace needs no clearing. It runs on the decode kernel's grid: a request in n pieces is
// continued by n - 1 shares, whose blocks divide its output among them, so however ragged the
// batch, every block reads about the same number of bytes. In a batch-invariant call, z is instead
// the request. There is no shared memory and no barrier.
//
// From sm_90 on it starts while the decode kernel runs, and works out all it can before it waits.
#include "attention/output.cuh"
#include "attention/schedule.cuh"
#include "common/kernel.cuh"
#include "ptx/launch.cuh"

namespace {

constexpr int kWarps = 4; // 2 and 8 measured the same, within 0.5 us
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kBlocksPerSm = 4;
constexpr int kRegisters = ptx::kHasDependentLaunch ? 56 : 64; // to fit beside the decode kernel
constexpr int kPiecesPerLoad = 4;                              // that one lane has in flight

// The request that this block works on, with `blocks` others.
struct Task {
  int index;
  int lag;
  int pieces; // fewer than two if there is nothing to do
  int first_slot;
  int slot_stride; // piece i > 0 is at later_slots + i * slot_stride
  int later_slots;
  int blocks;
  int rank;
};

DEVICE Task find_task(const AttentionParams &params) {
  const int own = int(blockIdx.z);
  if (params.cut == CUT_BY_LENGTH) {
    const Request request = read_request(params, own);
    const int steps = steps_of(params, request), slot = own * params.slots_per_request;
    return {own, request.lag, ((steps - 1) >> piece_shift(steps)) + 1, slot, 1, slot, 1, 0};
  }
  const Share share = find_share(params);
  if (share.steps <= 0 || share.first_step == 0)
    return {};
  const Request request = read_request(params, share.request);
  const u32 begin = u32(own * share.full_steps - share.first_step);
  const int first = int(begin / u32(share.full_steps));
  const int last = int((begin + u32(steps_of(params, request)) - 1) / u32(share.full_steps));
  return {share.request,
          request.lag,
          last - first + 1,
          share_slot(first, true),
          2,
          share_slot(first, false),
          last - first,
          own - first - 1};
}

// Merges pieces `first`, `first + stride` and so on, for four channels of one head. A load past
// the last piece repeats it and is then ignored, which leaves no branch behind the wait.
DEVICE Partial merge_pieces(const AttentionParams &params, const Task &task, int first, int stride,
                            int head, int channel) {
  Partial total;
#pragma unroll 1
  for (int round = 0; round < task.pieces; round += kPiecesPerLoad * stride) {
    const auto piece = [&](int i) { return round + first + i * stride; };
    const auto cell = [&](int i) {
      const int own = min(piece(i), task.pieces - 1);
      return PartialCell(params,
                         own == 0 ? task.first_slot : task.later_slots + own * task.slot_stride,
                         head, channel);
    };
    const PartialCell cells[kPiecesPerLoad] = {cell(0), cell(1), cell(2), cell(3)};
    Partial parts[kPiecesPerLoad + 1] = {total};
    ptx::await_previous_kernel();
#pragma unroll
    for (int i = 0; i < kPiecesPerLoad; ++i) {
      parts[i + 1] = cells[i].load();
      parts[i + 1].base = piece(i) < task.pieces ? parts[i + 1].base : minus_infinity();
    }
    total = merge(parts);
  }
  return total;
}

} // namespace

KERNEL_TRAITS("attention", "combine",
              KERNEL_PORTABLE | (ptx::kHasDependentLaunch ? KERNEL_DEPENDENT_LAUNCH : 0), kThreads,
              0, kBlocksPerSm, sizeof(AttentionParams), {})

KERNEL_ENTRY(AttentionParams, kRegisters) {
  // Some blocks always wait, so that the end of this kernel always means the end of the call.
  const Task task = find_task(params);
  if (task.pieces < 2) {
    if (blockIdx.z == 0)
      ptx::await_previous_kernel();
    return;
  }
  const HeadGroup heads = find_head_group(params);

  // A cell is four channels of one head. The more pieces, the more lanes work on each cell.
  const int lane_shift = min(32 - __clz((task.pieces - 1) / kPiecesPerLoad), 5);
  const int cells_per_warp = kWarpLanes >> lane_shift;
  const u32 cells_per_head = u32(params.head_dim_v) / 4;
  const int cells = heads.count * int(cells_per_head);
  const int first_piece = lane_index() >> (5 - lane_shift);
  const int rank = find_warp_index() * task.blocks + task.rank;

#pragma unroll 1
  for (int base = rank * cells_per_warp; base < cells;
       base += kWarps * task.blocks * cells_per_warp) {
    const int own = base + (lane_index() & (cells_per_warp - 1));
    const u32 cell = u32(min(own, cells - 1));
    const int head = heads.first + int(cell / cells_per_head);
    const int channel = int(cell % cells_per_head * 4);
    const ResultCell result(params, task.index, head, channel);
    const Partial total = merge_over_lanes(
        merge_pieces(params, task, first_piece, 1 << lane_shift, head, channel), cells_per_warp);
    if (own < cells && first_piece == 0)
      result.store(total, task.lag);
  }
}

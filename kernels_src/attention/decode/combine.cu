// Finishes the requests that the decode kernel left in pieces.
//
// It derives the same pieces from the lengths, so it reads only slots that were just written and
// the workspace needs no clearing. It runs on the decode kernel's grid: a request in n pieces is
// continued by n - 1 shares, whose blocks divide its output among them, so however ragged the
// batch, every block reads about the same number of bytes. In a batch-invariant call, z is instead
// the request. There is no shared memory and no barrier.
//
// From sm_90 on it starts while the decode kernel runs, and works out all it can before it waits.
#include "attention/decode/schedule.cuh"
#include "attention/pieces.cuh"
#include "common/kernel.cuh"

namespace {

constexpr int kWarps = 4; // 2 and 8 measured the same, within 0.5 us
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kBlocksPerSm = 4;
constexpr int kRegisters = ptx::kHasDependentLaunch ? 56 : 64; // to fit beside the decode kernel

// The request that this block works on, with `blocks` others.
struct Task {
  Request request;
  int pieces; // fewer than two if there is nothing to do
  int first_slot;
  int slot_stride; // piece i > 0 is at later_slots + i * slot_stride
  int later_slots;
  int blocks;
  int rank;
};

DEVICE Task find_task(const AttentionParams &params) {
  const int own = int(blockIdx.z);
  if (cuts_by_length(params)) {
    const Request request = own_request(params, own);
    const int steps = steps_of(params, request), slot = own * params.slots_per_request;
    return {request, ((steps - 1) >> piece_shift(steps)) + 1, slot, 1, slot, 1, 0};
  }
  const Share share = find_share(params);
  if (share.steps <= 0 || share.first_step == 0)
    return {};
  const Request request = own_request(params, share.request);
  const u32 begin = u32(own * share.full_steps - share.first_step);
  const int first = int(begin / u32(share.full_steps));
  const int last = int((begin + u32(steps_of(params, request)) - 1) / u32(share.full_steps));
  return {request,      last - first + 1, share_slot(first, true), 2, share_slot(first, false),
          last - first, own - first - 1};
}

DEVICE void combine(const AttentionParams &params) {
  const Task task = find_task(params);
  if (task.pieces < 2)
    return;
  const RowGroup rows = find_rows(params, task.request.queries);
  const Pieces pieces = {task.pieces, first_row_in(params, task.first_slot, rows),
                         first_row_in(params, task.later_slots, rows),
                         task.slot_stride * params.slot_rows};
  combine_rows(params, pieces, rows.count, find_warp_index() * task.blocks + task.rank,
               kWarps * task.blocks,
               [&](int row) { return locate_result(params, task.request, rows, row); });
}

} // namespace

KERNEL_TRAITS("attention", "combine",
              KERNEL_PORTABLE | (ptx::kHasDependentLaunch ? KERNEL_DEPENDENT_LAUNCH : 0), kThreads,
              0, kBlocksPerSm, sizeof(AttentionParams), {})

KERNEL_ENTRY(AttentionParams, kRegisters) {
  if (params.has_options == 0)
    combine(without_options(params));
  else
    combine(params);
  // Some blocks always wait, so that the end of this kernel always means the end of the call.
  if (blockIdx.z == 0)
    ptx::await_previous_kernel();
}

// What a block of a combining kernel has to do, after a kernel that follows schedule.cuh.
//
// It derives the same splits from the lengths, so it reads only slots that were just written and
// the workspace needs no clearing. Block z takes the request in which share z starts, so however
// ragged the batch, every block reads about the same number of bytes. In a batch-invariant call, z
// is instead the request.
#pragma once

#include "attention/decode/schedule.cuh"
#include "attention/splits.cuh"

struct Task {
  Request request;
  int splits; // fewer than two if there is nothing to do
  int first_slot;
  int slot_stride; // split i > 0 is at later_slots + i * slot_stride
  int later_slots;
  int blocks; // that divide the request's output
  int rank;
};

// Of a request whose steps start at `begin`, where shares have `full` steps.
DEVICE Task task_of(const AttentionParams &params, const Request &request, u32 begin, u32 full) {
  const int first = int(begin / full),
            last = int((begin + u32(steps_of(params, request)) - 1) / full);
  const int blocks = last - first + int(begin % full == 0);
  return {request, last - first + 1,      share_slot(first, true), 2, share_slot(first, false),
          blocks,  last - int(blockIdx.z)};
}

DEVICE Task find_task(const AttentionParams &params) {
  const int own = int(blockIdx.z);
  if (cuts_by_length(params)) {
    const Request request = own_request(params, own);
    const int steps = steps_of(params, request), slot = own * params.slots_per_request;
    return {request, ((steps - 1) >> split_shift(steps)) + 1, slot, 1, slot, 1, 0};
  }
  const Share share = find_share(params);
  if (share.steps <= 0 || share.first_step < 0)
    return {};
  const u32 full = u32(share.full_steps);
  return task_of(params, own_request(params, share.request),
                 u32(own) * full - u32(share.first_step), full);
}

DEVICE Splits locate_splits(const AttentionParams &params, const Task &task, const RowGroup &rows) {
  return {task.splits, first_row_in(params, task.first_slot, rows),
          first_row_in(params, task.later_slots, rows), task.slot_stride * params.slot_rows};
}

// From sm_90 on a combining kernel starts early (PDL), and works out all it can before it waits.
// Some blocks always wait, so that its end always means the end of the call.
DEVICE void end_after_splits() {
  if (blockIdx.z == 0)
    ptx::griddep_wait();
}

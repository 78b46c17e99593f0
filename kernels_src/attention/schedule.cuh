// Divides a batch among blocks, on the device, from the lengths as they are at run time.
//
// A step is a fixed number of one request's tokens; an empty request counts as one step. The steps
// of all requests, laid end to end, are cut into gridDim.z equal shares. The part of a request
// that lies in one share is a segment. Blocks with the same z take the same share for different
// heads, so they read the same pages at about the same time.
#pragma once

#include "attention/params.h"
#include "common/warp.cuh"
#include "ptx/memory.cuh"

// The query heads of one block. They all use the same KV head.
struct HeadGroup {
  int kv_head;
  int first;
  int count;
};

DEVICE HeadGroup find_head_group(const AttentionParams &params) {
  const int kv_head = int(blockIdx.y);
  const int skipped = int(blockIdx.x) * params.heads_per_block;
  return {kv_head, kv_head * params.q_per_kv + skipped,
          min(params.heads_per_block, params.q_per_kv - skipped)};
}

// Clamped to the caller's bound, which is all that the page table is known to cover.
DEVICE int request_length(const AttentionParams &params, int request) {
  return min(max(ptx::load_constant(params.kv_lens + request), 0), params.max_kv_len);
}

DEVICE int steps_for_length(const AttentionParams &params, int length) {
  return (max(length - 1, 0) >> params.step_shift) + 1;
}

DEVICE int request_steps(const AttentionParams &params, int request) {
  return steps_for_length(params, request_length(params, request));
}

// Reads requests in rising order, 32 at a time: a load made later would wait behind the tiles in
// flight. All lanes call it together.
class RequestReader {
public:
  DEVICE RequestReader(const AttentionParams &params, int first) : params_(params) { read(first); }

  DEVICE int length(int request) {
    if (request - first_ >= kWarpLanes)
      read(request);
    return from_lane(own_length_, request - first_);
  }

private:
  DEVICE void read(int first) {
    first_ = first;
    own_length_ = request_length(params_, min(first + lane_index(), params_.batch - 1));
  }

  const AttentionParams &params_;
  int first_;
  int own_length_;
};

struct Share {
  int request;    // where the share starts
  int first_step; // within that request
  int steps;      // zero or less when the batch ran out before this share
  int full_steps; // of every share but the last
};

// Each warp finds its block's share alone, by a 32-way search over the sums of steps.
DEVICE Share find_share(const AttentionParams &params) {
  const int index = int(blockIdx.z);
  if (params.whole_requests) {
    const int steps = request_steps(params, index);
    return {index, 0, steps, steps};
  }

  Share share = {};
  int candidates = params.batch;
  do {
    const int per_lane = (candidates + kWarpLanes - 1) / kWarpLanes;
    const int begin = lane_index() * per_lane;
    const int end = min(begin + per_lane, candidates);
    int own = 0;
    // Eight loads at a time, so that they wait for memory together.
    for (int base = begin; base < end; base += 8) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int steps = request_steps(params, share.request + min(base + i, end - 1));
        own += base + i < end ? steps : 0;
      }
    }
    const int through_own = running_sum(own);

    if (share.full_steps == 0) {
      const int total = from_lane(through_own, kWarpLanes - 1);
      share.full_steps = int((u32(total) + gridDim.z - 1) / gridDim.z);
      share.first_step = index * share.full_steps;
      share.steps = min(share.full_steps, total - share.first_step);
      if (share.steps <= 0)
        break;
    }
    const int owner = __popc(ptx::ballot(through_own <= share.first_step));
    share.first_step -= from_lane(through_own - own, owner);
    share.request += owner * per_lane;
    candidates = min(per_lane, candidates - owner * per_lane);
  } while (candidates > 1);
  return share;
}

// Only a share's first and last segments can be less than a whole request, so two slots suffice:
// one for a request that it continues, and one for a request that it opens and leaves unfinished.
DEVICE int partial_slot(int share, bool opens_request) {
  return 2 * share + int(opens_request);
}

// Divides a batch among blocks, on the device, from the lengths as they are at run time.
//
// A step is a fixed number of one request's visible keys; an empty request counts as one step. The
// steps of all requests, laid end to end, are cut into gridDim.z equal shares. Blocks with the same
// z take the same share for different rows, so they read the same pages at about the same time.
//
// Moving on to another request takes time, so each is followed by switch_steps that hold no keys.
// Where all requests have the same steps, it can be faster to leave some blocks idle: each share
// then has an equal part of one request, or some whole ones.
//
// A block works through its share in splits, each within one request. Usually a split is all that
// the share has of that request. In a batch-invariant call a request's length alone decides its
// splits, and a share takes those that start in it.
//
// Where latent requests have many rows, or differ much in them, a grid as wide as the largest would
// leave SMs idle. So it is narrow, and each request counts as 2^lap_shift of them, its laps, with
// group_rows rows each. Laps beyond its rows have no steps.
#pragma once

#include "attention/output.cuh"

// Skipping an option costs a miss in the instruction cache. So each kernel's body is compiled
// twice, on copies in which the compiler knows whether there are any. Only latent kernels may lap.
DEVICE AttentionParams knowing_options(const AttentionParams &params, bool has_options,
                                       bool may_lap = false) {
  AttentionParams known = params;
  known.has_options = int(has_options);
  known.sharing.is_in_use = 0;
  known.lap_shift = may_lap ? params.lap_shift : 0;
  return known;
}

// A third copy, without the rare options, saves short calls up to 3 us on an H200.
DEVICE AttentionParams knowing_common_options(const AttentionParams &params) {
  AttentionParams known = knowing_options(params, true);
  known.cut = params.cut == CUT_BY_LENGTH ? CUT_AT_SHARES : params.cut;
  known.ranges.positions = known.ranges.first_keys = nullptr;
  known.ranges.chunk = {};
  known.ranges.chunks_from_first_key = 0;
  known.ranges.spans = {};
  known.q_scales = {};
  known.k_fine = known.v_fine = {};
  known.soft_cap = 0;
  known.alibi_slopes = nullptr;
  known.shaping = {};
  known.out_dtype = params.out_dtype == CUBINET_FP16 ? CUBINET_FP16 : CUBINET_BF16;
  return known;
}

// The rows of one block, among those of its KV head or of the lap.
struct RowGroup {
  int kv_head;
  int first;
  int count; // zero or less if the request has none of them
};

DEVICE RowGroup block_of_rows(int rows, int rows_per_block) {
  const int first = int(blockIdx.x) * rows_per_block;
  return {int(blockIdx.y), first, min(rows_per_block, rows - first)};
}

DEVICE RowGroup find_rows(const AttentionParams &params, int queries) {
  return block_of_rows(params.has_options ? rows_of(params, queries) : params.group_rows,
                       params.rows_per_block);
}

DEVICE ResultRow locate_result(const AttentionParams &params, const Request &request,
                               const RowGroup &rows, int row) {
  return result_row(params, request, query_of_row(params, rows.first + row),
                    head_of_row(params, rows.kv_head, rows.first + row));
}

// A request that has no query, or that belongs to the append kernel, has no rows and no keys here.
// Nor are the keys of a shared prefix its own (sharing.cuh).
DEVICE Request own_request(const AttentionParams &params, int index, int length) {
  Request request = describe_request(&params, index >> params.lap_shift, length);
  request.first_row = (index & ((1 << params.lap_shift) - 1)) * params.group_rows;
  const bool spare_lap =
      params.lap_shift != 0 && request.first_row >= rows_of(params, request.queries);
  if (spare_lap ||
      (params.has_options && u32(request.queries - 1) >= u32(params.queries.decode_limit))) {
    request.queries = 0;
    request.keys = {};
  }
  if (params.sharing.is_in_use && index < params.sharers)
    request.keys.begin = int(ptx::load_now(&params.sharing.prefixes[index].steps))
                         << params.step_shift;
  return request;
}

DEVICE int own_length(const AttentionParams &params, int index) {
  return stored_length(&params, index >> params.lap_shift);
}

DEVICE Request own_request(const AttentionParams &params, int index) {
  return own_request(params, index, own_length(params, index));
}

DEVICE int steps_for(const AttentionParams &params, int keys) {
  return (max(keys - 1, 0) >> params.step_shift) + 1;
}

DEVICE int steps_of(const AttentionParams &params, const Request &request) {
  return params.lap_shift != 0 && request.queries == 0
             ? 0
             : steps_for(params, request.keys.end - request.keys.begin);
}

DEVICE bool cuts_by_length(const AttentionParams &params) {
  return params.has_options && params.cut == CUT_BY_LENGTH;
}

// For CUT_BY_LENGTH: log2 of the steps in each split of a request.
DEVICE int split_shift(int steps) {
  return max(32 - __clz(steps - 1) - SPLIT_COUNT_SHIFT, int(SPLIT_STEPS_SHIFT));
}

// Of some requests, each with its switch_steps.
struct StepCount {
  int sum = 0;
  int most = 0;

  DEVICE void add(int steps) {
    sum += steps;
    most = max(most, steps);
  }
};

// A request's laps all have the same steps, as far as it has rows.
DEVICE StepCount count_steps_of_laps(const AttentionParams &params, int begin, int end) {
  StepCount count;
#pragma unroll 1
  while (begin < end) {
    const Request request = own_request(params, begin);
    const int next = min((begin | ((1 << params.lap_shift) - 1)) + 1, end);
    const u32 rows = u32(rows_of(params, request.queries) - request.first_row);
    const u32 laps = min((rows - 1) / u32(params.group_rows) + 1, u32(next - begin));
    count.add(int(laps) * steps_of(params, request));
    begin = next;
  }
  return count;
}

// Of `count` requests from `begin` on, as far as they come before `end`. All lanes have that count.
DEVICE StepCount count_steps(const AttentionParams &params, int begin, int count, int end) {
  if (params.lap_shift != 0)
    return count_steps_of_laps(params, begin, min(begin + count, end));
  StepCount steps;
  const auto add = [&](int i) {
    const int own = steps_of(params, own_request(params, min(begin + i, params.batch - 1)));
    steps.add(i < count && begin + i < end ? own + params.switch_steps : 0);
  };
  if (params.has_options || params.sharing.is_in_use) {
#pragma unroll 1
    for (int i = 0; i < count; ++i)
      add(i);
    return steps;
  }
  add(0);
  // Four loads at a time, so that they wait for memory together.
#pragma unroll 1
  for (int first = 1; first < count; first += 4)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      add(first + i);
  return steps;
}

struct Share {
  int request;    // where the share starts
  int first_step; // within that request; negative among the switch_steps before it
  int steps;      // zero or less when the batch ran out before this share
  int full_steps; // of every share but the last, as far as they have this request
};

DEVICE Share cut_share(const AttentionParams &params, int total_steps) {
  const bool spares = params.cut == CUT_SPARINGLY && u32(total_steps) <= 4 * params.shares.value;
  const int full =
      int(divide(u32(total_steps << int(spares)) + params.shares.value - 1, params.shares));
  const int first = int(blockIdx.z) * full;
  return {0, first, min(full, total_steps - first), full};
}

// If every request has so many steps, with those of its switch.
DEVICE Share even_share(const AttentionParams &params, int steps) {
  const Divisor splits = params.even_splits;
  const int group = int(divide(blockIdx.z, splits)), request = group * params.even_requests;
  const int full = int(
      divide(u32(params.even_requests * steps - params.switch_steps) + splits.value - 1, splits));
  const int first = (int(blockIdx.z) - group * int(splits.value)) * full;
  const int all = min(params.even_requests, params.batch - request) * steps - params.switch_steps;
  return {request, first, min(full, all - first), full};
}

// Even shares that leave nothing to combine may take a switch longer.
DEVICE bool is_faster(const AttentionParams &params, const Share &even, const Share &usual) {
  return params.even_requests != 0 && !params.sharing.is_in_use &&
         even.full_steps <=
             usual.full_steps + (params.even_splits.value == 1 ? params.switch_steps : 0);
}

// Each warp finds its block's share alone, by a 32-way search over the sums of steps. A short call
// spends more time on such instructions than on waiting for memory, hence the short cut.
DEVICE Share find_share(const AttentionParams &params) {
  int candidates = params.batch << params.lap_shift;
  if (params.cut == CUT_NOWHERE || candidates == 1) {
    const int request = candidates == 1 ? 0 : int(blockIdx.z);
    const int steps = steps_of(params, own_request(params, request));
    return params.cut == CUT_NOWHERE ? Share{request, 0, steps, steps} : cut_share(params, steps);
  }

  Share share = {}, even = {};
  bool is_even = false;
  int left = 0; // of the steps of those candidates
  do {
    const int per_lane = int((u32(candidates) + kWarpLanes - 1) / kWarpLanes);
    const StepCount own = count_steps(params, share.request + lane_index() * per_lane, per_lane,
                                      share.request + candidates);
    const int through_own = running_sum(own.sum);
    if (share.full_steps == 0) {
      const int total = from_lane(through_own, kWarpLanes - 1);
      share = cut_share(params, total);
      even = even_share(params, from_lane(own.most, 0));
      is_even =
          ptx::ballot(!is_faster(params, even, share) || own.most * params.batch > total) == 0;
    }
    const int owner = __popc(ptx::ballot(through_own <= share.first_step));
    left = max(from_lane(through_own, owner) - share.first_step, 0);
    share.first_step -= from_lane(through_own - own.sum, owner);
    share.request += owner * per_lane;
    candidates = min(per_lane, candidates - owner * per_lane);
  } while (candidates > 1 && !is_even);
  if (left <= params.switch_steps)
    share = {share.request + 1, -left, share.steps - left, share.full_steps};
  return is_even ? even : share;
}

// The share or, for CUT_BY_LENGTH, what is left of it after a split that an earlier one started.
DEVICE Share find_own_splits(const AttentionParams &params) {
  Share share = find_share(params);
  share.first_step = max(share.first_step, 0);
  if (!cuts_by_length(params) || share.steps <= 0)
    return share;
  const int steps = steps_of(params, own_request(params, share.request));
  const int spare = (1 << split_shift(steps)) - 1;
  const int start = min((share.first_step + spare) & ~spare, steps);
  share.steps -= start - share.first_step;
  share.request += start == steps;
  share.first_step = start == steps ? 0 : start;
  return share;
}

struct Split {
  int index; // of the request
  Request request;
  int request_steps;
  int first_step;
  int steps;
};

// Hands out a share's splits. Loads return in order, so one that is made when it is needed waits
// for all the tiles in flight; each length is read a split early.
class SplitWalker {
public:
  static constexpr bool kReadsOnce = true;

  DEVICE SplitWalker(const AttentionParams &params, const Share &share)
      : index_(share.request), step_(share.first_step), steps_left_(share.steps),
        length_(own_length(params, share.request)) {}

  DEVICE bool done() const { return steps_left_ <= 0; }

  // The request of the next split.
  DEVICE int index() const { return index_; }

  DEVICE Split next(const AttentionParams &params) {
    const Request request = own_request(params, index_, length_);
    const int all = steps_of(params, request);
    const int most = cuts_by_length(params) ? 1 << split_shift(all) : steps_left_;
    const Split split = {index_, request, all, step_, min(all - step_, most)};
    steps_left_ -= split.steps + params.switch_steps;
    step_ += split.steps;
    if (step_ == all && !done()) {
      step_ = 0;
      if (request.first_row + params.group_rows >= rows_of(params, request.queries))
        index_ |= (1 << params.lap_shift) - 1;
      length_ = own_length(params, ++index_);
    }
    return split;
  }

private:
  int index_;
  int step_;
  int steps_left_;
  int length_;
};

// Only a share's first and last splits can be less than a whole request, so two slots suffice: one
// for a request that it continues, and one for a request that it opens and leaves unfinished.
DEVICE int share_slot(int share, bool opens_request) {
  return 2 * share + int(opens_request);
}

// The workspace's row for the first of `rows`.
DEVICE int first_row_in(const AttentionParams &params, int slot, const RowGroup &rows) {
  return slot * params.slot_rows + rows.kv_head * params.group_rows + rows.first;
}

// Where in the workspace this block leaves a split that is not a whole request.
DEVICE int slot_of(const AttentionParams &params, const Split &split) {
  if (cuts_by_length(params))
    return split.index * params.slots_per_request +
           (split.first_step >> split_shift(split.request_steps));
  return share_slot(int(blockIdx.z), split.first_step == 0);
}

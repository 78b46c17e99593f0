// Finishes the requests that the decode kernel left in splits, on that kernel's grid (task.cuh).
// There is no shared memory, and no barrier but those of sharing.cuh. A thread waits for the decode
// kernel before it reads a split, and writes only rows that the decode kernel does not.
//
// A variant defines ROLE, the OPTIONS of its calls, and whether they MAY_SHARE pages. It runs
// beside the decode kernel's start, and more code slows both: on an H100 by up to 2 us, even if
// none of it is executed.
#include "attention/decode/sharing.cuh"
#include "attention/decode/task.cuh"
#include "common/kernel.cuh"

namespace {

// So few warps have the registers for all their loads at once, and still fit beside the decode
// kernel.
constexpr int kWarps = 2, kRegisters = 80;
constexpr int kOptions = OPTIONS;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kBlocksPerSm = 4;

DEVICE AttentionParams knowing_own_options(const AttentionParams &params) {
  return kOptions == COMMON_OPTIONS ? knowing_common_options(params)
                                    : knowing_options(params, kOptions != NO_OPTIONS);
}

DEVICE void combine(const AttentionParams &params) {
  const Task task = find_task(params);
  if (task.splits < 2 || has_prefix(params, task.request))
    return;
  const RowGroup rows = find_rows(params, task.request.queries);
  combine_rows(params, locate_splits(params, task, rows), rows.count,
               find_warp_index() * task.blocks + task.rank, kWarps * task.blocks,
               [&](int row) { return locate_result(params, task.request, rows, row); });
}

// Those of a request's suffix, and then those of its prefix.
struct AllSplits {
  int count;
  Splits suffix;
  int first_of_prefix;
  int stride;

  DEVICE int start(int split) const {
    return split < suffix.count ? suffix.start(split)
                                : first_of_prefix + (split - suffix.count) * stride;
  }
};

// The workers take the requests that have a prefix in turn, or divide each if there are few.
DEVICE void combine_members(const AttentionParams &params, u32 worker_steps) {
  const u32 full = u32(find_share(params).full_steps);
  const u32 blocks = max(u32(worker_count()) / u32(params.sharers), 1U);
  TileScan scan;
  u32 turn = u32(worker_index());
#pragma unroll 1
  for (int window = 0, steps_before = 0; window < params.sharers; window += kWarpLanes) {
    const TilePlace place = scan.next(params, window);
    const int member = place.first_member + rank_among(place.prefix.members);
    const int own_steps = count_steps(params, window + lane_index(), 1, params.sharers).sum;
    const int through_own = steps_before + running_sum(own_steps);
    steps_before = from_lane(through_own, kWarpLanes - 1);
#pragma unroll 1
    for (; turn / blocks < u32(window + kWarpLanes); turn += u32(worker_count())) {
      const int index = int(turn / blocks), steps = from_lane(place.prefix.steps, index);
      if (steps == 0)
        continue;
      const Task task = task_of(params, own_request(params, index),
                                u32(from_lane(through_own - own_steps, index)), full);
      const RowGroup rows = {int(blockIdx.y), 0, rows_of(params, 1)};
      Splits suffix = locate_splits(params, task, rows);
      suffix.first = task.splits == 1 ? suffix_row(params, index) : suffix.first;
      const u32 begin = u32(from_lane(place.first_step, index));
      const int first = int(begin / worker_steps),
                last = int((begin + u32(steps) - 1) / worker_steps);
      const AllSplits splits = {suffix.count + last - first + 1, suffix,
                                prefix_row(params, first, from_lane(member, index)),
                                params.sharing.tile_rows};
      combine_rows(params, splits, rows.count, find_warp_index() * int(blocks) + int(turn % blocks),
                   kWarps * int(blocks),
                   [&](int row) { return locate_result(params, task.request, rows, row); });
    }
  }
}

DEVICE void combine_with_prefixes(const AttentionParams &params) {
  const AttentionParams known = knowing_own_options(params);
  const int worker_steps = plan_prefixes(known, kWarps);
  combine(knowing_prefixes(known, worker_steps != 0));
  if (worker_steps != 0)
    combine_members(knowing_prefixes(known, true), u32(worker_steps));
}

} // namespace

#define QUOTED(word) #word
#define TEXT_OF(macro) QUOTED(macro)

KERNEL_TRAITS(.op = "attention", .role = TEXT_OF(ROLE), .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(AttentionParams), .threads = kThreads,
              .blocks_per_sm = kBlocksPerSm, .is_dependent_launch = ptx::kHasDependentLaunch)

KERNEL_ENTRY(AttentionParams, kRegisters) {
  ptx::griddep_launch_dependents();
  const AttentionParams known = knowing_own_options(params);
  if (MAY_SHARE && params.sharers > 0 && may_share_pages(known, kWarps))
    combine_with_prefixes(params);
  else
    combine(known);
  end_after_splits();
}

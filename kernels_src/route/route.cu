// From a token's logits to its experts and their weights. Block x is one warp, and has token x.
// Lane l looks after experts l, l + 32 and so on, and ends with choice l.
//
// Shared memory holds each expert's key, which warp barriers publish for the ranking of groups.
#include "common/activation/softplus.cuh"
#include "common/experts.cuh"
#include "common/kernel.cuh"
#include "common/order.cuh"
#include "common/warp.cuh"
#include "route/params.h"

namespace {

DEVICE i64 load_integer(const void *array, bool is_int64, u64 index) {
  return is_int64 ? ptx::load_fresh(static_cast<const i64 *>(array) + index)
                  : ptx::load_fresh(static_cast<const int *>(array) + index);
}

using Keys = u32[MOST_EXPERTS];

constexpr u32 kOut = 0; // the key of an expert that is taken, or whose group has lost

class Row {
public:
  DEVICE explicit Row(const RouteParams &params) : params_(params) {
    if (params.score != SCORE_SOFTMAX)
      return;
    float sum = 0;
    for_each([&](int expert) { largest_ = fmaxf(largest_, logit(expert)); });
    largest_ = max_over_lanes(largest_, 1, kWarpLanes);
    for_each([&](int expert) { sum += score(expert); });
    share_ = ptx::reciprocal(sum_over_lanes(sum, 1, kWarpLanes));
  }

  template <class Use>
  DEVICE void for_each(Use use) const {
#pragma unroll 4
    for (int expert = lane_index(); expert < params_.experts; expert += kWarpLanes)
      use(expert);
  }

  DEVICE float score(int expert) const {
    const float own = logit(expert);
    if (params_.score == SCORE_SOFTMAX)
      return ptx::exp2(kLog2E * (own - largest_)) * share_;
    if (params_.score == SCORE_SIGMOID)
      return sigmoid(own);
    const float square = softplus(own);
    return square * ptx::reciprocal_root(fmaxf(square, 0x1p-126f));
  }

  // Where scores are only compared, the logits have the same order and never round to a tie.
  DEVICE u32 key(int expert) const {
    if (params_.bias != nullptr)
      return key_of(score(expert) + load_float(params_.bias, params_.vector_dtype, u32(expert)));
    return key_of(params_.groups == 0 || params_.ranks_groups_by_max ? logit(expert)
                                                                     : score(expert));
  }

private:
  DEVICE float logit(int expert) const {
    return load_float(params_.logits, params_.dtype,
                      // NOLINTNEXTLINE(bugprone-narrowing-conversions)
                      blockIdx.x * u64(params_.logits_stride) + u32(expert));
  }

  const RouteParams &params_;
  float largest_ = minus_infinity();
  float share_ = 1;
};

// Lane g ranks group g.
DEVICE void keep_best_groups(Keys &keys, const RouteParams &params, const Row &row) {
  const int size = params.experts / params.groups;
  u32 best = kOut, second = kOut;
  ptx::sync_warp();
  for (int i = 0; i < size && lane_index() < params.groups; ++i) {
    // Starting apart spreads the lanes over the banks.
    const u32 key = keys[lane_index() * size + (i + lane_index()) % size];
    second = max(second, min(best, key));
    best = max(best, key);
  }
  const u32 own =
      params.ranks_groups_by_max || size == 1 ? best : key_of(value_of(best) + value_of(second));
  int rank = 0;
  for (int group = 0; group < params.groups; ++group) {
    const u32 other = ptx::shuffle(own, group);
    rank += int(other > own || (other == own && group < lane_index()));
  }
  const u32 kept = ptx::ballot(rank < params.top_groups);
  ptx::sync_warp();
  row.for_each([&](int expert) {
    if ((kept >> expert / size & 1) == 0)
      keys[expert] = kOut;
  });
}

// A candidate is a key above the complement of its expert, so ties go to the lowest.
DEVICE u64 best_candidate(const Keys &keys, const Row &row) {
  u64 best = 0;
  row.for_each([&](int expert) { best = max(best, u64(keys[expert]) << 32 | ~u32(expert)); });
  return best;
}

DEVICE int choose(const RouteParams &params, const Row &row) {
  auto &keys = *reinterpret_cast<Keys *>(ptx::shared_memory());
  row.for_each([&](int expert) { keys[expert] = row.key(expert); });
  if (params.groups != 0)
    keep_best_groups(keys, params, row);
  u64 own = best_candidate(keys, row);
  int chosen = -1;
#pragma unroll 1
  for (int choice = 0; choice < params.top_k; ++choice) {
    u64 best = own;
#pragma unroll
    for (int mask = 1; mask < kWarpLanes; mask *= 2)
      best = max(best, from_lane(best, lane_index() ^ mask));
    const int expert = int(~u32(best));
    chosen = choice == lane_index() ? expert : chosen;
    if (best == own) {
      keys[expert] = kOut;
      own = best_candidate(keys, row);
    }
  }
  return chosen;
}

DEVICE int look_up(const RouteParams &params) {
  const i64 token = load_integer(params.tokens, params.has_int64_lookup, blockIdx.x);
  if (u64(token) >= u64(params.table_rows) || lane_index() >= params.top_k)
    return -1;
  const i64 id = load_integer(params.id_table, params.has_int64_lookup,
                              u64(token * params.top_k + lane_index()));
  return u64(id) < u64(params.experts) ? int(id) : -1;
}

} // namespace

KERNEL_TRAITS(.op = "route", .role = "route", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(RouteParams), .threads = kWarpLanes,
              .shared_bytes = sizeof(Keys), .blocks_per_sm = 4,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(RouteProperties, .experts = {1, MOST_EXPERTS}, .top_k = {1, MOST_TOP_K})

KERNEL_ENTRY(RouteParams, 64) {
  await_previous_kernel();
  const Row row(params);
  const int expert = params.id_table != nullptr ? look_up(params) : choose(params, row);
  float weight = expert >= 0 ? row.score(expert) : 0;
  if (params.normalises)
    weight *= ptx::reciprocal(sum_over_lanes(weight, 1, kWarpLanes) + 1e-20f);
  if (params.expert_scales != nullptr && expert >= 0)
    weight *= load_float(params.expert_scales, params.vector_dtype, u32(expert));
  if (lane_index() < params.top_k) {
    const u32 slot = blockIdx.x * u32(params.top_k) + threadIdx.x;
    params.ids[slot] = expert;
    params.weights[slot] = weight * params.scale;
  }
}

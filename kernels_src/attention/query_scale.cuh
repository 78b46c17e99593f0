// For kernels that keep 16 rows of queries as fragments.
#pragma once

#include "attention/append/items.cuh"

// The factor from the products of a lane's two rows to their scores. Queries of bf16 meet an 8-bit
// cache in fp16 (scales.cuh), so every fragment is first measured, and after settle() converted.
template <class Query, class Cache>
class QueryScale {
public:
  static constexpr bool kConverts = !format::kSame<Query, typename Cache::Operand>;

  // Only exponents count, so each half may keep what lies below it.
  DEVICE void measure(const u32 (&fragment)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      largest_[i % 2] = max(largest_[i % 2], max(fragment[i] << 1, fragment[i] << 17));
  }

  DEVICE void settle(const AttentionParams &params, const Item &item) {
    scale_[0] = scale_[1] = scale_of(params, item);
    if (kConverts)
      narrow({__uint_as_float(largest_[0] >> 1), __uint_as_float(largest_[1] >> 1)});
  }

  // For queries that the caller has measured, and converts with factor().
  DEVICE void settle(const AttentionParams &params, const Item &item, const float (&largest)[2]) {
    scale_[0] = scale_[1] = scale_of(params, item);
    narrow(largest);
  }

  DEVICE float factor(int side) const {
    return factor_[side];
  }

  DEVICE void convert(u32 (&fragment)[4]) const {
#pragma unroll
    for (int i = 0; i < 4 && kConverts; ++i)
      fragment[i] = format::fp16::pack(Query::first(fragment[i]) * factor_[i % 2],
                                       Query::second(fragment[i]) * factor_[i % 2]);
  }

  template <int kFragments>
  DEVICE void apply(float (&scores)[kFragments][4], const float (&products)[kFragments][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      scores[i / 4][i % 4] = products[i / 4][i % 4] * (defers_[i % 4 / 2] ? 1 : scale_[i % 4 / 2]);
  }

  // Leaves to the softmax's own multiplication each scale that it can take. apply() has the rest,
  // and is needed only if is_applied() says so.
  DEVICE void defer(bool may_defer) {
#pragma unroll
    for (int side = 0; side < 2; ++side)
      defers_[side] = may_defer && scale_[side] > 0x1p-100f;
    is_applied_ = ptx::ballot(!defers_[0] || !defers_[1]) != 0;
  }

  DEVICE bool is_applied() const {
    return is_applied_;
  }
  DEVICE Units units() const {
    return {defers_[0] ? scale_[0] : 1, defers_[1] ? scale_[1] : 1};
  }

private:
  static DEVICE float scale_of(const AttentionParams &params, const Item &item) {
    const float unit =
        Cache::kBits < 16 ? head_scale(params.k_scales, item.kv_head) * Cache::upcast_unit() : 1;
    return score_scale_of(params, item.request.index, item.kv_head) * unit;
  }

  DEVICE void narrow(const float (&largest)[2]) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Narrowing narrowing(max_over_lanes(largest[side], 1, 4));
      factor_[side] = narrowing.factor;
      scale_[side] *= narrowing.inverse;
    }
  }

  u32 largest_[2] = {};
  float factor_[2];
  float scale_[2];
  bool defers_[2] = {};
  bool is_applied_ = true;
};

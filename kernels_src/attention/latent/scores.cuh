// From 16 rows of latent queries to their weights, in the fragments of append/rows.cuh.
#pragma once

#include "attention/append/rows.cuh"
#include "attention/latent/items.cuh"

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

  DEVICE void settle(const AttentionParams &params) {
    const float unit =
        Cache::kBits < 16 ? head_scale(params.k_scales, 0) * Cache::widened_unit() : 1;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      scale_[side] = params.score_scale * unit;
      if (kConverts) {
        const Narrowing narrowing(max_over_lanes(__uint_as_float(largest_[side] >> 1), 1, 4));
        factor_[side] = narrowing.factor;
        scale_[side] *= narrowing.inverse;
      }
    }
  }

  DEVICE void convert(u32 (&fragment)[4]) const {
#pragma unroll
    for (int i = 0; i < 4 && kConverts; ++i)
      fragment[i] = format::fp16::pack(Query::first(fragment[i]) * factor_[i % 2],
                                       Query::second(fragment[i]) * factor_[i % 2]);
  }

  template <int kFragments>
  DEVICE void apply(float (&products)[kFragments][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      products[i / 4][i % 4] *= scale_[i % 4 / 2];
  }

private:
  u32 largest_[2] = {};
  float factor_[2];
  float scale_[2];
};

// Takes the scores of the tile that starts at `key`, and overwrites them.
template <class Operand, int kFragments>
DEVICE void weigh_tile(u32 (&weights)[kFragments / 2][4], float (&scores)[kFragments][4],
                       RowSoftmax<Operand> &softmax, const AttentionParams &params,
                       const Item &item, int first_row, int key) {
  if (params.has_options)
    shape_scores(scores, params, item, first_row, key);
  if (key < item.unmasked.begin || key + 8 * kFragments > item.unmasked.end)
    mask_scores(scores, params, item, first_row, key);
  softmax.weigh(scores, 1);
  softmax.add(scores);
  pack_weights<Operand>(weights, scores);
}

// A tile has far fewer scores than there are sums, and it seldom raises a row's largest.
template <class Operand, int kFragments>
DEVICE void rescale_if_needed(float (&sums)[kFragments][4], const RowSoftmax<Operand> &softmax) {
  if (ptx::ballot(softmax.shrink[0] != 1 || softmax.shrink[1] != 1) != 0)
    softmax.rescale(sums);
}

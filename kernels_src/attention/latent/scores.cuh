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
  DEVICE void apply(float (&scores)[kFragments][4], const float (&products)[kFragments][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      scores[i / 4][i % 4] = products[i / 4][i % 4] * scale_[i % 4 / 2];
  }

private:
  u32 largest_[2] = {};
  float factor_[2];
  float scale_[2];
};

// A tile has far fewer scores than there are sums to rescale. So `largest` is kept a little above
// the largest score, and moves only when one passes it by much. Scores are in base 2.
template <class Operand>
struct LazySoftmax : RowSoftmax<Operand> {
  // Makes the weights of the tile that starts at `key`. Returns whether the warp must rescale.
  template <int kFragments>
  DEVICE bool weigh_tile(u32 (&weights)[kFragments / 2][4], float (&scores)[kFragments][4],
                         const AttentionParams &params, const Item &item, const Span &unmasked,
                         int first_row, int key) {
    if (params.has_options)
      shape_scores(scores, params, item, first_row, key);
    const bool masked = key < unmasked.begin || key + 8 * kFragments > unmasked.end;
    if (masked && params.has_options)
      mask_scores(scores, params, item, first_row, key);
    else if (masked)
#pragma unroll
      for (int i = 0; i < 4 * kFragments; ++i)
        if (column_of(i / 4, i) >= unmasked.end - key)
          scores[i / 4][i % 4] = minus_infinity();
    const bool moved = follow(scores);
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) {
      const float above = scores[i / 4][i % 4] - this->largest[i % 4 / 2];
      scores[i / 4][i % 4] = ptx::exp2(this->kLift != 0 ? above + this->kLift : above);
    }
    pack_weights<Operand>(weights, scores);
    // Summing the weights as rounded makes the result a true average of the rows of V.
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i)
      this->sum[i % 2] +=
          Operand::first(weights[i / 4][i % 4]) + Operand::second(weights[i / 4][i % 4]);
    return moved;
  }

private:
  static constexpr float kMargin = 3, kMostAbove = 1.5f; // fp16 has room for 2^(kLift + 2)

  template <int kFragments>
  DEVICE bool follow(const float (&scores)[kFragments][4]) {
    float own[2];
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const float larger = fmaxf(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
      own[i % 2] = i < 2 ? larger : fmaxf(own[i % 2], larger);
    }
    if (ptx::ballot(fmaxf(own[0] - this->largest[0], own[1] - this->largest[1]) > kMostAbove) == 0)
      return false;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float old = this->largest[side], found = max_over_lanes(own[side], 1, 4);
      // Each row moves by its own scores alone, so that its bits do not depend on the others.
      this->largest[side] = found - old > kMostAbove ? found + kMargin : old;
      this->shrink[side] = ptx::exp2(old - this->largest[side]);
      this->sum[side] *= this->shrink[side];
    }
    return true;
  }
};

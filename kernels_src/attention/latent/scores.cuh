// From 16 rows of latent queries to their weights, in the fragments of append/rows.cuh.
#pragma once

#include "attention/append/rows.cuh"
#include "attention/latent/items.cuh"
#include "attention/query_scale.cuh"
#include "attention/token_scales.cuh"
#include "attention/traits.cuh"

// A tile has far fewer scores than there are sums to rescale. So the base is kept a little above
// the largest score, and moves only when one passes it by much. Scores are in base 2.
template <class Operand>
struct LazySoftmax : RowSoftmax<Operand> {
  // Makes the weights of the tile that starts at `key`. Returns whether the warp must rescale.
  // With FINE_SCALES, scale_of(i) is that of the lane's i-th key.
  template <int kFragments, class ScaleOf>
  DEVICE bool weigh_tile(u32 (&weights)[kFragments / 2][4], float (&scores)[kFragments][4],
                         const AttentionParams &params, const Item &item, const Span &unmasked,
                         int first_row, int key, ScaleOf scale_of) {
#pragma unroll
    for (int i = 0; i < 2 * kFragments && kFineScales; ++i) {
      const float scale = scale_of(i);
      scores[i / 2][i % 2] *= scale;
      scores[i / 2][i % 2 + 2] *= scale;
    }
    if (params.has_options)
      shape_scores(scores, params, item, first_row, key);
    const bool masked = key < unmasked.begin || key + 8 * kFragments > unmasked.end;
    if (masked && params.has_options) {
      mask_scores(scores, params, item, first_row, key);
      if (params.queries.tree_mask != nullptr)
        apply_tree(scores, params, item, first_row, key);
    } else if (masked) {
#pragma unroll
      for (int i = 0; i < 4 * kFragments; ++i)
        if (column_of(i / 4, i) >= unmasked.end - key)
          scores[i / 4][i % 4] = minus_infinity();
    }
#pragma unroll
    for (int i = 0; i < 2 * kFragments && kFineScales; ++i) {
      const float lift = LiftedScale(scale_of(i)).lift;
      scores[i / 2][i % 2] += lift;
      scores[i / 2][i % 2 + 2] += lift;
    }
    const bool moved = follow(scores);
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) {
      const float above = scores[i / 4][i % 4] - this->base[i % 4 / 2];
      scores[i / 4][i % 4] = ptx::exp2(this->kLift != 0 ? above + this->kLift : above);
    }
#pragma unroll
    for (int i = 0; i < 2 * kFragments && kFineScales; ++i) {
      const LiftedScale own(scale_of(i));
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        float &weight = scores[i / 2][2 * side + i % 2];
        this->sum[side] = fmaf(weight, own.inverse, this->sum[side]);
        weight *= own.significand;
      }
    }
    pack_weights<Operand>(weights, scores);
    // Summing the weights as rounded makes the result a true average of the rows of V.
#pragma unroll
    for (int i = 0; i < 2 * kFragments && !kFineScales; ++i)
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
    if (ptx::ballot(fmaxf(own[0] - this->base[0], own[1] - this->base[1]) > kMostAbove) == 0)
      return false;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float old = this->base[side], found = max_over_lanes(own[side], 1, 4);
      // Each row moves by its own scores alone, so that its bits do not depend on the others.
      this->base[side] = found - old > kMostAbove ? found + kMargin : old;
      this->shrink[side] = ptx::exp2(old - this->base[side]);
      this->sum[side] *= this->shrink[side];
    }
    return true;
  }
};

// From 16 rows of latent queries to their weights, in the fragments of append/rows.cuh.
#pragma once

#include "attention/append/rows.cuh"
#include "attention/latent/items.cuh"
#include "attention/query_scale.cuh"
#include "attention/token_scales.cuh"
#include "attention/traits.cuh"

// With FINE_SCALES, lane l gets the scale of each tile's token l.
class TileScales : ScaleStream<kWarpLanes> {
public:
  DEVICE TileScales(const AttentionParams &params, const Item &item)
      : ScaleStream(params, params.k, params.k_fine, item, lane_index()) {
    next();
  }

  DEVICE float next() { return kFineScales ? ScaleStream::next() : 1; }
};

// A tile has far fewer scores than there are sums to rescale. So the base is kept a little above
// the largest score, and moves only when one passes it by much. Scores are in base 2.
template <class Operand>
struct LazySoftmax : RowSoftmax<Operand> {
  // Makes the weights of the tile that starts at `key`. Returns whether the warp must rescale.
  // `own_scale` comes from TileScales.
  template <int kFragments>
  DEVICE bool weigh_tile(u32 (&weights)[kFragments / 2][4], float (&scores)[kFragments][4],
                         const AttentionParams &params, const Item &item, const Span &unmasked,
                         int first_row, int key, float own_scale) {
    float scales[2 * kFragments];
#pragma unroll
    for (int i = 0; i < 2 * kFragments && kFineScales; ++i) {
      scales[i] = from_lane(own_scale, column_of(i / 2, i));
      scores[i / 2][i % 2] *= scales[i];
      scores[i / 2][i % 2 + 2] *= scales[i];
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
    for (int i = 0; i < 4 * kFragments && kFineScales; ++i)
      scores[i / 4][i % 4] += LiftedScale(scales[i / 4 * 2 + i % 2]).lift;
    const bool moved = follow(scores);
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) {
      const float above = scores[i / 4][i % 4] - this->base[i % 4 / 2];
      scores[i / 4][i % 4] = ptx::exp2(this->kLift != 0 ? above + this->kLift : above);
    }
#pragma unroll
    for (int i = 0; i < 4 * kFragments && kFineScales; ++i) {
      const LiftedScale own(scales[i / 4 * 2 + i % 2]);
      this->sum[i % 4 / 2] = fmaf(scores[i / 4][i % 4], own.inverse, this->sum[i % 4 / 2]);
      scores[i / 4][i % 4] *= own.significand;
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

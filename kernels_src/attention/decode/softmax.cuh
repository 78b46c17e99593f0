// The softmax of a warp over its tiles.
#pragma once

#include "common/kv/scales.cuh"

// The V scales of a lane's two tokens, in a cache that has one for each token.
struct TokenScales {
  bool present;
  float of_token[2];
};

// Eight rows' softmax over a stream of 16-token tiles. Scores and values are matrix fragments
// with those as columns, so a lane follows two: elements 0 and 2, and elements 1 and 3.
template <class Operand>
struct RunningSoftmax {
  // A weight is 2^(score - base). The base moves only when a weight would pass 2^kCeiling, which is
  // rare, and then gives the largest 2^kLift: high in fp16's range, lest the long tail behind a
  // dominant key sink into the subnormals.
  static constexpr float kLift = Operand::kDtype == CUBINET_FP16 ? 11 : 0;
  static constexpr float kCeiling = Operand::kDtype == CUBINET_FP16 ? 15 : 6;

  float base[2] = {kLowestScore, kLowestScore};
  float sum[4] = {};

  // Turns a tile's scores into weights, as the right operand of an MMA over tokens. When the base
  // moves, what `values` has gathered is scaled down to suit.
  template <int kFragments>
  DEVICE void weigh(const float (&scores)[4], const TokenScales &scales, u32 (&weights)[2],
                    float (&values)[kFragments][4]) {
    float tracked[4], above[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      tracked[i] = scales.present ? scores[i] + lift_of_scale(scales.of_token[i / 2]) : scores[i];
    subtract_base(above, tracked);
    if (ptx::ballot(fmaxf(fmaxf(above[0], above[1]), fmaxf(above[2], above[3])) > kCeiling) != 0) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float shrink = raise_base(side, fmaxf(tracked[side], tracked[side + 2]));
        sum[side] *= shrink;
#pragma unroll
        for (auto &fragment : values) {
          fragment[side] *= shrink;
          fragment[side + 2] *= shrink;
        }
      }
      subtract_base(above, tracked);
    }
    float raised[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      raised[i] = ptx::exp2(above[i]);
      if (scales.present) {
        const float scale = scales.of_token[i / 2];
        const float weight = raised[i] * ptx::exp2(-lift_of_scale(scale));
        sum[i % 2] += weight;
        raised[i] = weight * scale;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      weights[half] = ptx::movmatrix(Operand::pack(raised[2 * i64(half)], raised[2 * half + 1]));
    // Summing the weights as rounded makes the result a true average of the rows of V.
    constexpr u32 kOnes = Operand::kPairOfOnes;
    if (!scales.present)
      Operand::mma(sum, {kOnes, 0, kOnes, 0}, weights);
  }

  // With token scales, each lane has summed only its own tokens.
  DEVICE float total(int side, bool token_scales) const {
    return token_scales ? sum_over_lanes(sum[side], 4, kWarpLanes) : sum[side];
  }

private:
  DEVICE void subtract_base(float (&above)[4], const float (&scores)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      above[i] = scores[i] - base[i % 2];
  }

  // Returns the factor for what was gathered under the old base.
  DEVICE float raise_base(int side, float own_largest) {
    const float largest = max_over_lanes(own_largest, 4, kWarpLanes), old = base[side];
    // Beside a huge score, the lift may round to more than the ceiling.
    const bool lifts = kLift != 0 && largest - (largest - kLift) <= kCeiling;
    base[side] = fmaxf(old, lifts ? largest - kLift : largest);
    return ptx::exp2(old - base[side]);
  }
};

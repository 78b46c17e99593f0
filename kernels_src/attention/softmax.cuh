// The softmax, in base 2: running over a warp's tiles, and merged across warps and shares.
#pragma once

#include "common/formats.cuh"
#include "common/warp.cuh"

// The maximum before any key is seen. It is finite so that the difference of two is never NaN.
constexpr float kLowestScore = -3.4028234e38f;

DEVICE float minus_infinity() {
  return __uint_as_float(0xff800000);
}

// Eight heads' softmax over a stream of 16-token tiles. Scores and values are matrix fragments
// with heads as columns, so a lane follows two heads: elements 0 and 2, and elements 1 and 3.
template <class Operand>
struct RunningSoftmax {
  // Weights carry a factor 2^kLift, lest the long tail behind a dominant key sink into fp16's
  // subnormals. Multiplying the sum and the values by kUnlift takes it out.
  static constexpr int kLift = Operand::kDtype == KERNEL_FP16 ? 15 : 0;
  static constexpr float kUnlift = 1.0f / (1 << kLift);

  float largest[2] = {kLowestScore, kLowestScore};
  float sum[4] = {};

  // Turns a tile's scores into weights, as the right operand of a product over tokens. When a
  // maximum grows, what `values` has gathered is scaled down to suit.
  template <int kFragments>
  DEVICE void weigh(const float (&scores)[4], u32 (&weights)[2], float (&values)[kFragments][4]) {
    const float own[2] = {fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
    if (ptx::ballot(own[0] > largest[0] || own[1] > largest[1]) != 0) {
#pragma unroll
      for (int head = 0; head < 2; ++head) {
        const float grown = fmaxf(largest[head], max_over_lanes(own[head], 4, kWarpLanes));
        const float shrink = ptx::exp2(largest[head] - grown);
        largest[head] = grown;
        sum[head] *= shrink;
#pragma unroll
        for (auto &fragment : values) {
          fragment[head] *= shrink;
          fragment[head + 2] *= shrink;
        }
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      weights[half] = ptx::transpose_matrix(
          Operand::pack(weight(scores[2 * half], 0), weight(scores[2 * half + 1], 1)));
    // Summing the weights as rounded makes the result a true average of the rows of V.
    constexpr u32 kOnes = Operand::kPairOfOnes;
    Operand::mma(sum, {kOnes, 0, kOnes, 0}, weights);
  }

private:
  DEVICE float weight(float score, int head) const {
    const float below_largest = score - largest[head];
    return ptx::exp2(kLift != 0 ? below_largest + kLift : below_largest);
  }
};

// Four channels of one head's attention over some of its keys, not yet divided by `sum`.
struct Partial {
  float largest = kLowestScore;
  float sum = 0;
  float4 values = {};

  // Adds `other`, whose largest score is at most this one's.
  DEVICE void add(const Partial &other) {
    const float factor = ptx::exp2(other.largest - largest);
    sum = fmaf(factor, other.sum, sum);
    values.x = fmaf(factor, other.values.x, values.x);
    values.y = fmaf(factor, other.values.y, values.y);
    values.z = fmaf(factor, other.values.z, values.z);
    values.w = fmaf(factor, other.values.w, values.w);
  }
};

template <int kCount>
DEVICE Partial merge(const Partial (&parts)[kCount]) {
  Partial total;
#pragma unroll
  for (const Partial &part : parts)
    total.largest = fmaxf(total.largest, part.largest);
#pragma unroll
  for (const Partial &part : parts)
    total.add(part);
  return total;
}

// Merges the partials of the lanes that lie a multiple of `stride` apart; a power of two.
DEVICE Partial merge_over_lanes(const Partial &own, int stride) {
  Partial total;
  total.largest = max_over_lanes(own.largest, stride, kWarpLanes);
  total.add(own);
  for (int mask = stride; mask < kWarpLanes; mask *= 2) {
    total.sum += from_partner(total.sum, mask);
    total.values.x += from_partner(total.values.x, mask);
    total.values.y += from_partner(total.values.y, mask);
    total.values.z += from_partner(total.values.z, mask);
    total.values.w += from_partner(total.values.w, mask);
  }
  return total;
}

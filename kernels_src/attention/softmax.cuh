// The softmax, in base 2: running over a warp's tiles, and merged across warps and shares.
#pragma once

#include "common/formats.cuh"
#include "common/warp.cuh"

constexpr float kLog2E = 1.44269504f;

// The base before any key is seen. It is finite so that the difference of two is never NaN.
constexpr float kLowestScore = -3.4028234e38f;

DEVICE float minus_infinity() {
  return __uint_as_float(0xff800000);
}

// Eight heads' softmax over a stream of 16-token tiles. Scores and values are matrix fragments
// with heads as columns, so a lane follows two heads: elements 0 and 2, and elements 1 and 3.
template <class Operand>
struct RunningSoftmax {
  // A weight is 2^(score - base). The base moves only when a weight would pass 2^kCeiling, which is
  // rare, and then gives the largest 2^kLift: high in fp16's range, lest the long tail behind a
  // dominant key sink into the subnormals.
  static constexpr float kLift = Operand::kDtype == KERNEL_FP16 ? 11 : 0;
  static constexpr float kCeiling = Operand::kDtype == KERNEL_FP16 ? 15 : 6;

  float base[2] = {kLowestScore, kLowestScore};
  float sum[4] = {};

  // Turns a tile's scores into weights, as the right operand of a product over tokens. When the
  // base moves, what `values` has gathered is scaled down to suit.
  template <int kFragments>
  DEVICE void weigh(const float (&scores)[4], u32 (&weights)[2], float (&values)[kFragments][4]) {
    float above[4];
    subtract_base(above, scores);
    if (ptx::ballot(fmaxf(fmaxf(above[0], above[1]), fmaxf(above[2], above[3])) > kCeiling) != 0) {
#pragma unroll
      for (int head = 0; head < 2; ++head) {
        const float shrink = raise_base(head, fmaxf(scores[head], scores[head + 2]));
        sum[head] *= shrink;
#pragma unroll
        for (auto &fragment : values) {
          fragment[head] *= shrink;
          fragment[head + 2] *= shrink;
        }
      }
      subtract_base(above, scores);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      weights[half] = ptx::transpose_matrix(
          Operand::pack(ptx::exp2(above[2 * i64(half)]), ptx::exp2(above[2 * half + 1])));
    // Summing the weights as rounded makes the result a true average of the rows of V.
    constexpr u32 kOnes = Operand::kPairOfOnes;
    Operand::mma(sum, {kOnes, 0, kOnes, 0}, weights);
  }

private:
  DEVICE void subtract_base(float (&above)[4], const float (&scores)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      above[i] = scores[i] - base[i % 2];
  }

  // Returns the factor for what was gathered under the old base.
  DEVICE float raise_base(int head, float own_largest) {
    const float largest = max_over_lanes(own_largest, 4, kWarpLanes), old = base[head];
    // Beside a huge score, the lift may round to more than the ceiling.
    const bool lifts = kLift != 0 && largest - (largest - kLift) <= kCeiling;
    base[head] = fmaxf(old, lifts ? largest - kLift : largest);
    return ptx::exp2(old - base[head]);
  }
};

// Four channels of one head's attention over some of its keys, not yet divided by `sum`.
struct Partial {
  float base = kLowestScore;
  float sum = 0;
  float4 values = {};

  // Adds `other`, whose base is at most this one's.
  DEVICE void add(const Partial &other) {
    const float factor = ptx::exp2(other.base - base);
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
    total.base = fmaxf(total.base, part.base);
#pragma unroll
  for (const Partial &part : parts)
    total.add(part);
  return total;
}

// Merges the partials of the lanes that lie a multiple of `stride` apart; a power of two.
DEVICE Partial merge_over_lanes(const Partial &own, int stride) {
  Partial total;
  total.base = max_over_lanes(own.base, stride, kWarpLanes);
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

// cap * tanh(score / cap). The hardware's tanh is off by 5e-4, too much under a cap of 50.
DEVICE float apply_soft_cap(float score, float cap) {
  const float x = score * ptx::reciprocal(cap), square = x * x;
  const float series = score * fmaf(square, fmaf(square, 2.0f / 15, -1.0f / 3), 1);
  const float tanh = fmaf(-2, ptx::reciprocal(ptx::exp2(2 * kLog2E * x) + 1), 1);
  return square < 1.0f / 128 ? series : cap * tanh;
}

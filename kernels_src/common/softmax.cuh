// What every kernel's softmax has in common. Scores are in base 2.
#pragma once

#include "common/formats.cuh"
#include "common/warp.cuh"

constexpr float kLog2E = 1.44269504f;

// The base before any key is seen. It is finite so that the difference of two is never NaN.
constexpr float kLowestScore = -3.4028234e38f;

DEVICE float minus_infinity() {
  return __uint_as_float(0xff800000);
}

DEVICE float not_a_number() {
  return __uint_as_float(0x7fffffff);
}

DEVICE float4 plus(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

DEVICE float4 times(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

DEVICE float4 times(float4 a, float b) {
  return times(a, {b, b, b, b});
}

// What takes the scores of a lane's two rows to base 2. Each is positive.
struct Units {
  float of[2];

  DEVICE Units(float both) : of{both, both} {}
  DEVICE Units(float first, float second) : of{first, second} {}
};

// Four channels of one row's attention over some of its keys, not yet divided by `sum`.
struct Partial {
  float base = kLowestScore;
  float sum = 0;
  float4 values = {};

  // Adds `other`, whose base is at most this one's.
  DEVICE void add(const Partial &other) {
    const float factor = ptx::exp2(other.base - base);
    sum = fmaf(factor, other.sum, sum);
    add_values(factor, other.values);
  }

  DEVICE void add_values(float factor, float4 others) {
    values = {fmaf(factor, others.x, values.x), fmaf(factor, others.y, values.y),
              fmaf(factor, others.z, values.z), fmaf(factor, others.w, values.w)};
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

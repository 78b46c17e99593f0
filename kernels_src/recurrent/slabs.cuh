// What a scanning warp does with 16 rows of a state by 16 tokens, between its MMAs. solve.cuh has
// the formulas.
#pragma once

#include "recurrent/solve.cuh"

// As the accumulators of two MMAs, and as their A operand.
using Slab = float (*)[4];
using Operand = u32[4];

// Of the two tokens that the lane has in fragment f.
DEVICE float2 factors_of(const float *factors, int f) {
  return reinterpret_cast<const float2 *>(factors)[4 * f + lane_in_quad()];
}

// X^T, from V^T.
template <class Format>
DEVICE void subtract_known(Operand &values, Slab known, const float *key_factors) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 factors = factors_of(key_factors, i / 2);
    const int first = i % 2 * 2;
    values[i] = Format::pack(fmaf(-factors.x, known[i / 2][first], Format::first(values[i])),
                             fmaf(-factors.y, known[i / 2][first + 1], Format::second(values[i])));
  }
}

DEVICE void scale_output(Slab output, const float *query_factors) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float2 factors = factors_of(query_factors, i / 4);
    output[i / 4][i % 4] *= i % 2 == 0 ? factors.x : factors.y;
  }
}

// Under the delta rule, the updates of a key that repeats cancel each other. So they keep twice the
// digits.
template <class Format>
DEVICE void split_updates(Operand &rounded, Operand &rest, Slab updates) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int first = i % 2 * 2;
    const SplitPair split = split_pair<Format>(updates[i / 2][first], updates[i / 2][first + 1]);
    rounded[i] = split.rounded;
    rest[i] = split.rest;
  }
}

// What the Hopper prefill kernel does for scales that are finer than a head's.
#pragma once

#include "attention/append/loader.cuh"
#include "attention/query_scale.cuh"
#include "attention/token_scales.cuh"

// Those of a step's tokens, in shared memory. They are published with its keys, and outlive them by
// a softmax, so their ring has twice the stages.
template <int kTokens>
struct alignas(16) StepScales {
  float of_keys[kTokens];
  float lifts[kTokens];
  float2 of_weights[kTokens]; // the inverse and the significand

  DEVICE void store(int token, float of_key, float of_value) {
    const LiftedScale value(of_value);
    const int place = token / 16 * 16 + token % 8 / 2 * 4 + token % 16 / 8 * 2 + token % 2;
    of_keys[place] = of_key;
    lifts[place] = value.lift;
    of_weights[token] = {value.inverse, value.significand};
  }

  DEVICE void scale_products(float (&scores)[kTokens / 8][4]) const {
#pragma unroll
    for (int f = 0; f < kTokens / 8; ++f) {
      const float2 own = pair_of(of_keys, f);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        scores[f][i] *= i % 2 == 0 ? own.x : own.y;
    }
  }

  // They then have no unit.
  DEVICE void lift_scores(float (&scores)[kTokens / 8][4], Units unit) const {
#pragma unroll
    for (int f = 0; f < kTokens / 8; ++f) {
      const float2 own = pair_of(lifts, f);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        scores[f][i] = fmaf(scores[f][i], unit.of[i / 2], i % 2 == 0 ? own.x : own.y);
    }
  }

  // From the lifted weights.
  DEVICE void make_weights(u32 (&weights)[kTokens / 16][4], float (&sums)[2],
                           const float (&lifted)[kTokens / 8][4]) const {
#pragma unroll
    for (int f = 0; f < kTokens / 8; ++f) {
      const float4 own = *reinterpret_cast<const float4 *>(&of_weights[column_of(f, 0)]);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float first = lifted[f][2 * side], next = lifted[f][2 * side + 1];
        sums[side] = fmaf(first, own.x, fmaf(next, own.z, sums[side]));
        weights[f / 2][f % 2 * 2 + side] = format::fp16::pack(first * own.y, next * own.w);
      }
    }
  }

private:
  // The registers hold only one load at a time, so a lane's numbers of two fragments are adjacent.
  static DEVICE float2 pair_of(const float (&numbers)[kTokens], int fragment) {
    const float4 both =
        reinterpret_cast<const float4 *>(numbers)[fragment / 2 * 4 + lane_in_quad()];
    return fragment % 2 == 0 ? float2{both.x, both.y} : float2{both.z, both.w};
  }
};

// Folds the scales and zero points of K's channels into 16 rows of queries, as fragments. What fp16
// loses of them goes to keep_rest(fragment, its index), for a second MMA (scales.cuh). Sets what
// the zero points add to each side's products.
template <class Query, class Cache, int kFragments, class KeepRest>
DEVICE void fold_channels(u32 (&queries)[kFragments][4], float (&offsets)[2],
                          QueryScale<Query, Cache> &scale, const AttentionParams &params,
                          const Item &item, KeepRest keep_rest) {
  using Half = format::fp16;
  const auto pair_of = [&](const float *numbers, int i, float absent) {
    const int channel = column_of(i / 2, 0);
    return numbers != nullptr && channel < params.head_dim
               ? ptx::load_constant(reinterpret_cast<const float2 *>(
                     numbers + u32(item.kv_head * params.head_dim + channel)))
               : float2{absent, absent};
  };
  float2 folded[4 * kFragments];
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) {
    const float2 own = pair_of(params.k_fine.of_channels, i, 1);
    const u32 pair = queries[i / 4][i % 4];
    folded[i] = {Query::first(pair) * own.x, Query::second(pair) * own.y};
    largest[i % 2] = fmaxf(largest[i % 2], fmaxf(fabsf(folded[i].x), fabsf(folded[i].y)));
  }
  scale.settle(params, item, largest);
  u32 rest[4];
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) {
    const float first = folded[i].x * scale.factor(i % 2), next = folded[i].y * scale.factor(i % 2);
    const u32 kept = queries[i / 4][i % 4] = Half::pack(first, next);
    rest[i % 4] = Half::pack(first - Half::first(kept), next - Half::second(kept));
    if (i % 4 == 3)
      keep_rest(rest, i / 4);
    if (Cache::kBits == 4) {
      const float2 zeros = pair_of(params.k_fine.zero_points, i, 0);
      offsets[i % 2] = fmaf(-first, zeros.x, fmaf(-next, zeros.y, offsets[i % 2]));
    }
  }
#pragma unroll
  for (int side = 0; side < 2 && Cache::kBits == 4; ++side)
    offsets[side] = sum_over_lanes(offsets[side], 1, 4) / Cache::upcast_unit();
}

// What the sampler's kernels share: a row's logits, and its draw.
//
// The draw is a race (the Gumbel-max trick). Each token gets noise from a hash of the seed, the
// position and its id, and the largest sum of logit and noise wins. The winner among any set of
// tokens is then a fair sample from that set.
//
// Block x has row x. A variant defines FORMAT, that of the logits.
#pragma once

#include "common/formats.cuh"
#include "common/kernel.cuh"
#include "common/softmax.cuh"
#include "common/warp.cuh"
#include "ptx/memory.cuh"
#include "ptx/streaming.cuh"
#include "sample/params.h"

namespace format {
struct fp32 {
  static constexpr int kDtype = CUBINET_FP32;
  static DEVICE float first(u32 bits) { return __uint_as_float(bits); }
};
} // namespace format

using Format = format::FORMAT;

constexpr int kLaneLogits = SEGMENT_LOGITS / kWarpLanes;

// A token and its score. No token has a score of minus infinity.
struct Entrant {
  float score = minus_infinity();
  int token = 0;

  // Ties go to the lower token, and a NaN never wins.
  DEVICE void meet(float other_score, int other_token) {
    if (other_score > score || (other_score == score && other_token < token))
      *this = {other_score, other_token};
  }

  DEVICE void meet_lanes() {
#pragma unroll
    for (int mask = 1; mask < kWarpLanes; mask *= 2) {
      const float other_score = from_partner(score, mask);
      meet(other_score, int(ptx::shuffle_xor(u32(token), mask)));
    }
  }
};

// The row's item of an optional array.
template <class T>
DEVICE T of_row(const T *array, T absent) {
  return array != nullptr ? ptx::load_fresh(array + blockIdx.x) : absent;
}

class Row {
public:
  DEVICE explicit Row(const SampleParams &params)
      : logits_(params.logits + blockIdx.x * params.stride), n_(params.n) {
    const float temperature = of_row(params.temperatures, 0.0f);
    const i64 position = params.has_int64_positions
                             ? of_row(static_cast<const i64 *>(params.positions), 0LL)
                             : of_row(static_cast<const int *>(params.positions), 0);
    is_greedy = !(temperature > 0);
    sharpness = kLog2E * ptx::reciprocal(fminf(fmaxf(temperature, 1e-30f), 1e30f));
    key_ = scramble(scramble(of_row(params.seeds, 0ULL)) + u64(position));
  }

  bool is_greedy;
  float sharpness; // turns differences of logits into exponents of two

  // NaN, and what lies beyond the row, count as minus infinity. Infinity is made finite.
  DEVICE float logit(int token) const { return cleaned(load(token)); }

  // Item i is of the token token_of(segment, i).
  DEVICE void read(float (&logits)[kLaneLogits], int segment) const {
    u32 bits[kLaneLogits];
#pragma unroll
    for (int i = 0; i < kLaneLogits; ++i)
      bits[i] = load(token_of(segment, i));
#pragma unroll
    for (int i = 0; i < kLaneLogits; ++i)
      logits[i] = cleaned(bits[i]);
  }

  static DEVICE int token_of(int segment, int i) {
    return segment * SEGMENT_LOGITS + i * kWarpLanes + lane_index();
  }

  // In the race. `peak` keeps the noise's digits at a low temperature.
  DEVICE float score(float logit, float peak, int token) const {
    return fmaf(logit - peak, sharpness, noise(token));
  }

private:
  DEVICE u32 load(int token) const {
    u32 bits = ~0U;
    if constexpr (Format::kDtype == CUBINET_FP32)
      ptx::load_ahead(bits, reinterpret_cast<const u32 *>(logits_) + token, token < n_);
    else
      ptx::load_ahead(bits, reinterpret_cast<const u16 *>(logits_) + token, token < n_);
    return bits;
  }

  // The addition turns -0 into 0.
  static DEVICE float cleaned(u32 bits) {
    return fminf(fmaxf(Format::first(bits) + 0.0f, minus_infinity()), -kLowestScore);
  }

  // SplitMix64's step.
  static DEVICE u64 scramble(u64 bits) {
    bits += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  // MurmurHash3's finaliser.
  static DEVICE u32 mix(u32 bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return bits ^ bits >> 16;
  }

  // -log2(-ln(1 - v)) for an even v in (0, 1). An unlikely token wins by a tiny v, whose digits
  // 1 - v would lose, so those take the logarithm's series.
  DEVICE float noise(int token) const {
    const u32 bits = mix(mix(u32(token) ^ u32(key_)) + u32(key_ >> 32));
    const float v = fminf(fmaf(float(bits), 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
    const float series = v * fmaf(v, fmaf(v, fmaf(v, 0.25f, 1.0f / 3), 0.5f), 1);
    return -ptx::log2(v < 1.0f / 32 ? series : -ptx::log2(1 - v) * (1 / kLog2E));
  }

  const char *logits_;
  int n_;
  u64 key_;
};

// clang-format off
#define SAMPLE_TRAITS(part, thread_count, shared)                                                  \
  KERNEL_TRAITS(.op = "sample", .role = #part, .backend = PORTABLE_BACKEND,                        \
                .params_bytes = sizeof(SampleParams), .threads = (thread_count),                   \
                .shared_bytes = (shared), .blocks_per_sm = 1024 / (thread_count),                  \
                .is_dependent_launch = ptx::kHasDependentLaunch)                                   \
  KERNEL_PROPERTIES(SampleProperties, .dtype = Format::kDtype)
// clang-format on

// How the scales of a quantised cache enter attention. The codes themselves are multiplied as they
// are: K's scales fold into the queries or the scores, and V's into the weights or the sums.
#pragma once

#include "common/kv/params.h"
#include "common/softmax.cuh"
#include "ptx/memory.cuh"

DEVICE float head_scale(const ScaleParams &scales, int kv_head) {
  return scales.data ? ptx::load_constant(scales.data + kv_head * scales.head_stride) : 1.0f;
}

DEVICE float head_scale(const HeadScaleParams &scales, int request, int kv_head) {
  return scales.data ? ptx::load_constant(scales.data + i64(request) * scales.request_stride +
                                          i64(kv_head) * scales.head_stride)
                     : 1.0f;
}

// From a product of a query and a key to a score in base 2, short of the scales of the cache.
DEVICE float score_scale_of(const AttentionParams &params, int request, int kv_head) {
  return params.has_options ? params.score_scale * head_scale(params.q_scales, request, kv_head)
                            : params.score_scale;
}

DEVICE float4 load_four(const float *values) {
  return ptx::load_constant(reinterpret_cast<const float4 *>(values));
}

DEVICE void load_eight(float (&values)[8], const float *source) {
  const float4 low = load_four(source), high = load_four(source + 4);
  const float all[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 8; ++i)
    values[i] = all[i];
}

// A quantised cache is multiplied in fp16. A query gets there times the power of two that puts its
// largest channel just under 2^15, so that bf16 channels within 2^-31 of it stay exact.
struct Narrowing {
  float factor;
  float inverse;

  DEVICE explicit Narrowing(float largest) {
    const u32 exponent = max(__float_as_uint(largest) >> 23, 15U) - 14;
    factor = __uint_as_float((254 - exponent) << 23);
    inverse = __uint_as_float(exponent << 23);
  }
};

// Whether there may be scales or zero points for each channel. For int4 they are no option.
template <class Cache>
DEVICE bool expects_channel_scales(const AttentionParams &params) {
  return Cache::kBits == 4 || (Cache::kBits == 8 && params.has_options);
}

// Rounding a query times the scales of K's channels puts an error into each score that grows with
// it, and that the lse would show. So there a second MMA takes what was left over.
template <class Cache>
DEVICE bool refines_queries(const AttentionParams &params) {
  return expects_channel_scales<Cache>(params) && params.k_fine.of_channels != nullptr;
}

// A token's own V scale multiplies its weight before that is rounded to fp16. So the softmax keeps
// the product in range, and tracks the score plus this. A scale of zero is safe.
DEVICE float lift_of_scale(float scale) {
  return ptx::log2(fmaxf(fabsf(scale), 0x1p-60f));
}

// Those of four channels of V; zeros where it has none.
DEVICE float4 value_zero_points(const AttentionParams &params, int kv_head, int channel) {
  return params.v_fine.zero_points != nullptr && channel < params.head_dim_v
             ? load_four(params.v_fine.zero_points + u32(kv_head * params.head_dim_v + channel))
             : float4{};
}

// From four channels' weighted sums of upcast codes to those of values, short of upcast_unit().
// `sum` is that of the weights. int4 codes have had their centres taken off already.
DEVICE float4 scale_channels(const AttentionParams &params, int kv_head, int channel, float sum,
                             float4 codes) {
  const u32 at = u32(kv_head * params.head_dim_v + channel);
  if (params.v_fine.zero_points != nullptr) {
    const float4 zero = load_four(params.v_fine.zero_points + at);
    const auto less = [&](float of_codes, float point) {
      using format::int4;
      return fmaf(sum / -int4::upcast_unit(), point - int4::centre_of(point), of_codes);
    };
    codes = {less(codes.x, zero.x), less(codes.y, zero.y), less(codes.z, zero.z),
             less(codes.w, zero.w)};
  }
  return params.v_fine.of_channels != nullptr
             ? times(codes, load_four(params.v_fine.of_channels + at))
             : codes;
}

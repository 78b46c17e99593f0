#pragma once

#include "ptx/types.cuh"

namespace sim {

inline float bf16_value(u16 code) {
  return __uint_as_float(u32(code) << 16);
}

// Without a branch or a subnormal operand, so that a loop over it is vectorised and fast.
inline float fp16_value(u16 code) {
  const u32 magnitude = code & 0x7fffU;
  const u32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000U : 0x38000000U);
  const u32 subnormal = __float_as_uint(float(int(magnitude)) * 0x1p-24F);
  const u32 is_normal = -u32(magnitude >= 0x400);
  return __uint_as_float((normal & is_normal) | (subnormal & ~is_normal) | (code & 0x8000U) << 16);
}

inline u32 shift_rounding_to_even(u32 bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

inline u32 bf16_code(float value) {
  return __builtin_isnan(value) ? 0x7fff : shift_rounding_to_even(__float_as_uint(value), 16);
}

inline u32 fp16_code(float value) {
  if (__builtin_isnan(value))
    return 0x7fff;
  const float magnitude = fabsf(value);
  const u32 sign = __float_as_uint(value) >> 16 & 0x8000;
  if (magnitude < 0x1p-14F)
    return sign | u32(nearbyintf(magnitude * 0x1p24F));
  return sign | min(shift_rounding_to_even(__float_as_uint(magnitude) - 0x38000000, 13), 0x7c00U);
}

inline u32 e4m3_as_fp16(u32 code) {
  constexpr u16 kSubnormals[] = {0, 0x1800, 0x1c00, 0x1e00, 0x2000, 0x2100, 0x2200, 0x2300};
  const u32 magnitude = code & 0x7f;
  if (magnitude == 0x7f)
    return 0x7fff;
  return (code & 0x80) << 8 | (magnitude < 8 ? kSubnormals[magnitude] : (magnitude << 7) + 0x2000);
}

inline u32 e4m3_code(float value) {
  if (__builtin_isnan(value))
    return 0x7f;
  const float magnitude = fminf(fabsf(value), 448);
  const u32 sign = __float_as_uint(value) >> 24 & 0x80;
  if (magnitude < 0x1p-6F)
    return sign | u32(nearbyintf(magnitude * 0x1p9F));
  return sign | shift_rounding_to_even(__float_as_uint(magnitude) - 0x3c000000, 20);
}

inline float flush(float value) {
  return fabsf(value) < 0x1p-126F ? copysignf(0, value) : value;
}

} // namespace sim

namespace ptx {

inline u32 pack_fp16(float first, float second) {
  return sim::fp16_code(first) | sim::fp16_code(second) << 16;
}

inline u32 pack_bf16(float first, float second) {
  return sim::bf16_code(first) | sim::bf16_code(second) << 16;
}

template <int kHalf>
float unpack_fp16(u32 pair) {
  return sim::fp16_value(u16(pair >> 16 * kHalf));
}

// Rounding twice is exact wherever the sum fits fp32, as it does for the kernels' codes.
inline u32 multiply_add_fp16_pairs(u32 a, u32 b, u32 c) {
  return pack_fp16(fmaf(unpack_fp16<0>(a), unpack_fp16<0>(b), unpack_fp16<0>(c)),
                   fmaf(unpack_fp16<1>(a), unpack_fp16<1>(b), unpack_fp16<1>(c)));
}

inline u32 multiply_add_bf16_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    return fmaf(sim::bf16_value(u16(a >> shift)), sim::bf16_value(u16(b >> shift)),
                sim::bf16_value(u16(c >> shift)));
  };
  return pack_bf16(half(0), half(16));
}

template <int kHalf>
u32 repeat_half(u32 pair) {
  return (pair >> 16 * kHalf & 0xffff) * 0x10001;
}

inline u32 subtract_fp16_pairs(u32 a, u32 b) {
  return pack_fp16(sim::fp16_value(u16(a)) - sim::fp16_value(u16(b)),
                   sim::fp16_value(u16(a >> 16)) - sim::fp16_value(u16(b >> 16)));
}

inline bool has_e4m3_conversion() {
  return sim::grid->target >= 89;
}

template <int kHalf>
u32 e4m3_pair_to_fp16(u32 codes) {
  if (!has_e4m3_conversion())
    sim::fault("sm_%d cannot convert e4m3", sim::grid->target);
  return sim::e4m3_as_fp16(codes >> 16 * kHalf) | sim::e4m3_as_fp16(codes >> (16 * kHalf + 8))
                                                      << 16;
}

inline u32 pack_e4m3(float first, float second) {
  if (!has_e4m3_conversion())
    sim::fault("sm_%d cannot convert e4m3", sim::grid->target);
  return sim::e4m3_code(first) | sim::e4m3_code(second) << 8;
}

inline u32 prmt(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 byte = bytes >> 8 * (selector >> 4 * i & 7) & 0xff;
    result |= (selector >> 4 * i & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

inline float max_or_nan(float a, float b) {
  return __builtin_isnan(a) || __builtin_isnan(b) ? __uint_as_float(0x7fffffff) : fmaxf(a, b);
}

inline u32 mask_and_flip(u32 bits, u32 mask, u32 flips) {
  return (bits & mask) ^ flips;
}

inline float exp2(float x) {
  return sim::flush(exp2f(x));
}
inline float log2(float x) {
  return log2f(sim::flush(x));
}
inline float reciprocal(float x) {
  return sim::flush(1 / sim::flush(x));
}
inline float reciprocal_root(float x) {
  return 1 / sqrtf(sim::flush(x));
}
inline float sine(float x) {
  return sinf(x);
}
inline float cosine(float x) {
  return cosf(x);
}

} // namespace ptx

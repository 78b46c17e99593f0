// Conversions and special functions. A pair is two 16-bit values in one register, the first in
// the low half.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

DEVICE u32 pack_fp16(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

DEVICE u32 pack_bf16(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

template <int kHalf>
DEVICE float unpack_fp16(u32 pair) {
  float value;
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(halves[kHalf]));
  return value;
}

DEVICE u32 multiply_add_fp16_pairs(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

DEVICE u32 multiply_add_bf16_pairs(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// One half of a pair in both halves. Arithmetic on pairs takes such an operand for free.
template <int kHalf>
DEVICE u32 repeat_half(u32 pair) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[kHalf]));
  return pair;
}

DEVICE u32 subtract_fp16_pairs(u32 a, u32 b) {
  u32 pair;
  asm("sub.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

DEVICE bool has_e4m3_conversion() {
  return __CUDA_ARCH__ >= 890;
}

// Converts one half of `codes`, where the target can. The instruction picks the half for free.
template <int kHalf>
DEVICE u32 e4m3_pair_to_fp16(u32 codes) {
  u32 pair;
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[kHalf]));
  return pair;
}

// Rounds to the nearest codes and saturates, where the target can. The first is the low byte.
DEVICE u32 pack_e4m3(float first, float second) {
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(codes) : "f"(first), "f"(second));
  return codes;
}

// Byte i of the result is byte (selector >> 4i) & 7 of the eight bytes low, high. If the nibble's
// top bit is set, it is that byte's sign, eight times.
DEVICE u32 prmt(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// (bits & mask) ^ flips. Left to itself, the compiler makes two instructions of two constants.
DEVICE u32 mask_and_flip(u32 bits, u32 mask, u32 flips) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flips));
  return result;
}

// Unlike fmaxf, it gives NaN if either is.
DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

DEVICE float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

DEVICE float log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

DEVICE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

DEVICE float reciprocal_root(float x) {
  float result;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// From -pi to pi, both are within 1e-6.
DEVICE float sine(float x) {
  float result;
  asm("sin.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

DEVICE float cosine(float x) {
  float result;
  asm("cos.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

} // namespace ptx

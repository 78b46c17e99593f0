// Number formats. Each names the 16-bit `Operand` format in which tensor cores multiply it.
//
// An 8-bit format widens without rounding: widen<a, b>(codes) is the operand pair made of bytes a
// and b of `codes`, divided by widened_unit().
#pragma once

#include "ptx/arithmetic.cuh"
#include "ptx/matrix.cuh"
#include "traits.h"

namespace format {

template <class A, class B>
constexpr bool kSame = A::kDtype == B::kDtype;

struct fp16 {
  using Operand = fp16;
  static constexpr int kDtype = KERNEL_FP16;
  static constexpr int kBytes = 2;
  static DEVICE float widened_unit() { return 1; }
  static constexpr u32 kPairOfOnes = 0x3c003c00;

  static DEVICE u32 pack(float first, float second) { return ptx::pack_fp16(first, second); }
  static DEVICE void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    ptx::mma_fp16(c, a, b);
  }
};

struct bf16 {
  using Operand = bf16;
  static constexpr int kDtype = KERNEL_BF16;
  static constexpr int kBytes = 2;
  static DEVICE float widened_unit() { return 1; }
  static constexpr u32 kPairOfOnes = 0x3f803f80;

  static DEVICE u32 pack(float first, float second) { return ptx::pack_bf16(first, second); }
  static DEVICE float first(u32 pair) { return __uint_as_float(pair << 16); }
  static DEVICE float second(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
  static DEVICE void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    ptx::mma_bf16(c, a, b);
  }
};

struct int8 {
  using Operand = fp16;
  static constexpr int kDtype = KERNEL_INT8;
  static constexpr int kBytes = 1;
  static DEVICE float widened_unit() { return 1; }

  // The fp16 bits 0x64uu mean 1024 + uu. With uu = code + 128, subtracting 1152 leaves the code.
  template <int kFirst, int kSecond>
  static DEVICE u32 widen(u32 codes) {
    const u32 biased = ptx::permute_bytes(codes ^ 0x80808080, 0x64, 0x4040 | kSecond << 8 | kFirst);
    return ptx::subtract_fp16_pairs(biased, 0x64806480);
  }
};

struct e4m3 {
  using Operand = fp16;
  static constexpr int kDtype = KERNEL_E4M3;
  static constexpr int kBytes = 1;

  static DEVICE float widened_unit() { return ptx::has_e4m3_conversion() ? 1 : 256; }

  template <int kFirst, int kSecond>
  static DEVICE u32 widen(u32 codes) {
    static_assert(kSecond == kFirst + 1 || kSecond == kFirst + 2);
    if (!ptx::has_e4m3_conversion()) {
      // The seven magnitude bits move under fp16's five-bit exponent. Its bias is 8 larger, for
      // subnormals too. The NaN code reads as 480.
      const u32 high_bytes = ptx::permute_bytes(codes, 0, 0x0404 | kSecond << 12 | kFirst << 4);
      return (high_bytes & 0x80008000) | (high_bytes >> 1 & 0x3f803f80);
    }
    if (kSecond == kFirst + 1)
      return ptx::e4m3_pair_to_fp16<kFirst / 2>(codes);
    // Both interleaved pairs come from the same permutation, which the compiler then shares.
    return ptx::e4m3_pair_to_fp16<kFirst % 2>(ptx::permute_bytes(codes, 0, 0x3120));
  }
};

} // namespace format

// Number formats. Each names the 16-bit `Operand` format in which tensor cores multiply it.
//
// An 8-bit format upcasts without rounding: upcast<a, b>(codes) is the operand pair made of bytes a
// and b of `codes`, divided by upcast_unit(). encode() packs the nearest codes of four values, ties
// to even, and saturates.
#pragma once

#include "common/traits.h"
#include "ptx/arithmetic.cuh"
#include "ptx/matrix.cuh"

namespace format {

template <class A, class B>
constexpr bool kSame = A::kDtype == B::kDtype;

struct fp16 {
  using Operand = fp16;
  static constexpr int kDtype = CUBINET_FP16;
  static constexpr int kBits = 16;
  static DEVICE float upcast_unit() { return 1; }
  static constexpr u32 kPairOfOnes = 0x3c003c00;

  static DEVICE u32 pack(float first, float second) { return ptx::pack_fp16(first, second); }
  static DEVICE float first(u32 pair) { return ptx::unpack_fp16<0>(pair); }
  static DEVICE float second(u32 pair) { return ptx::unpack_fp16<1>(pair); }
  static DEVICE void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    ptx::mma_fp16(c, a, b);
  }
  static DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
    return ptx::multiply_add_fp16_pairs(a, b, c);
  }
};

struct bf16 {
  using Operand = bf16;
  static constexpr int kDtype = CUBINET_BF16;
  static constexpr int kBits = 16;
  static DEVICE float upcast_unit() { return 1; }
  static constexpr u32 kPairOfOnes = 0x3f803f80;

  static DEVICE u32 pack(float first, float second) { return ptx::pack_bf16(first, second); }
  static DEVICE float first(u32 pair) { return __uint_as_float(pair << 16); }
  static DEVICE float second(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
  static DEVICE void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    ptx::mma_bf16(c, a, b);
  }
  static DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
    return ptx::multiply_add_bf16_pairs(a, b, c);
  }
};

constexpr u32 kPairOfSigns = 0x80008000;

// Of pairs. Before sm_90, bf16 has no instruction but multiply_add.
template <class Format>
DEVICE u32 multiply(u32 a, u32 b) {
  return Format::multiply_add(a, b, kPairOfSigns);
}

template <class Format>
DEVICE u32 subtract(u32 a, u32 b) {
  return Format::multiply_add(b, Format::kPairOfOnes | kPairOfSigns, a);
}

// Adding 1.5 * 2^23 leaves the nearest integer, in two's complement, in the low bits.
constexpr float kRounder = 12582912.0f;

DEVICE u32 nearest_integer(float value, float lowest, float highest) {
  return __float_as_uint(fminf(fmaxf(value, lowest), highest) + kRounder);
}

DEVICE u32 low_bytes(u32 a, u32 b, u32 c, u32 d) {
  return ptx::prmt(ptx::prmt(a, b, 0x40), ptx::prmt(c, d, 0x40), 0x5410);
}

struct int8 {
  using Operand = fp16;
  static constexpr int kDtype = CUBINET_INT8;
  static constexpr int kBits = 8;
  static DEVICE float upcast_unit() { return 1; }

  // The fp16 bits 0x64uu mean 1024 + uu. With uu = code + 128, subtracting 1152 leaves the code.
  template <int kFirst, int kSecond>
  static DEVICE u32 upcast(u32 codes) {
    const u32 biased = ptx::prmt(codes ^ 0x80808080, 0x64, 0x4040 | kSecond << 8 | kFirst);
    return ptx::subtract_fp16_pairs(biased, 0x64806480);
  }

  static DEVICE u32 encode(float4 x, float lowest = -127) {
    const auto code = [&](float value) { return nearest_integer(value, lowest, 127); };
    return low_bytes(code(x.x), code(x.y), code(x.z), code(x.w));
  }
};

// A pair of 16-bit values: NaN where bytes kFirst and kSecond of `codes` are e4m3's NaN, else zero.
template <int kFirst, int kSecond>
DEVICE u32 e4m3_nans(u32 codes) {
  return ptx::prmt((codes & 0x7f7f7f7f) + 0x01010101, 0, 0x8888 | kFirst * 0x11 | kSecond * 0x1100);
}

struct e4m3 {
  using Operand = fp16;
  static constexpr int kDtype = CUBINET_E4M3;
  static constexpr int kBits = 8;

  static DEVICE float upcast_unit() { return ptx::has_e4m3_conversion() ? 1 : 256; }

  template <int kFirst, int kSecond>
  static DEVICE u32 upcast(u32 codes) {
    static_assert(kSecond == kFirst + 1 || kSecond == kFirst + 2);
    if (!ptx::has_e4m3_conversion()) {
      // The seven magnitude bits move under fp16's five-bit exponent. Its bias is 8 larger, for
      // subnormals too.
      const u32 high_bytes = ptx::prmt(codes, 0, 0x0404 | kSecond << 12 | kFirst << 4);
      return (high_bytes & 0x80008000) | (high_bytes >> 1 & 0x3f803f80) |
             e4m3_nans<kFirst, kSecond>(codes);
    }
    if (kSecond == kFirst + 1)
      return ptx::e4m3_pair_to_fp16<kFirst / 2>(codes);
    // Both interleaved pairs come from the same permutation, which the compiler then shares.
    return ptx::e4m3_pair_to_fp16<kFirst % 2>(ptx::prmt(codes, 0, 0x3120));
  }

  static DEVICE u32 encode(float4 x) {
    if (ptx::has_e4m3_conversion())
      return ptx::prmt(ptx::pack_e4m3(x.x, x.y), ptx::pack_e4m3(x.z, x.w), 0x5410);
    return low_bytes(nearest_code(x.x), nearest_code(x.y), nearest_code(x.z), nearest_code(x.w));
  }

private:
  // Adding 2^20 times the value's power of two leaves three fraction bits, rounded, at the bottom.
  static DEVICE u32 nearest_code(float value) {
    constexpr u32 kLowestPower = 121 << 23;
    const float magnitude = fminf(fabsf(value), 448);
    const u32 power = max(__float_as_uint(magnitude) & 0x7f800000, kLowestPower);
    const u32 units = __float_as_uint(magnitude + __uint_as_float(power + (20 << 23))) & 31;
    const u32 code = fabsf(value) >= 0 ? ((power - kLowestPower) >> 20) + units : 0x7f;
    return code | (__float_as_uint(value) >> 24 & 0x80);
  }
};

// Two codes a byte, the even channel in the low half.
struct int4 {
  using Operand = fp16;
  static constexpr int kDtype = CUBINET_INT4;
  static constexpr int kBits = 4;
  static DEVICE float upcast_unit() { return 512; }

  // Codes kFirst and kFirst + 4 of the eight, as subnormals: u = code + 8 times kSubnormal or, from
  // the high half of a byte, 16 times that. Long sums of u would lose the codes' digits, so this
  // serves as it is for K alone.
  static constexpr float kSubnormal = 0x1p-24f;
  template <int kFirst>
  static DEVICE u32 upcast_unsigned(u32 codes) {
    constexpr int kShift = kFirst % 2 * 4;
    return ptx::mask_and_flip(kFirst < 2 ? codes : codes >> 8, 0x000f000f << kShift,
                              0x00080008 << kShift);
  }

  // The number nearest to a zero point that fp16 can take from every code without rounding. Sums
  // of codes around their centre stay small, where others would cancel against the zero point and
  // leave the tensor cores' truncation behind.
  static DEVICE float centre_of(float zero_point) {
    constexpr float kTo128ths = kRounder / 128;
    return (fminf(fmaxf(zero_point, -8), 7) + kTo128ths) - kTo128ths;
  }

  static DEVICE u32 offsets_for(float zero_point, float next_zero_point) {
    return fp16::pack((centre_of(zero_point) + 8) / -upcast_unit(),
                      (centre_of(next_zero_point) + 8) / -upcast_unit());
  }

  static constexpr u32 kPlainOffsets = 0xa400a400; // for zero points of 0

  // The same two codes, less the centres that `offsets` stands for.
  template <int kFirst>
  static DEVICE u32 upcast(u32 codes, u32 offsets) {
    constexpr u32 kFactors = kFirst % 2 == 0 ? 0x78007800 : 0x68006800; // 2^15 and 2^11
    return ptx::multiply_add_fp16_pairs(upcast_unsigned<kFirst>(codes), kFactors, offsets);
  }

  // Biased by 8, the codes add up without carries. NaN becomes -8.
  static DEVICE u32 encode(const float (&x)[8]) {
    u32 sum = 0;
#pragma unroll
    for (int i = 7; i >= 0; --i)
      sum = 16 * sum + nearest_integer(x[i], -8, 7);
    return (sum + 0x11111111 * (8 - __float_as_uint(kRounder))) ^ 0x88888888;
  }
};

// Eight 16-bit values, which is what a lane moves at once.
template <class Format>
DEVICE void unpack_chunk(float (&values)[8], uint4 chunk) {
  const u32 pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int i = 0; i < 8; ++i)
    values[i] = i % 2 == 0 ? Format::first(pairs[i / 2]) : Format::second(pairs[i / 2]);
}

template <class Format>
DEVICE uint4 pack_chunk(const float (&values)[8]) {
  return {Format::pack(values[0], values[1]), Format::pack(values[2], values[3]),
          Format::pack(values[4], values[5]), Format::pack(values[6], values[7])};
}

} // namespace format

// An item of an array of fp32, fp16 or bf16.
DEVICE float load_float(const void *array, int dtype, i64 index) {
  if (dtype == CUBINET_FP32)
    return static_cast<const float *>(array)[index];
  const u32 bits = static_cast<const u16 *>(array)[index];
  return dtype == CUBINET_FP16 ? format::fp16::first(bits) : format::bf16::first(bits);
}

// e4m3 codes as operands of 16-bit MMAs. Format is that of the activations.
#pragma once

#include "common/formats.cuh"

// One half of four codes. In bf16 their bits stand for 2^-120 of their value. Extended by its sign
// and shifted, a code has both parts in place.
template <class Format, int kHalf>
DEVICE u32 upcast_codes(u32 codes) {
  if (!format::kSame<Format, format::bf16>)
    return format::e4m3::upcast<2 * kHalf, 2 * kHalf + 1>(codes);
  const u32 tiny = ptx::prmt(codes, 0, kHalf == 0 ? 0x9180 : 0xb3a2) << 4 & 0x87f087f0;
  return format::bf16::multiply_add(tiny, 0x7b807b80,
                                    format::e4m3_nans<2 * kHalf, 2 * kHalf + 1>(codes));
}

// A lane's four adjacent columns of rows r and r + 8, times the same columns of x.
template <class Format>
DEVICE void multiply_upcast(float (&products)[4], u32 upper, u32 lower, const u32 (&x)[2]) {
  Format::Operand::mma(products,
                       {upcast_codes<Format, 0>(upper), upcast_codes<Format, 0>(lower),
                        upcast_codes<Format, 1>(upper), upcast_codes<Format, 1>(lower)},
                       x);
}

template <class Format>
DEVICE void multiply_upcast(float (&products)[4], u32 upper, u32 lower, u32 x) {
  multiply_upcast<Format>(products, upper, lower,
                          {upcast_codes<Format, 0>(x), upcast_codes<Format, 1>(x)});
}

// What the products lack.
template <class Format>
DEVICE float upcast_unit() {
  const float unit = format::kSame<Format, format::bf16> ? 1 : format::e4m3::upcast_unit();
  return Format::kBits == 16 ? unit : unit * unit;
}

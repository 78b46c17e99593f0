// e2m1 codes, and the e4m3 scales of their blocks as checkpoints lay them out.
#pragma once

#include "common/formats.cuh"

#include "common/weights/blocks.h"

namespace format {

// Under fp16's exponent, the three magnitude bits stand for 2^-14 of their value.
DEVICE float e2m1_value(u32 code) {
  return fp16::first((code & 7) << 9 | (code & 8) << 12) * 0x1p14f;
}

// The magnitude bits of the nearest codes, ties to even. A code is a concave function of the
// value's size, made of three lines. NaN becomes 6.
DEVICE u32 e2m1_magnitudes(const float (&values)[8]) {
  u32 sum = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    const float size = fabsf(values[i]);
    const float code = fminf(fminf(fmaf(size, 2, kRounder), size + (kRounder + 2)),
                             fminf(fmaf(size, 0.5f, kRounder + 4), kRounder + 7));
    sum = 16 * sum + __float_as_uint(code);
  }
  return sum - 0x11111111 * __float_as_uint(kRounder);
}

DEVICE float e4m3_value(u32 code) {
  return (code & 0x7f) == 0x7f ? __uint_as_float(0x7fffffff)
                               : fp16::first((code & 0x7f) << 7 | (code & 0x80) << 8) * 256;
}

} // namespace format

// Of the scale in `row` and block `column`, where a row has `columns` blocks.
DEVICE u64 scale_offset(int layout, u32 row, u32 column, u32 columns) {
  const u64 quads = (columns + 3) / 4;
  if (layout == CUBINET_SCALE_LAYOUT_8X4)
    return (row / 8 * quads + column / 4) * 32 + (row % 8 * 4 + column % 4);
  if (layout == CUBINET_SCALE_LAYOUT_128X4)
    return (row / 128 * quads + column / 4) * 512 +
           (row % 32 * 16 + row % 128 / 32 * 4 + column % 4);
  return row * u64(columns) + column;
}

#pragma once

#include "ptx/matrix.cuh"

namespace ptx {

// 32 products of int8 are exact in fp16 operands and an fp32 sum.
inline void mma_s8(u32 (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  float sums[4] = {};
  for (const int shift : {0, 16}) {
    const auto widen = [&](u32 codes) {
      const auto value = [&](int bit) { return float(static_cast<signed char>(codes >> bit)); };
      return pack_fp16(value(shift), value(shift + 8));
    };
    mma_fp16(sums, {widen(a[0]), widen(a[1]), widen(a[2]), widen(a[3])},
             {widen(b[0]), widen(b[1])});
  }
  for (int i = 0; i < 4; ++i)
    c[i] += u32(int(sums[i]));
}

} // namespace ptx

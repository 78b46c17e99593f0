// The arithmetic of the tensor cores, on a tile of 16 x 8 results.
#pragma once

#include "ptx/arithmetic.cuh"

namespace sim {

template <unsigned kDepth>
void multiply_tiles(float (&products)[16][8], const float (&a)[16][kDepth],
                    const float (&b)[kDepth][8]) {
  using Quarter = float __attribute__((vector_size(16)));
  for (unsigned row = 0; row < 16; row += 4) {
    Quarter sums[4][2] = {}, right[2];
    for (unsigned k = 0; k < kDepth; ++k) {
      memcpy(right, b[k], sizeof right);
#pragma GCC unroll 8
      for (unsigned i = 0; i < 8; ++i)
        sums[i / 2][i % 2] += a[row + i / 2][k] * right[i % 2];
    }
    memcpy(products[row], sums, sizeof sums);
  }
}

// Tensor cores round towards zero, so a long sum falls short. The real ones cut each of the addends
// too, and lose about twice as much as this.
inline float truncated(double sum) {
  constexpr u64 kBeyondFloat = (u64(1) << 29) - 1;
  return float(__builtin_bit_cast(double, __builtin_bit_cast(u64, sum) & ~kBeyondFloat));
}

inline void accumulate(float *fragment, const float (&products)[16][8], unsigned lane, bool adds) {
#pragma GCC unroll 4
  for (unsigned i = 0; i < 4; ++i)
    fragment[i] = truncated((adds ? double(fragment[i]) : 0) +
                            products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
}

// Of int8, whose 32 products are exact in a float.
inline void accumulate(u32 *fragment, const float (&products)[16][8], unsigned lane, bool adds) {
  for (unsigned i = 0; i < 4; ++i)
    fragment[i] =
        (adds ? fragment[i] : 0) + u32(int(products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]));
}

} // namespace sim

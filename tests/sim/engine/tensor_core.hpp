// The arithmetic of the tensor cores, on a tile of 16 x 8 results.
#pragma once

#include "ptx/arithmetic.cuh"

namespace sim {

template <unsigned kDepth>
void multiply_tiles(float (&products)[16][8], const float (&a)[16][kDepth],
                    const float (&b)[kDepth][8]) {
  using Row = float __attribute__((vector_size(32)));
  for (unsigned row = 0; row < 16; row += 8) {
    Row sums[8] = {}, right;
    for (unsigned k = 0; k < kDepth; ++k) {
      memcpy(&right, b[k], sizeof right);
#pragma GCC unroll 8
      for (unsigned i = 0; i < 8; ++i)
        sums[i] += a[row + i][k] * right;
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
  float sums[4] = {}, own[4];
  if (adds)
    memcpy(sums, fragment, sizeof sums);
  for (size_t half = 0; half < 2; ++half)
    memcpy(&own[2 * half], &products[lane / 4 + 8 * half][lane % 4 * size_t(2)], sizeof own / 2);
  for (unsigned i = 0; i < 4; ++i)
    sums[i] = truncated(double(sums[i]) + own[i]);
  memcpy(fragment, sums, sizeof sums);
}

// Of int8, whose 32 products are exact in a float.
inline void accumulate(u32 *fragment, const float (&products)[16][8], unsigned lane, bool adds) {
  for (unsigned i = 0; i < 4; ++i)
    fragment[i] =
        (adds ? fragment[i] : 0) + u32(int(products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]));
}

} // namespace sim

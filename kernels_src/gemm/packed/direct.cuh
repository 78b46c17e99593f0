// Packed weights on their way straight into registers (narrow.cuh). In each slice, lane t of a quad
// has columns 16t to 16t + 15.
#pragma once

#include "gemm/narrow.cuh"
#include "gemm/packed/slices.cuh"

// Eight columns of x, from `column` on. Those beyond the last become zeros.
template <class Format>
DEVICE void scale_inputs(uint4 &x, const GemmParams &params, int column) {
  uint4 by = {};
  ptx::load_ahead(by, params.input_scales + column, column < params.k);
  x = {format::multiply<Format>(x.x, by.x), format::multiply<Format>(x.y, by.y),
       format::multiply<Format>(x.z, by.z), format::multiply<Format>(x.w, by.w)};
}

// Word w of a chunk of codes has the lane's columns 2w and 2w + 1, and 8 further on. Words `word`
// and `word + 1` make the operands of two MMAs, which leaves each pair of x in adjacent registers.
template <class Format, int kColumns>
DEVICE void multiply_words(float (&sums)[kColumns][4], const u32 (&weights)[2][4],
                           const uint4 (&x)[kColumns][2], int word) {
#pragma unroll
  for (int i = 0; i < 2 * kColumns; ++i) {
    const int pair = i / kColumns * 2;
    const uint4 &chunk = x[i % kColumns][i / kColumns];
    Format::mma(sums[i % kColumns],
                {weights[0][pair], weights[0][pair + 1], weights[1][pair], weights[1][pair + 1]},
                {word_of(chunk, word), word_of(chunk, word + 1)});
  }
}

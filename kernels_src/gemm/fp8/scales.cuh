// The scales of one K block of e4m3 operands, on their way through shared memory.
#pragma once

#include "gemm/tiles.cuh"
#include "ptx/memory.cuh"

DEVICE const float *locate_scale(const BlockScaleParams &scales, int row, int k_block) {
  return scales.data + (u32(row) * u64(scales.row_stride) + u32(k_block) * u64(scales.k_stride));
}

DEVICE const float *locate_weight_scale(const GemmParams &params, Channel channel, int k_block) {
  return on_side(locate_scale(params.w_scales, int(u32(channel.index) / FP8_BLOCK), k_block),
                 channel.side, params.to_ups.scales);
}

template <int kTokens>
struct alignas(16) KBlockScales {
  float of_tokens[kTokens];
  float of_blocks[2]; // of the weights; the second is the ups', or else the next block's

  // Weights with a scale for each channel get it at the end.
  DEVICE float of_weights(const GemmParams &params, int block) const {
    return params.w_scales.data != nullptr ? of_blocks[block] : 1;
  }

  // Adds a K block's products, whose columns are tokens, to the sums.
  template <int kColumns>
  DEVICE void promote(float (&sums)[kColumns][4], const float (&products)[kColumns][4],
                      float factor, bool by_token) const {
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const float2 own =
          by_token ? reinterpret_cast<const float2 *>(of_tokens)[4 * column + lane_in_quad()]
                   : float2{1, 1};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[column][i] =
            fmaf(products[column][i], factor * (i % 2 == 0 ? own.x : own.y), sums[column][i]);
    }
  }
};

// The scales of one unit of e4m3 operands, on their way through shared memory.
#pragma once

#include "gemm/tiles.cuh"
#include "ptx/memory.cuh"

template <int kTokens, int kChannels>
struct alignas(16) UnitScales {
  static constexpr int kPanels = kChannels / PANEL_CHANNELS;

  float of_tokens[kTokens];
  float of_panels[kPanels];

  // By kThreads threads, of which this is number `thread`.
  template <int kThreads>
  DEVICE void fetch(const GemmParams &params, const Tile &tile, int unit, int thread) {
    const auto copy = [&](float &target, const BlockScaleParams &scales, int row, bool present) {
      ptx::copy_word_async(ptx::shared_address(&target),
                           u64(scales.data + row * scales.row_stride + unit * scales.unit_stride), present);
    };
    if (params.x_scales.data != nullptr)
#pragma unroll 2
      for (int i = thread; i < kTokens; i += kThreads)
        copy(of_tokens[i], params.x_scales, tile.token + i, tile.token + i < params.m);
    const int channel = tile.channel + thread * PANEL_CHANNELS;
    if (params.w_scales.data != nullptr && thread < kPanels)
      copy(of_panels[thread], params.w_scales, channel / FP8_BLOCK, channel < params.n);
  }

  // Weights with a scale for each channel get it at the end.
  DEVICE float of_weights(const GemmParams &params, int panel) const {
    return params.w_scales.data != nullptr ? of_panels[panel] : 1;
  }

  // Adds a unit's products, whose columns are tokens, to the sums.
  template <int kColumns>
  DEVICE void promote(float (&sums)[kColumns][4], const float (&products)[kColumns][4], float factor,
                      bool by_token) const {
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const float2 own =
          by_token ? reinterpret_cast<const float2 *>(of_tokens)[4 * column + lane_in_quad()] : float2{1, 1};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[column][i] = fmaf(products[column][i], factor * (i % 2 == 0 ? own.x : own.y), sums[column][i]);
    }
  }
};

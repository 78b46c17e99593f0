// What the kernels share whose warps load weights and x straight into registers.
//
// The host lays a block's warps side by side and along K, and launches only as many as it needs.
// In each slice, lane t of a quad loads columns 16t to 16t + 15 of both operands: their order does
// not matter to a product, as long as both sides agree. Nothing passes through shared memory before
// the end, where one barrier publishes the warps' sums.
#pragma once

#include "gemm/output.cuh"
#include "gemm/packed/slices.cuh"
#include "gemm/tiles.cuh"
#include "ptx/streaming.cuh"

struct WarpPlace {
  int warp;
  int depth; // among those that share its channels
  int channel;
  Units units; // of the block; none for a warp beyond the last channel
};

DEVICE WarpPlace place_warp(const GemmParams &params, int channels) {
#ifdef ONE_SIDE
  const int own = find_warp_index();
  return {own, own, int(blockIdx.x) * channels, own_units(params)};
#endif
  const int warp = find_warp_index(), side = int(divide(u32(warp), params.depth_warps));
  const int channel = (int(blockIdx.x) * params.strip_warps + side) * channels;
  const Units units = own_units(params);
  return {warp, warp - side * int(params.depth_warps.value), channel,
          {units.first, channel < params.n ? units.end : 0}};
}

DEVICE int strip_of(int channel) {
  return int(u32(channel) % PANEL_CHANNELS / STRIP_CHANNELS);
}

DEVICE u32 word_of(const uint4 &chunk, int index) {
  return index == 0 ? chunk.x : index == 1 ? chunk.y : index == 2 ? chunk.z : chunk.w;
}

// Eight columns of x, from `column` on. Those beyond the last become zeros.
template <class Format>
DEVICE void scale_inputs(uint4 &x, const GemmParams &params, int column) {
  uint4 by = {};
  ptx::load_ahead(by, params.input_scales + column, column < params.k);
  x = {format::multiply<Format>(x.x, by.x), format::multiply<Format>(x.y, by.y),
       format::multiply<Format>(x.z, by.z), format::multiply<Format>(x.w, by.w)};
}

// Word w of a chunk of codes has the lane's columns 2w and 2w + 1, and 8 further on. Words `word`
// and `word + 1` make the operands of two products, which leaves each pair of x in adjacent
// registers.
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

template <int kTokens, int kChannels>
struct WarpSums {
  float of[kTokens][kChannels + 4];

  static DEVICE WarpSums &of_warp(int warp) {
    return reinterpret_cast<WarpSums *>(ptx::shared_memory())[warp];
  }

  // The channel that a lane delivers.
  static DEVICE int own_channel() { return lane_index() % kChannels; }

  // Adds those of the warps along K, in their order.
  static DEVICE void deliver(const GemmParams &params, const WarpPlace &place, Finish finish) {
    constexpr int kTokensAtOnce = kWarpLanes / kChannels;
    const int warps = int(params.depth_warps.value), channel = place.channel + own_channel();
    const WarpSums *all = &of_warp(place.warp - place.depth);
    ptx::sync_block();
#pragma unroll 1
    for (int token = place.depth * kTokensAtOnce + lane_index() / kChannels;
         token < params.m && channel < params.n; token += warps * kTokensAtOnce) {
      float sum = 0;
#pragma unroll 1
      for (int first = 0; first < warps; first += 4)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sum += first + i < warps ? all[first + i].of[token][own_channel()] : 0;
      deliver_value(params, token, channel, sum, finish);
    }
  }
};

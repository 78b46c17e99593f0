// The frame of the narrow kernels, which serve a few tokens. A block has a strip or two of
// channels and tile z of the tokens, and its warps share K; the host launches as many of them as
// suit the shape. With a gate, each side has that many.
//
// Both operands go straight into registers. Each lane loads adjacent columns: their order does not
// matter to an MMA, as long as both sides agree. Nothing passes through shared memory before the
// end, where one barrier publishes the warps' sums.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/tiles.cuh"
#include "ptx/streaming.cuh"

constexpr int kMostWarps = 16;

DEVICE u32 word_of(const uint4 &chunk, int index) {
  return index == 0 ? chunk.x : index == 1 ? chunk.y : index == 2 ? chunk.z : chunk.w;
}

struct NarrowWarp {
  int in_block;
  int side;
  int in_side;

  DEVICE explicit NarrowWarp(const GemmParams &params)
      : in_block(find_warp_index()), side(int(in_block >= params.warps)),
        in_side(in_block - side * params.warps) {}
};

template <int kTokens, int kStrips>
struct WarpSums {
  static constexpr int kChannels = kStrips * STRIP_CHANNELS;

  float of[kTokens][kChannels + 4];
  EpilogueTerms terms[kChannels];

  static DEVICE WarpSums &of_warp(int warp) {
    return reinterpret_cast<WarpSums *>(ptx::shared_memory())[warp];
  }

  static DEVICE int first_channel() { return int(blockIdx.x) * kChannels; }

  // Only the widest tile is ever one of several.
  static constexpr int kMostTokens = kTokens < 16 ? kTokens : MOST_NARROW_TILES * kTokens;

  static_assert(!kGrouped || kMostTokens == kTokens, "there, block z has an expert's tile");

  static DEVICE int first_token() { return kMostTokens > kTokens ? int(blockIdx.z) * kTokens : 0; }

  // Before anything else. A block has its channels on both sides.
  template <bool kPacked>
  static DEVICE void prefetch(const GemmParams &params) {
    const u32 round = threadIdx.x / kChannels;
    prefetch_weights<kPacked>(params, {int(round) & params.is_gated, own_channel()},
                              round >> params.is_gated);
  }

  // The channel that a lane delivers.
  static DEVICE int own_channel() { return first_channel() + lane_index() % kChannels; }

  template <int kColumns>
  DEVICE void store(const float (&sums)[kStrips][kColumns][4]) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
#pragma unroll
      for (int i = 0; i < 4 * kColumns; ++i)
        of[i / 4 * 8 + 2 * lane_in_quad() + i % 2]
          [strip * STRIP_CHANNELS + i % 4 / 2 * 8 + quad_index()] = sums[strip][i / 4][i % 4];
  }

  // `own` are the terms of the warp's side, for the lane's channel. A plain call has its own loop,
  // since each branch over cold code costs it a miss in the instruction cache.
  static DEVICE void deliver(const GemmParams &params, const NarrowWarp &warp, EpilogueTerms own) {
    if (!is_plain_value(params)) {
      if (lane_index() < kChannels)
        of_warp(warp.in_block).terms[lane_index()] = own;
      for_own_tokens(params, params.warps << params.is_gated, [&](int token) {
        deliver_fused_value(params, first_token() + token, own_channel(),
                            add_side(params, 0, token),
                            params.is_gated ? add_side(params, 1, token) : SideSums<1, 1>{});
      });
    } else {
      for_own_tokens(params, params.warps, [&](int token) {
        deliver_plain_value(params, first_token() + token, own_channel(),
                            add_side(params, 0, token).of[0], own);
      });
    }
  }

private:
  // Once the block's `warps` have all stored their sums.
  template <class Deliver>
  static DEVICE void for_own_tokens(const GemmParams &params, int warps, Deliver deliver) {
    const int tokens = min(params.m - first_token(), kTokens);
    ptx::sync_block();
#pragma unroll 1
    for (int token = int(threadIdx.x / kChannels); token < tokens && own_channel() < params.n;
         token += warps * (kWarpLanes / kChannels))
      deliver(token);
  }

  // In the order of the warps.
  static DEVICE SideSums<1, 1> add_side(const GemmParams &params, int side, int token) {
    const int warps = params.warps, channel = lane_index() % kChannels;
    const WarpSums *of_side = &of_warp(side * warps);
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < warps; first += 4)
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sum += first + i < warps ? of_side[first + i].of[token][channel] : 0;
    return {{sum}, &of_side->terms[channel]};
  }
};

// clang-format off
#define NARROW_TRAITS(Shared, ...)                                                                 \
  KERNEL_TRAITS(.op = GEMM_OPERATOR, .role = GEMM_OPERATOR, .backend = PORTABLE_BACKEND, .params_bytes = sizeof(EntryParams), .threads = kMostWarps * kWarpLanes, .shared_bytes = kMostWarps * sizeof(Shared), .blocks_per_sm = 1, .is_dependent_launch = ptx::kHasDependentLaunch) \
  GEMM_PROPERTIES(__VA_ARGS__)

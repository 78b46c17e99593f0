// How the GEMM kernels describe themselves, and which part of the product a block has.
#pragma once

#include "common/kernel.cuh"
#include "common/warp.cuh"
#include "gemm/grouped/product.cuh"

// A variant for dense weights defines this as the bytes of one.
#ifndef DENSE
#define DENSE 0
#endif

constexpr bool kDense = DENSE != 0;

// The same kernels serve NVFP4 and MXFP4 weights, and either output from 8-bit activations.
// clang-format off
#define HAS_BYTES(x) ((x) == CUBINET_E4M3 || (x) == CUBINET_INT8)
#define HAS_BYTE_ROWS(w, x) ((w) == CUBINET_E4M3 || (x) == CUBINET_INT8)
#define GEMM_PROPERTIES(w, x, most_m, least_group, how, tokens, channels, depth)                   \
  KERNEL_PROPERTIES(GemmProperties,                                                                \
    .weight = {w, (w) == CUBINET_NVFP4 ? CUBINET_MXFP4 : int(w)},                                  \
    .act_dtype = (x),                                                                              \
    .dtype = {HAS_BYTES(x) ? CUBINET_FP16 : int(x), HAS_BYTES(x) ? CUBINET_BF16 : int(x)},         \
    .m = {1, most_m}, .n = {1, GEMM_MOST_N},                                                       \
    .k = {8, (x) == CUBINET_INT8 ? int(LONGEST_INT8_SUM)                                           \
             : (w) == CUBINET_E4M3 && (x) == CUBINET_BF16 && (how) == METHOD_WGMMA                 \
                 ? int(LONGEST_BF16_SUM) : int(GEMM_MOST_K),                                       \
          HAS_BYTE_ROWS(w, x) && (how) == METHOD_NARROW ? 16 : 8},                                 \
    .group_size = {SMALL_GROUPS ? LEAST_GROUP : 0, SMALL_GROUPS ? LEAST_GROUP : K_BLOCK,           \
                   least_group},                                                                   \
    .row_alignment = {HAS_BYTE_ROWS(w, x) && (how) != METHOD_TILED ? 16 : 8, 16, 8},               \
    .method = (how), .tile_m = (tokens), .tile_n = (channels), .stages = (depth))
// clang-format on

constexpr int kSliceSteps = SLICE_DEPTH / 16;

// The first token and channel.
struct Tile {
  int token;
  int channel;
};

DEVICE Tile locate_tile(const TileParams &tiles, u32 index, int tokens, int channels) {
  const u32 band = divide(index, tiles.band), within = index - band * tiles.band.value;
  const Divisor height = int(band) < tiles.full_bands ? tiles.height : tiles.last_height;
  const u32 column = divide(within, height);
  return {int(band * tiles.height.value + within - column * height.value) * tokens,
          int(column) * channels};
}

struct KBlocks {
  int first;
  int end;
};

// Block y has part y of K.
DEVICE KBlocks own_k_blocks(const GemmParams &params) {
  const u32 start =
      params.paired || (kDense && params.is_batched) ? 0 : blockIdx.y * u32(params.k_blocks);
  return {int(divide(start, params.parts)),
          int(divide(start + u32(params.k_blocks), params.parts))};
}

// Of packed weights, the K block of the panel that holds `channel`. Panels beyond the last repeat
// it.
DEVICE const char *locate_k_block(const GemmParams &params, int channel, int k_block) {
  const u64 panel = u32(min(channel, params.n - 1)) / PANEL_CHANNELS;
  return params.packed.panels +
         (panel * u32(params.k_blocks) + u32(k_block)) * u32(params.packed.k_block_bytes);
}

DEVICE int strip_of(int channel) {
  return int(u32(channel) % PANEL_CHANNELS / STRIP_CHANNELS);
}

// The row of the weights, and of the bias, that a channel has; see GATING_HALVES.
DEVICE int row_of_channel(const GemmParams &params, int channel) {
  return kDense && params.dense.gating == GATING_HALVES
             ? int(u32(channel) / 2 + u32(channel) % 2 * (u32(params.n) / 2))
             : channel;
}

// A thread asks for a row of the weights. Of packed ones, a strip stands for a quarter of its
// panel.
template <bool kPacked>
DEVICE void prefetch_weights(const GemmParams &params, int first_channel, int channels) {
  const int own = int(threadIdx.x) * (kPacked ? STRIP_CHANNELS : 1), channel = first_channel + own;
  if (own >= channels || channel >= params.n)
    return;
  const KBlocks k_blocks = own_k_blocks(params);
  const int count = min(k_blocks.end - k_blocks.first, params.prefetched);
  if constexpr (kPacked) {
    const u32 quarter = u32(count * params.packed.k_block_bytes) / 4;
    ptx::prefetch_l2(locate_k_block(params, channel, k_blocks.first) +
                         u64(strip_of(channel)) * quarter,
                     quarter);
  } else {
    const int first = k_blocks.first * K_BLOCK,
              bytes = min(count * K_BLOCK, (DENSE == 2 ? 2 : 1) * params.k - first) & -16;
    if (bytes > 0)
      ptx::prefetch_l2(params.w.data +
                           ((row_of_channel(params, channel) * params.w.stride + first) & -16),
                       u32(bytes));
  }
}

// How every main kernel starts. The block's first tile has these channels.
template <bool kPacked>
DEVICE void prefetch_and_await(const GemmParams &params, int first_channel, int channels) {
  if (kGrouped)
    return; // it has waited, to learn its expert
  if (ptx::kHasDependentLaunch && params.prefetched != 0)
    prefetch_weights<kPacked>(params, first_channel, channels);
  await_previous_kernel();
}

// How the GEMM kernels describe themselves, and which part of the product a block has.
#pragma once

#include "common/kernel.cuh"
#include "common/warp.cuh"
#include "gemm/grouped/product.cuh"
#include "ptx/prefetch.cuh"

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
    .sides = {1, ((w) == CUBINET_E4M3 && FP8_BLOCK % int(channels) != 0) ||                        \
                 ((w) == CUBINET_INT4 && (how) == METHOD_WGMMA && int(channels) == PANEL_CHANNELS) \
                     ? 1 : 2},                                                                     \
    .method = (how), .tile_m = (tokens), .tile_n = (channels), .stages = (depth))
// clang-format on

constexpr int kSliceSteps = SLICE_DEPTH / 16;

// The first token and channel.
struct Tile {
  int token;
  int channel;
};

struct Channel {
  int side;
  int index;
};

// With a gate, a tile's second half has the ups of the gates in its first.
template <int kChannels>
DEVICE Channel channel_of_tile(const GemmParams &params, int first, int row) {
  const int side = params.is_gated & int(row >= kChannels / 2);
  return {side, first + row - side * (kChannels / 2)};
}

// From side 0's operand to that of this side.
template <class Item>
DEVICE Item *on_side(Item *pointer, int side, i64 offset) {
  return moved(pointer, side != 0 ? offset : 0);
}

DEVICE MatrixParams weights_of(const GemmParams &params, int side) {
  return {on_side(params.w.data, side, params.to_ups.w) +
              (kDense ? blockIdx.y * params.batch.w : 0),
          params.w.stride};
}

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
  if (kGrouped)
    return {0, params.k_blocks};
  const u32 start =
      params.paired || (kDense && params.is_batched) ? 0 : blockIdx.y * u32(params.k_blocks);
  return {int(divide(start, params.parts)),
          int(divide(start + u32(params.k_blocks), params.parts))};
}

// Of packed weights, the K block of the panel that holds `channel`. Panels beyond the last repeat
// it.
DEVICE const char *locate_k_block(const GemmParams &params, Channel channel, int k_block) {
  const u64 panel = u32(min(channel.index, params.n - 1)) / PANEL_CHANNELS;
  return on_side(params.packed.panels, channel.side, params.to_ups.w) +
         (panel * u32(params.k_blocks) + u32(k_block)) * u32(params.packed.k_block_bytes);
}

DEVICE int strip_of(int channel) {
  return int(u32(channel) % PANEL_CHANNELS / STRIP_CHANNELS);
}

// A thread asks L2 for line `line` of a row of the weights, which then arrives while the kernel
// finds its bearings. A panel of packed ones counts as 64 rows, whose lines alternate.
template <bool kPacked>
DEVICE void prefetch_weights(const GemmParams &params, Channel channel, u32 line) {
  constexpr u32 kLineBytes = 128;
  const u32 row = u32(min(channel.index, params.n - 1));
  const int first = own_k_blocks(params).first;
  // NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): within a row or a panel.
  const char *address = kPacked ? locate_k_block(params, channel, first) +
                                      (line * PANEL_CHANNELS + row % PANEL_CHANNELS) * kLineBytes
                                : weights_of(params, channel.side).data + row * params.w.stride +
                                      (u32(first) + line) * kLineBytes;
  // NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
  if (!kGrouped)
    ptx::prefetch_line(address, line < u32(params.prefetched));
}

// A portable grouped kernel has waited already, to learn its expert.
DEVICE void await_operands() {
  if (!kGrouped)
    await_previous_kernel();
}

// Of a tile that has kChannels, from `first_channel` on.
template <bool kPacked, int kChannels>
DEVICE void prefetch_tile(const GemmParams &params, int first_channel) {
  prefetch_weights<kPacked>(
      params, channel_of_tile<kChannels>(params, first_channel, int(threadIdx.x % kChannels)),
      threadIdx.x / kChannels);
}

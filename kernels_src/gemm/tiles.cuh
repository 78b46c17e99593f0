// How the GEMM kernels describe themselves, and which part of the product a block has.
#pragma once

#include "common/kernel.cuh"
#include "common/warp.cuh"
#include "gemm/params.h"
#include "ptx/launch.cuh"

// The same kernels serve NVFP4 and MXFP4 weights, and either output from e4m3 activations.
// clang-format off
#define GEMM_PROPERTIES(w, x, most_m, least_group, how, tokens, channels, depth)                   \
  KERNEL_PROPERTIES(GemmProperties,                                                                \
    .weight = {w, (w) == CUBINET_NVFP4 ? CUBINET_MXFP4 : int(w)},                                  \
    .act_dtype = (x),                                                                              \
    .dtype = {(x) == CUBINET_E4M3 ? CUBINET_FP16 : int(x),                                         \
              (x) == CUBINET_E4M3 ? CUBINET_BF16 : int(x)},                                        \
    .m = {1, most_m}, .n = {1, GEMM_MOST_N},                                                       \
    .k = {8, GEMM_MOST_K, (w) == CUBINET_E4M3 && (how) == METHOD_NARROW ? 16 : 8},                 \
    .group_size = {0, 128, least_group},                                                           \
    .row_alignment = {(w) == CUBINET_E4M3 && (how) != METHOD_TILED ? 16 : 8, 16, 8},               \
    .method = (how), .tile_m = (tokens), .tile_n = (channels), .stages = (depth))
// clang-format on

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
  const u32 start = params.paired ? 0 : blockIdx.y * u32(params.k_blocks);
  return {int(divide(start, params.parts)),
          int(divide(start + u32(params.k_blocks), params.parts))};
}

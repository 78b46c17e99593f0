// How the GEMM kernels describe themselves, and which part of the product a block has.
#pragma once

#include "common/kernel.cuh"
#include "common/warp.cuh"
#include "gemm/params.h"
#include "ptx/launch.cuh"

// The same kernels serve NVFP4 and MXFP4 weights, and either output from e4m3 activations.
// clang-format off
#define GEMM_PROPERTIES(weight, act, most_m, group, method, tile_m, tile_n, stages)                \
  {{"weight", KERNEL_PROPERTY_DTYPE, weight, (weight) == KERNEL_NVFP4 ? KERNEL_MXFP4 : (weight)},  \
   {"act_dtype", KERNEL_PROPERTY_DTYPE, act, act},                                                 \
   {"dtype", KERNEL_PROPERTY_DTYPE, (act) == KERNEL_E4M3 ? KERNEL_FP16 : (act),                    \
    (act) == KERNEL_E4M3 ? KERNEL_BF16 : (act)},                                                   \
   {"m", KERNEL_PROPERTY_RANGE, 1, most_m},                                                        \
   {"n", KERNEL_PROPERTY_RANGE, 1, GEMM_MOST_N},                                                   \
   {"k", KERNEL_PROPERTY_RANGE, 8, GEMM_MOST_K,                                                    \
    (weight) == KERNEL_E4M3 && (method) == METHOD_NARROW ? 16 : 8},                                \
   {"group_size", KERNEL_PROPERTY_RANGE, 0, 128, group},                                           \
   {"row_alignment", KERNEL_PROPERTY_RANGE,                                                        \
    (weight) == KERNEL_E4M3 && (method) != METHOD_TILED ? 16 : 8, 16, 8},                          \
   {"method", KERNEL_PROPERTY_NUMBER, method, method},                                             \
   {"tile_m", KERNEL_PROPERTY_NUMBER, tile_m, tile_m},                                             \
   {"tile_n", KERNEL_PROPERTY_NUMBER, tile_n, tile_n},                                             \
   {"stages", KERNEL_PROPERTY_NUMBER, stages, stages}}
// clang-format on

constexpr int kStartsEarly = ptx::kHasDependentLaunch ? KERNEL_DEPENDENT_LAUNCH : 0;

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

struct Units {
  int first;
  int end;
};

// Block y has part y of K.
DEVICE Units own_units(const GemmParams &params) {
  const u32 start = params.paired ? 0 : blockIdx.y * u32(params.units);
  return {int(divide(start, params.parts)), int(divide(start + u32(params.units), params.parts))};
}

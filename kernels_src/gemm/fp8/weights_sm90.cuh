// How the Hopper kernels (sm90/block.cuh) load a tile of e4m3 weights, and their blocks' scales.
#pragma once

#include "gemm/fp8/scales.cuh"
#include "gemm/sm90/block.cuh"

class WeightBoxes {
  static constexpr int kBoxChannels = BOX_ROWS_OF(kChannels);

public:
  DEVICE WeightBoxes(const Sm90GemmParams &params, const Tile &tile)
      : params_(params), gemm_(params.gemm), channel_(tile.channel),
        scales_(locate_scale(gemm_.w_scales, tile.channel / FP8_BLOCK, 0)) {}

  // That each call of load brings.
  DEVICE u32 bytes() const {
    return u32(round_up<kBoxChannels>(clamped(gemm_.n - channel_, 0, kChannels))) * kRowBytes;
  }

  DEVICE void load(const char *target, int column, SharedAddress full) const {
#pragma unroll
    for (int row = 0; row < kChannels; row += kBoxChannels)
      if (channel_ + row < gemm_.n)
        ptx::tma_load_2d(ptx::shared_address(target) + row * kRowBytes, &params_.w, channel_ + row,
                         column, full, weight_policy(gemm_));
  }

  // With cp.async. The tile reaches into so many blocks.
  template <int kBlocks>
  DEVICE void copy_scales(const float *target, int k_block) const {
    const float *first = scales_ + u32(k_block) * u64(gemm_.w_scales.k_stride);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      ptx::cp_async_word(ptx::shared_address(target + i),
                         u64(first + i * u64(gemm_.w_scales.row_stride)),
                         gemm_.w_scales.data != nullptr &&
                             (i == 0 ? channel_ : (channel_ | (FP8_BLOCK - 1)) + 1) < gemm_.n);
  }

private:
  const Sm90GemmParams &params_;
  const GemmParams &gemm_;
  int channel_;
  const float *scales_;
};

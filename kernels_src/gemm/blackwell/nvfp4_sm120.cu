// NVFP4 times NVFP4 on sm_120f, with the portable kernels' ring and epilogue (portable.cuh,
// nvfp4.cuh). A second barrier in each step publishes what the threads have rewritten.
//
// A variant defines TOKENS.
#include "gemm/blackwell/nvfp4.cuh"
#include "ptx/sm120/block_mma.cuh"

constexpr int kColumns = TOKENS / 8;

using SharedStorage = TiledStorage<Nvfp4Stage>;
using Sums = float[kWarpStrips][kColumns][4];

DEVICE void multiply_slice(Sums &sums, Nvfp4Stage &stage, int slice, int warp) {
  u32 w[kWarpStrips][4], w_scales[kWarpStrips];
  stage.w.load(w, warp, slice);
#pragma unroll
  for (int strip = 0; strip < kWarpStrips; ++strip)
    w_scales[strip] = stage.w_scales.of(slice, warp * kWarpChannels + strip * STRIP_CHANNELS +
                                                   lane_in_quad() % 2 * 8 + quad_index());
#pragma unroll
  for (int pair = 0; pair < kColumns; pair += 2) {
    u32 x[4];
    stage.x.load(x, 8 * pair, slice, false);
#pragma unroll
    for (int i = 0; i < 2 * kWarpStrips; ++i) {
      const int strip = i / 2, side = i % 2;
      ptx::mma_nvfp4(sums[strip][pair + side], w[strip],
                     {x[side != 0 ? 2 : 0], x[side != 0 ? 3 : 1]}, w_scales[strip],
                     stage.x_scales.of(slice, 8 * (pair + side) + quad_index()));
    }
  }
}

KERNEL_TRAITS(.op = "gemm", .role = "gemm", .backend = 120, .params_bytes = sizeof(GemmParams),
              .threads = kThreads, .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = 1,
              .is_dependent_launch = true)
NVFP4_PROPERTIES(SharedStorage::kStages)

GEMM_ENTRY(255) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  const int warp = find_warp_index();
  const Tile tile = start_tile<true, TOKENS>(params);
  Nvfp4Loader loader(params, tile);
  Sums sums = {};
  run_ring(
      shared, params, tile, 0, loader.steps(),
      [&](Nvfp4Stage &stage, int step) { loader.fetch(stage, step); },
      [&](Nvfp4Stage &stage, int) {
        move_signs(stage);
        rewrite_weights(stage, params.packed);
        ptx::sync_block();
#pragma unroll
        for (int slice = 0; slice < kStepSlices; ++slice)
          multiply_slice(sums, stage, slice, warp);
      });
#pragma unroll
  for (int i = 0; i < 4 * kWarpStrips * kColumns; ++i)
    sums[i / 4 / kColumns][i / 4 % kColumns][i % 4] /= kScaleUnit;
  deliver_tile(shared, params, tile, warp, sums);
}

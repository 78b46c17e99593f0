// NVFP4 times NVFP4 on sm_100a and sm_103a (ring.cuh, nvfp4.cuh). After the sums, tensor memory has
// the scales of two steps.
#include "gemm/blackwell/nvfp4.cuh"
#include "gemm/blackwell/ring.cuh"

constexpr int kScaleColumns = 4, kStepScaleColumns = 2 * kStepSlices * kScaleColumns;

using Ring = TensorRing<Nvfp4Stage, TOKENS + 2 * kStepScaleColumns <= 128 ? 128 : 256>;

DEVICE void multiply_step(const Ring &ring, const Nvfp4Stage &stage, int step) {
  constexpr u32 kE2m1 = 1, kEightRows = 8 * sizeof stage.w_scales.words[0][0];
#pragma unroll
  for (int i = 0; i < kStepSlices; ++i) {
    const u32 w_scales = ring.column(TOKENS + step % 2 * kStepScaleColumns + 2 * i * kScaleColumns);
    const u32 x_scales = w_scales + kScaleColumns;
    ptx::tcgen05_cp(w_scales, describe_rows(stage.w_scales.words[i], kEightRows));
    ptx::tcgen05_cp(x_scales, describe_rows(stage.x_scales.words[i], kEightRows));
    ptx::tcgen05_mma_nvfp4(ring.column(0), describe_operand(&stage.w, i),
                           describe_operand(&stage.x, i), describe_mma(kE2m1, true), w_scales,
                           x_scales, step > 0 || i > 0);
  }
}

TENSOR_RING_TRAITS(Ring)
NVFP4_PROPERTIES(Ring::kStages)

GEMM_ENTRY(255) {
  const Tile tile = start_tile<true, TOKENS>(params);
  Nvfp4Loader loader(params, tile);
  const Ring ring(params, tile);
  ring.run(
      loader.steps(), [&](Nvfp4Stage &stage, int step) { loader.fetch(stage, step); },
      [&](Nvfp4Stage &stage) {
        move_signs(stage);
        rewrite_weights(stage, params.packed);
      },
      [&](const Nvfp4Stage &stage, int step) { multiply_step(ring, stage, step); }, [](int) {});
  ring.deliver(1 / kScaleUnit);
}

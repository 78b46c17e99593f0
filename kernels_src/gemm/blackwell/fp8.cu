// e4m3 weights and activations on sm_100a and sm_103a (ring.cuh). A step is one K block. The tensor
// cores take only powers of two as scales, so the threads scale a step's products and add them in
// fp32, while the next step's go to the other half of the tensor memory.
#include "gemm/blackwell/ring.cuh"
#include "gemm/fp8/scales.cuh"

using Scales = KBlockScales<TOKENS>;
using Ring = TensorRing<PlainStage, 2 * TOKENS, Scales>;

DEVICE void fetch_scales(Scales &scales, const GemmParams &params, const Tile &tile, int k_block) {
  const int own = int(threadIdx.x);
  if (own < TOKENS)
    ptx::cp_async_word(
        ptx::shared_address(&scales.of_tokens[own]),
        u64(locate_scale(params.x_scales, row_of_x(params, tile.token + own), k_block)),
        tile.token + own < params.m);
  if (own <= params.is_gated && params.w_scales.data != nullptr)
    ptx::cp_async_word(ptx::shared_address(scales.of_blocks + own),
                       u64(locate_weight_scale(params, {own, tile.channel}, k_block)), true);
}

DEVICE void promote(TokenSums &sums, const Ring &ring, const GemmParams &params, int step) {
  const Scales &scales = ring.slow(step);
  const float factor =
      scales.of_weights(params, params.is_gated & int(threadIdx.x / (kChannels / 2)));
#pragma unroll
  for (int part = 0; part < TOKENS / 32; ++part) {
    float products[32];
    ring.read(products, step % 2 * TOKENS + 32 * part);
#pragma unroll
    for (int i = 0; i < 32; ++i)
      sums[part][i] = fmaf(products[i], factor * scales.of_tokens[32 * part + i], sums[part][i]);
  }
}

TENSOR_RING_TRAITS(Ring)
GEMM_PROPERTIES(CUBINET_E4M3, CUBINET_E4M3, GEMM_MOST_M, FP8_BLOCK, METHOD_TILED, TOKENS, kChannels,
                Ring::kStages)

GEMM_ENTRY(255) {
  static_assert(kChannels == FP8_BLOCK);
  const Tile tile = start_tile<false, TOKENS>(params);
  const KBlocks k_blocks = own_k_blocks(params);
  const TokenRows<TOKENS> rows(params);
  const Ring ring(params, tile);
  TokenSums sums = {};
  ring.run(
      k_blocks.end - k_blocks.first,
      [&](PlainStage &stage, int step) {
        const int k_block = k_blocks.first + step;
        stage.w.fetch(params, tile, params.k, k_block * kRowBytes);
        rows.fetch(stage.x, params.x, params.m, params.k, tile.token, k_block * kRowBytes);
        fetch_scales(ring.slow(step), params, tile, k_block);
      },
      [](PlainStage &) {},
      [&](const PlainStage &stage, int step) {
#pragma unroll
        for (int i = 0; i < kStepMmas; ++i)
          ptx::tcgen05_mma_8_bits(ring.column(step % 2 * TOKENS), describe_operand(&stage.w, i),
                                  describe_operand(&stage.x, i), describe_mma(0, false), i > 0);
      },
      [&](int step) { promote(sums, ring, params, step); });
  ring.deliver(sums);
}

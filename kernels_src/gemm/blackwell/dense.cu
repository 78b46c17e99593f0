// 16-bit weights, as a checkpoint stores them, on sm_100a and sm_103a (ring.cuh). A step is one K
// block.
#include "gemm/blackwell/ring.cuh"
#include "gemm/dense/operands.cuh"

using Ring = TensorRing<PlainStage, TOKENS>;

TENSOR_RING_TRAITS(Ring)
GEMM_PROPERTIES(Format::kDtype, Format::kDtype, GEMM_MOST_M, K_BLOCK, METHOD_TILED, TOKENS,
                kChannels, Ring::kStages)

GEMM_ENTRY(255) {
  const Tile tile = start_tile<false, TOKENS>(params);
  const KBlocks k_blocks = own_k_blocks(params);
  const TokenRows<TOKENS> rows(params);
  const Ring ring(params, tile);
  ring.run(
      k_blocks.end - k_blocks.first,
      [&](PlainStage &stage, int step) {
        const int first_byte = (k_blocks.first + step) * kRowBytes;
        stage.w.fetch(params, tile, kValueBytes * params.k, first_byte);
        rows.fetch(stage.x, params.x, params.m, kValueBytes * params.k, tile.token, first_byte);
      },
      [](PlainStage &) {},
      [&](const PlainStage &stage, int step) {
        multiply_16_bits<Format>(ring.column(0), stage, step > 0);
      },
      [](int) {});
  ring.deliver();
}

// FP4 weights times 16-bit activations on sm_100a and sm_103a (ring.cuh). A step is one slice,
// which the threads upcast in place (chunks.cuh).
#include "gemm/blackwell/chunks.cuh"
#include "gemm/blackwell/ring.cuh"

using Ring = TensorRing<PlainStage, TOKENS>;

// A chunk's codes wait in its upper row, and the word with its scales in the lower one.
DEVICE void fetch_slice(WeightTile &w, const GemmParams &params, const Tile &tile, int slice) {
  const OwnChunks own;
  const char *const k_block = own.k_block(params, tile, slice / 2);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int step = own.first_step + i, column = slice % 2 * SLICE_DEPTH + 16 * step;
    ptx::cp_async(ptx::shared_address(&own.place(w, 0, 2 * step)), own.source(k_block, slice, i),
                  true);
    ptx::cp_async_word(ptx::shared_address(&own.place(w, 1, 2 * step)),
                       u64(k_block) + kCodeBytes<Codes> +
                           entry_offset<Codes>(params.packed, column, own.in_panel(), own.r & -2),
                       true);
  }
}

DEVICE void upcast_slice(WeightTile &w, const PackedParams &packed) {
  const OwnChunks own;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int chunk = 2 * (own.first_step + i);
    const uint4 words = own.place(w, 0, chunk);
    const Codes codes({own.place(w, 1, chunk).x >> own.r % 2 * 16}, packed);
    u32 pairs[4][4];
    upcast_operand(pairs[0], codes, {words.x});
    upcast_operand(pairs[1], codes, {words.y});
    upcast_operand(pairs[2], codes, {words.z});
    upcast_operand(pairs[3], codes, {words.w});
#pragma unroll
    for (int pair = 0; pair < 4; ++pair)
      own.place(w, pair % 2, chunk + pair / 2) = {pairs[0][pair], pairs[1][pair], pairs[2][pair],
                                                  pairs[3][pair]};
  }
}

TENSOR_RING_TRAITS(Ring)
GEMM_PROPERTIES(Codes::kDtype, Format::kDtype, GEMM_MOST_M, Codes::kSmallestGroup, METHOD_TILED,
                TOKENS, kChannels, Ring::kStages)

GEMM_ENTRY(255) {
  const Tile tile = start_tile<true, TOKENS>(params);
  const KBlocks k_blocks = own_k_blocks(params);
  const TokenRows<TOKENS> rows(params);
  const Ring ring(params, tile);
  ring.run(
      2 * (k_blocks.end - k_blocks.first),
      [&](PlainStage &stage, int step) {
        const int slice = 2 * k_blocks.first + step;
        fetch_slice(stage.w, params, tile, slice);
        rows.fetch(stage.x, params.x, params.m, 2 * params.k, tile.token, slice * kRowBytes);
      },
      [&](PlainStage &stage) { upcast_slice(stage.w, params.packed); },
      [&](const PlainStage &stage, int step) {
        multiply_16_bits<Format>(ring.column(0), stage, step > 0);
      },
      [](int) {});
  ring.deliver();
}

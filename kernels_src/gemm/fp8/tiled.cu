// e4m3 weights, as a checkpoint stores them, on any target (portable.cuh). A step is one K block,
// whose products are scaled and added to the sums in fp32.
//
// Codes are upcast in registers where the activations have 16 bits, or where the target cannot
// multiply e4m3. A lane then has four adjacent columns, on both sides.
//
// A variant defines FORMAT, that of the activations, and TOKENS.
#include "gemm/fp8/codes.cuh"
#include "gemm/fp8/scales.cuh"
#include "gemm/portable.cuh"

namespace {

using Format = format::FORMAT;

constexpr bool kWideX = Format::kBits == 16;
constexpr int kColumns = TOKENS / 8;
constexpr int kSteps = K_BLOCK / 32;

struct Stage {
  WeightTile w;
  RowTile<TOKENS, Format::kBits / 8> x[Format::kBits / 8];
  KBlockScales<TOKENS> scales;
};

using SharedStorage = TiledStorage<Stage>;
using Rows = TokenRows<TOKENS>;
using Sums = float[kWarpStrips][kColumns][4];

DEVICE void fetch_k_block(Stage &stage, const GemmParams &params, const Tile &tile,
                          const Rows &rows, int k_block) {
  constexpr int kBytes = Format::kBits / 8;
  stage.w.fetch(params, tile, params.k, k_block * kRowBytes);
#pragma unroll
  for (int i = 0; i < kBytes; ++i)
    rows.fetch(stage.x[i], params.x, params.m, kBytes * params.k, tile.token,
               (kBytes * k_block + i) * kRowBytes);
  const int own = int(threadIdx.x);
  if (!kWideX && own < TOKENS)
    ptx::cp_async_word(
        ptx::shared_address(&stage.scales.of_tokens[own]),
        u64(locate_scale(params.x_scales, row_of_x(params, tile.token + own), k_block)),
        tile.token + own < params.m);
  if (const int side = kThreads - 1 - own;
      side <= params.is_gated && params.w_scales.data != nullptr)
    ptx::cp_async_word(ptx::shared_address(stage.scales.of_blocks + side),
                       u64(locate_weight_scale(params, {side, tile.channel}, k_block)), true);
}

DEVICE void multiply_codes(float (&products)[4], const u32 (&w)[4], const u32 (&x)[2]) {
  if (ptx::has_e4m3_conversion())
    return ptx::mma_e4m3(products, w, x);
  multiply_upcast<Format>(products, w[0], w[1], x[0]);
  multiply_upcast<Format>(products, w[2], w[3], x[1]);
}

// 32 columns.
DEVICE void multiply_step(Sums &products, const Stage &stage, const u32 (&w)[kWarpStrips][4],
                          int step) {
  if (!kWideX) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 2) {
      u32 x[4];
      stage.x[0].load(x, 8 * column, step, false);
#pragma unroll
      for (int strip = 0; strip < kWarpStrips; ++strip) {
        multiply_codes(products[strip][column], w[strip], {x[0], x[1]});
        multiply_codes(products[strip][column + 1], w[strip], {x[2], x[3]});
      }
    }
    return;
  }
  const auto &tile = stage.x[kWideX ? step / 2 : 0];
#pragma unroll
  for (int half = 0; half < 4; half += 2)
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const int chunk = step % 2 * 4 + half + lane_in_quad() / 2;
      const uint2 x = reinterpret_cast<const uint2 *>(
          &tile.bytes[8 * column * kRowBytes + tile.offset(quad_index(), chunk)])[lane_in_quad() %
                                                                                  2];
#pragma unroll
      for (int strip = 0; strip < kWarpStrips; ++strip)
        multiply_upcast<Format>(products[strip][column], w[strip][half], w[strip][half + 1],
                                {x.x, x.y});
    }
}

DEVICE void multiply_k_block(Sums &sums, const Stage &stage, const GemmParams &params, int warp) {
  Sums products = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    u32 w[kWarpStrips][4];
    stage.w.load(w, warp, step);
    multiply_step(products, stage, w, step);
  }
  const float factor =
      stage.scales.of_weights(params, params.is_gated & warp / 2) * upcast_unit<Format>();
#pragma unroll
  for (int strip = 0; strip < kWarpStrips; ++strip)
    stage.scales.promote(sums[strip], products[strip], factor, !kWideX);
}

} // namespace

KERNEL_TRAITS(.op = GEMM_OPERATOR, .role = GEMM_OPERATOR, .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(EntryParams), .threads = kThreads,
              .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = 2,
              .is_dependent_launch = ptx::kHasDependentLaunch)
GEMM_PROPERTIES(CUBINET_E4M3, Format::kDtype, GEMM_MOST_M, FP8_BLOCK, METHOD_TILED, TOKENS,
                kChannels, SharedStorage::kStages)

GEMM_ENTRY(GROUPED ? 255 : TOKENS > 32 ? 240 : 168) {
  static_assert(kChannels == FP8_BLOCK);
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  const int warp = find_warp_index();
  const Tile tile = start_tile<false, TOKENS>(params);
  const KBlocks k_blocks = own_k_blocks(params);
  const Rows rows(params);
  Sums sums = {};
  run_ring(
      shared, params, tile, k_blocks.first, k_blocks.end,
      [&](Stage &stage, int k_block) { fetch_k_block(stage, params, tile, rows, k_block); },
      [&](const Stage &stage, int) { multiply_k_block(sums, stage, params, warp); });
  deliver_tile(shared, params, tile, warp, sums);
}

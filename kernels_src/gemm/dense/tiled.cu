// Dense weights, as a checkpoint stores them, on any target (portable.cuh). A step is one K block.
//
// A variant defines TOKENS.
#include "gemm/dense/operands.cuh"
#include "gemm/portable.cuh"

namespace {

constexpr int kColumns = TOKENS / 8;

struct Stage {
  WeightTile w;
  RowTile<TOKENS> x;
};

using SharedStorage = TiledStorage<Stage>;
using Totals = Accumulator[kWarpStrips][kColumns][4];

DEVICE void multiply_k_block(Totals &totals, const Stage &stage, int warp) {
#pragma unroll
  for (int step = 0; step < kBlockBytes / 32; ++step) {
    u32 w[kWarpStrips][4];
    stage.w.load(w, warp, step);
#pragma unroll
    for (int column = 0; column < kColumns; column += 2) {
      u32 x[4];
      stage.x.load(x, 8 * column, step, false);
#pragma unroll
      for (int strip = 0; strip < kWarpStrips; ++strip) {
        mma(totals[strip][column], w[strip], {x[0], x[1]});
        mma(totals[strip][column + 1], w[strip], {x[2], x[3]});
      }
    }
  }
}

} // namespace

KERNEL_TRAITS(.op = GEMM_OPERATOR, .role = GEMM_OPERATOR, .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(EntryParams), .threads = kThreads,
              .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = 2,
              .is_dependent_launch = ptx::kHasDependentLaunch)
GEMM_PROPERTIES(Format::kDtype, Format::kDtype, GEMM_MOST_M, K_BLOCK, METHOD_TILED, TOKENS,
                kChannels, SharedStorage::kStages)

GEMM_ENTRY(168) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  const int warp = find_warp_index();
  const Tile tile = start_tile<false, TOKENS>(params);
  const KBlocks k_blocks = own_k_blocks(params);
  const MatrixParams x = own_x(params);
  const Accumulation<kWarpStrips, kColumns> accumulation(
      params, tile.token, k_blocks.first == 0, [&](int i) {
        return channel_of_tile<kChannels>(params, tile.channel,
                                          warp * kWarpChannels + 8 * i + quad_index());
      });
  const TokenRows<TOKENS> rows(params);
  Totals totals = {};
  run_ring(
      shared, params, tile, k_blocks.first, k_blocks.end,
      [&](Stage &stage, int k_block) {
        stage.w.fetch(params, tile, kValueBytes * params.k, k_block * kRowBytes);
        rows.fetch(stage.x, x, params.m, kValueBytes * params.k, tile.token, k_block * kRowBytes);
      },
      [&](const Stage &stage, int) { multiply_k_block(totals, stage, warp); });
  float sums[kWarpStrips][kColumns][4];
  accumulation.finish(sums, totals);
  deliver_tile(shared, params, tile, warp, sums);
}

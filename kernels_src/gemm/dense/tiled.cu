// Dense weights, as a checkpoint stores them, on any target (portable.cuh). A step is one K block.
//
// A variant defines TOKENS.
#include "gemm/dense/operands.cuh"
#include "gemm/portable.cuh"

namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kChannels = kWarps * kWarpChannels;
constexpr int kColumns = TOKENS / 8;

struct Stage {
  RowTile<kChannels> w;
  RowTile<TOKENS> x;
};

using SharedStorage = TiledStorage<Stage, kWarps>;
using Totals = Accumulator[kWarpStrips][kColumns][4];

// The matrix whose rows are the channels. A thread fetches only even ones or only odd ones, and
// with halves those are half a row apart for each channel.
DEVICE MatrixParams view_channels(const GemmParams &params) {
  const MatrixParams w = own_weights(params);
  if (params.dense.gating != GATING_HALVES)
    return w;
  const bool is_up = threadIdx.x / 8 % 2 != 0;
  return {w.data + (is_up ? (params.n - 1) * (w.stride / 2) : 0), w.stride / 2};
}

DEVICE void multiply_k_block(Totals &totals, const Stage &stage, int warp) {
#pragma unroll
  for (int step = 0; step < kBlockBytes / 32; ++step) {
    u32 w[kWarpStrips][4];
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip)
      stage.w.load(w[strip], warp * kWarpChannels + strip * STRIP_CHANNELS, step, true);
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
  const Tile tile = locate_tile(params.tiles, blockIdx.x, TOKENS, kChannels);
  const KBlocks k_blocks = own_k_blocks(params);
  const MatrixParams w = view_channels(params), x = own_x(params);
  prefetch_and_await<false>(params, tile.channel, kChannels);
  const Accumulation<kWarpStrips, kColumns> accumulation(
      params, tile.token, k_blocks.first == 0,
      [&](int i) { return tile.channel + warp * kWarpChannels + 8 * i + quad_index(); });
  const TokenRows<TOKENS, kThreads> rows(params);
  Totals totals = {};
  run_ring(
      shared, params, tile, k_blocks.first, k_blocks.end,
      [&](Stage &stage, int k_block) {
        stage.w.fetch<kThreads>(w, params.n, kValueBytes * params.k, tile.channel,
                                k_block * kRowBytes);
        rows.fetch(stage.x, x, params.m, kValueBytes * params.k, tile.token, k_block * kRowBytes);
      },
      [&](const Stage &stage, int) { multiply_k_block(totals, stage, warp); });
  float sums[kWarpStrips][kColumns][4];
  accumulation.finish(sums, totals);
  deliver_tile(shared, params, tile, warp, sums);
}

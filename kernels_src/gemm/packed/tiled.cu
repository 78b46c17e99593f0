// Packed weights times many tokens, on any target (portable.cuh). A step is one slice, which each
// warp upcasts once for all the block's tokens.
//
// A variant defines FORMAT, CODES and TOKENS.
#include "gemm/packed/slices.cuh"
#include "gemm/portable.cuh"

namespace {

using Format = format::FORMAT;
using Codes = codes::CODES<Format>;

constexpr int kPanelThreads = PANEL_CHANNELS / kWarpChannels * kWarpLanes;
constexpr int kColumns = TOKENS / 8;

struct Stage {
  RowTile<TOKENS> x;
  struct {
    char codes[kSliceBytes<Codes>];
    char scales[kMostScaleBytes]; // of the whole K block
  } panels[kChannels / PANEL_CHANNELS];
};

using SharedStorage = TiledStorage<Stage>;
using Rows = TokenRows<TOKENS>;
using Sums = float[kWarpStrips][kColumns][4];

// The warps of a panel copy it.
DEVICE void fetch_slice(Stage &stage, const GemmParams &params, const Tile &tile, const Rows &rows,
                        int slice) {
  const int panel = int(threadIdx.x) / kPanelThreads, own = int(threadIdx.x) % kPanelThreads * 16;
  const u64 k_block =
      u64(locate_k_block(params,
                         channel_of_tile<kChannels>(params, tile.channel, panel * PANEL_CHANNELS),
                         slice / 2)) +
      own;
  auto &target = stage.panels[panel];
#pragma unroll
  for (int i = 0; i < kSliceBytes<Codes>; i += 16 * kPanelThreads)
    ptx::cp_async(ptx::shared_address(target.codes + own + i),
                  k_block + u32(slice % 2 * kSliceBytes<Codes> + i), true);
#pragma unroll
  for (int i = 0; i < kMostScaleBytes; i += 16 * kPanelThreads)
    if (kCodeBytes<Codes> + own + i < params.packed.k_block_bytes)
      ptx::cp_async(ptx::shared_address(target.scales + own + i), k_block + (kCodeBytes<Codes> + i),
                    true);
  rows.fetch(stage.x, params.x, params.m, 2 * params.k, tile.token, slice * kRowBytes);
}

DEVICE void multiply_slice(Sums &sums, const Stage &stage, const GemmParams &params, int slice,
                           int warp) {
  u32 weights[kWarpStrips][kSliceSteps][4];
  const auto &panel = stage.panels[warp / 2];
  with_known_groups<Codes, false>(params.packed, [&](const PackedParams &known) {
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip)
      StagedSlice<Codes>(known, panel.codes, panel.scales, slice % 2 * SLICE_DEPTH,
                         warp % 2 * kWarpStrips + strip)
          .upcast(weights[strip], known);
  });
#pragma unroll
  for (int step = 0; step < kSliceSteps; ++step)
#pragma unroll
    for (int column = 0; column < kColumns; column += 2) {
      u32 x[4];
      stage.x.load(x, 8 * column, step, false);
#pragma unroll
      for (int strip = 0; strip < kWarpStrips; ++strip) {
        Format::mma(sums[strip][column], weights[strip][step], {x[0], x[1]});
        Format::mma(sums[strip][column + 1], weights[strip][step], {x[2], x[3]});
      }
    }
}

} // namespace

KERNEL_TRAITS(.op = GEMM_OPERATOR, .role = GEMM_OPERATOR, .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(EntryParams), .threads = kThreads,
              .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = 3,
              .is_dependent_launch = ptx::kHasDependentLaunch)
GEMM_PROPERTIES(Codes::kDtype, Format::kDtype, GEMM_MOST_M, Codes::kSmallestGroup, METHOD_TILED,
                TOKENS, kChannels, SharedStorage::kStages)

GEMM_ENTRY(168) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  const int warp = find_warp_index();
  const Tile tile = start_tile<true, TOKENS>(params);
  const KBlocks k_blocks = own_k_blocks(params);
  const Rows rows(params);
  Sums sums = {};
  run_ring(
      shared, params, tile, 2 * k_blocks.first, 2 * k_blocks.end,
      [&](Stage &stage, int slice) { fetch_slice(stage, params, tile, rows, slice); },
      [&](const Stage &stage, int slice) { multiply_slice(sums, stage, params, slice, warp); });
  deliver_tile(shared, params, tile, warp, sums);
}

// Packed weights on Hopper (sm90/block.cuh and slices.cuh). A group has a panel.
//
// A variant defines CODES too.
#include "gemm/packed/slices.cuh"
#include "gemm/sm90/slices.cuh"

namespace {

using Codes = codes::CODES<Format>;

struct Stage {
  struct Tiles {
    char x[2][kTokens * kRowBytes];
    char k_blocks[kGroups][kCodeBytes<Codes> + kMostScaleBytes];
  };
  struct alignas(1) Rest {};
};

using SharedStorage = BlockStorage<Stage>;
using Ring = Cursor<SharedStorage>;

// Panels beyond the last repeat it.
class TileLoader {
public:
  static constexpr bool kPacked = true;

  static DEVICE int arrivals(const GemmParams &) { return 1; }

  DEVICE TileLoader(const Sm90GemmParams &all, const GemmParams &params, const Tile &tile)
      : params_(params), boxes_(all, tile) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i)
      panels_[i] = locate_k_block(params, channel_of(params, tile, i * PANEL_CHANNELS), 0);
  }

  DEVICE void load(const Ring &ring, int k_block) const {
    const u32 bytes = u32(params_.packed.k_block_bytes);
    if (!ptx::elect_sync())
      return;
    ptx::mbarrier_arrive_expect_tx(ring.full(), kGroups * bytes + 2 * boxes_.bytes());
#pragma unroll
    for (int i = 0; i < kGroups; ++i)
      ptx::tma_load_1d(ptx::shared_address(ring.tiles().k_blocks[i]),
                       panels_[i] + u32(k_block * params_.packed.k_block_bytes), bytes, ring.full(),
                       weight_policy(params_));
    load_slices(boxes_, ring.tiles().x, k_block, ring.full());
  }

private:
  const GemmParams &params_;
  TokenBoxes boxes_;
  const char *panels_[kGroups];
};

DEVICE StagedSlice<Codes> read_slice(const Ring &ring, const PackedParams &known, int half,
                                     int warp) {
  const char *k_block = ring.tiles().k_blocks[warp / 4];
  return {known, k_block + i64(half) * kSliceBytes<Codes>, k_block + kCodeBytes<Codes>,
          half * SLICE_DEPTH, warp % 4};
}

// Each copy of the loop keeps registers of its own for its weights, so there is no narrow one.
DEVICE void multiply_tile(Fragments &sums, Ring &ring, const GemmParams &params, int warp) {
  with_known_groups<Codes, false>(params.packed, [&](const PackedParams &known) INLINED {
    multiply_slices<COLUMNS>(
        sums, ring, params, [&](int half) { return read_slice(ring, known, half, warp); },
        [&](Weights &weights, const StagedSlice<Codes> &slice) { slice.upcast(weights, known); });
  });
}

} // namespace

HOPPER_TRAITS(SharedStorage, Codes::kDtype, Format::kDtype, Codes::kSmallestGroup)

KERNEL_ENTRY(Sm90GemmParams, kRegisters) {
  auto &shared = SharedStorage::of_block();
  run_roles<TileLoader, kGrouped ? 160 : 128>(shared, params, [&](int warp) INLINED {
    consume_tiles(shared, params, warp,
                  [&](Sums &sums, Ring &ring, const GemmParams &own, Tile)
                      INLINED { multiply_tile(sums[0], ring, own, warp); });
  });
}

// Dense weights, as a checkpoint stores them, on Hopper (sm90/block.cuh). The tensor cores read
// both operands from shared memory.
#include "gemm/dense/operands.cuh"
#include "gemm/sm90/epilogue.cuh"
#include "ptx/sm90/integer_wgmma.cuh"

namespace {

#if DENSE == 2
template <int kColumns>
using Mma = ptx::Wgmma<kColumns, format::kSame<Format, format::bf16>>;
#else
template <int kColumns>
using Mma = ptx::WgmmaS8<kColumns>;
#endif

using Totals = Accumulator[kFragments][4];

constexpr int kBlockColumns = kBlockBytes / kValueBytes;

static_assert(kSlabs == 1 && !kTokenRows);

struct Stage {
  struct Tiles {
    char x[kTokens * kRowBytes];
    char w[kChannels * kRowBytes];
  };
  struct alignas(1) Rest {};
};

using SharedStorage = BlockStorage<Stage>;
using Ring = Cursor<SharedStorage>;

class TileLoader {
public:
  static constexpr bool kPacked = false;

  static DEVICE int arrivals(const GemmParams &) { return 1; }

  DEVICE TileLoader(const Sm90GemmParams &all, const GemmParams &params, const Tile &tile)
      : tokens_(all, tile), weights_(all, params, tile) {}

  DEVICE void load(const Ring &ring, int k_block) const {
    if (!ptx::elect_sync())
      return;
    ptx::mbarrier_arrive_expect_tx(ring.full(), weights_.bytes() + tokens_.bytes());
    weights_.load(ring.tiles().w, k_block * kBlockColumns, ring.full());
    tokens_.load(ring.tiles().x, k_block * kBlockColumns, ring.full());
  }

private:
  TokenBoxes tokens_;
  WeightBoxes weights_;
};

// A stage is released once the next one's MMAs have been started.
template <int kColumns = kLeastWidth>
DEVICE void multiply_k_blocks(Totals &sums, Ring &ring, const GemmParams &params, int group) {
  if constexpr (kColumns < COLUMNS)
    if (params.m > kColumns)
      return multiply_k_blocks<COLUMNS>(sums, ring, params, group);
  const KBlocks k_blocks = own_k_blocks(params);
  const u32 weights = u32(kTokens + group * kGroupChannels) * kRowBytes;
  SharedAddress previous = 0;
  ptx::pin(sums);
#pragma unroll 1
  for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, ring.move_on()) {
    ring.await_operands();
    ptx::wgmma_fence();
#pragma unroll
    for (u32 byte = 0; byte < kRowBytes; byte += 32)
      Mma<kColumns>::template start<true>(sums, ring.operand(weights + byte), ring.operand(byte));
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>(sums);
    if (k_block > k_blocks.first)
      ring.release_warp(previous);
    previous = ring.empty();
  }
  ptx::wgmma_wait<0>(sums);
  ring.release_warp(previous);
}

DEVICE void multiply_tile(Sums &sums, Ring &ring, const GemmParams &params, const Tile &tile,
                          int warp) {
  const Accumulation<1, kFragments> accumulation(
      params, tile.token, own_k_blocks(params).first == 0,
      [&](int i) { return channel_of(params, tile, 16 * warp + 8 * i + quad_index()); });
  Totals totals[1] = {};
  multiply_k_blocks(totals[0], ring, params, warp / 4);
  accumulation.finish(sums, totals);
}

} // namespace

HOPPER_TRAITS(SharedStorage, Format::kDtype, Format::kDtype, K_BLOCK)

KERNEL_ENTRY(Sm90GemmParams, kRegisters) {
  auto &shared = SharedStorage::of_block();
  run_roles<TileLoader, 96>(shared, params, [&](int warp) {
    consume_tiles(shared, params, warp,
                  [&](Sums &sums, Ring &ring, const GemmParams &own, const Tile &tile) {
                    multiply_tile(sums, ring, own, tile, warp);
                  });
  });
}

// e4m3 weights times e4m3 activations on Hopper (sm90/block.cuh). The tensor cores read both from
// shared memory. They keep about 14 bits, so each K block's products are scaled and added to the
// sums in fp32, while another group's are under way.
//
// Large tiles have TOKEN_ROWS: a thread then needs the scales of two tokens a slab, not of 32.
#include "gemm/sm90/epilogue.cuh"

namespace {

// A tile may have a second block's scale, but a run of so many channels never does.
constexpr int kRunChannels = FP8_BLOCK % kChannels == 0 ? kChannels / 2 : kChannels & -kChannels;
constexpr int kRuns = kChannels / kRunChannels;
static_assert(kChannels <= FP8_BLOCK && (kRuns == 2 || kTokenRows));

using Mma = ptx::WgmmaE4m3<COLUMNS>;

// Whether the registers hold two sets of products.
constexpr bool kOverlaps = kSlabs == 1 && kGroups <= (kGrouped ? 1 : 2);

struct Stage {
  struct Tiles {
    char w[kChannels * kRowBytes];
    char x[kTokens * kRowBytes];
  };
  using Rest = KBlockScales<kTokens>;
};

using SharedStorage = BlockStorage<Stage>;
using Ring = Cursor<SharedStorage>;

class TileLoader {
public:
  static constexpr bool kPacked = false;

  static DEVICE int arrivals(const GemmParams &params) {
    return 2 + params.gathers_scales * kWarpLanes;
  }

  DEVICE TileLoader(const Sm90GemmParams &all, const GemmParams &params, const Tile &tile)
      : gemm_(params), boxes_(all, tile), weights_(all, params, tile),
        tokens_(min(gemm_.m - tile.token, kTokens)),
        bytes_(weights_.bytes() + boxes_.bytes() + (gemm_.gathers_scales ? 0 : 4 * u32(tokens_))),
        x_scales_(locate_scale(gemm_.x_scales, tile.token, 0)) {}

  DEVICE void load(const Ring &ring, int k_block) const {
    const float *x_scales = x_scales_ + u32(k_block) * u64(gemm_.x_scales.k_stride);
    if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(ring.full(), bytes_);
      weights_.load(ring.tiles().w, k_block * K_BLOCK, ring.full());
      boxes_.load(ring.tiles().x, k_block * K_BLOCK, ring.full());
      if (!gemm_.gathers_scales)
        ptx::tma_load_1d(ptx::shared_address(ring.rest().of_tokens), x_scales, 4 * u32(tokens_),
                         ring.full(), ptx::usual_policy());
      weights_.copy_scales(ring.rest().of_blocks, k_block);
      ptx::cp_async_mbarrier_arrive(ring.full());
    }
    if (!gemm_.gathers_scales)
      return;
#pragma unroll 2
    for (int i = lane_index(); i < tokens_; i += kWarpLanes)
      ptx::cp_async_word(ptx::shared_address(ring.rest().of_tokens + i),
                         u64(x_scales + u32(row_of_x(gemm_, i)) * u64(gemm_.x_scales.row_stride)),
                         true);
    ptx::cp_async_mbarrier_arrive(ring.full());
  }

private:
  const GemmParams &gemm_;
  TokenBoxes boxes_;
  WeightBoxes weights_;
  int tokens_;
  u32 bytes_;
  const float *x_scales_;
};

DEVICE void start_mmas(Fragments &products, const Ring &ring, int slab) {
  constexpr u32 kStartOfX = kChannels * kRowBytes;
  const u32 rows = (kTokenRows ? kStartOfX : 0) + slab * kSlabRows * kRowBytes,
            columns = kTokenRows ? 0 : kStartOfX;
  ptx::pin(products);
  ptx::wgmma_fence();
  Mma::start<false>(products, ring.operand(rows), ring.operand(columns));
#pragma unroll
  for (u32 byte = 32; byte < kRowBytes; byte += 32)
    Mma::start<true>(products, ring.operand(rows + byte), ring.operand(columns + byte));
  ptx::wgmma_commit();
  // Without it, the assembler reads the scales and waits for them between the first two MMAs.
  ptx::sync_warp();
}

// Adds a slab's products to its sums. It calls await() before it uses them, and release() once it
// is done with the stage. `edge` is the first of the tile's channels in its second block.
template <class Await, class Release>
DEVICE void promote(Fragments &sums, Fragments &products, const Stage::Rest &scales,
                    const GemmParams &params, int edge, int slab, int warp, Await await,
                    Release release) {
  if constexpr (kTokenRows) {
    const float of_weights = scales.of_weights(params, 0);
    const float *own = &scales.of_tokens[slab * kSlabRows + warp % 4 * 16 + quad_index()];
    const float beyond_edge = scales.of_weights(params, 1);
    float factors[kRuns][2];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const float of_run = run == 0 || run * kRunChannels < edge ? of_weights : beyond_edge;
      factors[run][0] = own[0] * of_run;
      factors[run][1] = own[8] * of_run;
    }
    await();
    release();
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      sums[i / 4][i % 4] = fmaf(products[i / 4][i % 4],
                                factors[i / 4 * 8 / kRunChannels][i % 4 / 2], sums[i / 4][i % 4]);
  } else {
    const float of_weights = scales.of_weights(params, int(16 * warp >= edge));
    await();
    scales.promote(sums, products, of_weights, true);
    release();
  }
  ptx::pin(sums);
}

// A warp waits for the next stage while its MMAs run.
DEVICE void multiply_tile(Sums &sums, Ring &ring, const GemmParams &params, int edge, int warp) {
  const KBlocks k_blocks = own_k_blocks(params);
  Fragments products = {};
  ring.await_operands();
#pragma unroll 1
  for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block) {
    const Ring stage = ring;
    ring.move_on();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int in_block = warp / 4 * kSlabs + slab;
      start_mmas(products, stage, in_block);
      promote(
          sums[slab], products, stage.rest(), params, edge, in_block, warp,
          [&] {
            if (slab == kSlabs - 1 && k_block + 1 < k_blocks.end)
              ring.await_operands();
            ptx::wgmma_wait<0>(products);
          },
          [&] {
            if (slab == kSlabs - 1)
              stage.release_warp(stage.empty());
          });
    }
  }
}

// One set of products is promoted while the next is made.
DEVICE void multiply_overlapped(Sums &sums, Ring &ring, const GemmParams &params, int edge,
                                int warp) {
  const KBlocks k_blocks = own_k_blocks(params);
  Fragments even = {}, odd = {};
  const auto step = [&](Fragments &ready, Fragments &next) {
    const Ring stage = ring;
    ring.move_on();
    ring.await_operands();
    start_mmas(next, ring, warp / 4);
    promote(
        sums[0], ready, stage.rest(), params, edge, warp / 4, warp,
        [&] { ptx::wgmma_wait<1>(ready); }, [&] { stage.release_warp(stage.empty()); });
  };
  const auto finish = [&](Fragments &last) {
    promote(
        sums[0], last, ring.rest(), params, edge, warp / 4, warp, [&] { ptx::wgmma_wait<0>(last); },
        [&] { ring.release_warp(ring.empty()); });
    ring.move_on();
  };
  int left = k_blocks.end - k_blocks.first;
#pragma unroll 1
  for (; left >= 4; left -= 4) {
    ring.await_operands();
    start_mmas(even, ring, warp / 4);
    step(even, odd);
    step(odd, even);
    step(even, odd);
    finish(odd);
  }
#pragma unroll 1
  for (; left > 0; --left) {
    ring.await_operands();
    start_mmas(even, ring, warp / 4);
    finish(even);
  }
}

} // namespace

HOPPER_TRAITS(SharedStorage, CUBINET_E4M3, CUBINET_E4M3, FP8_BLOCK)

KERNEL_ENTRY(Sm90GemmParams, kRegisters) {
  auto &shared = SharedStorage::of_block();
  run_roles<TileLoader, (kOverlaps ? COLUMNS : COLUMNS / 2) + 40>(shared, params, [&](int warp) {
    consume_tiles(shared, params, warp,
                  [&](Sums &sums, Ring &ring, const GemmParams &own, const Tile &tile) {
                    const int edge = WeightBoxes::edge(own, tile);
                    if constexpr (kOverlaps)
                      multiply_overlapped(sums, ring, own, edge, warp);
                    else
                      multiply_tile(sums, ring, own, edge, warp);
                  });
  });
}

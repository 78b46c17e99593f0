// Packed weights on Hopper (sm90/block.cuh). A group has a panel. Each warp upcasts its strip of a
// slice in registers while the tensor cores multiply the one before, and they read x themselves.
//
// A variant defines FORMAT and CODES too.
#include "gemm/packed/slices.cuh"
#include "gemm/sm90/epilogue.cuh"

namespace {

using Format = format::FORMAT;
using Codes = codes::CODES<Format>;
using Mma = ptx::Wgmma<COLUMNS, format::kSame<Format, format::bf16>>;

static_assert(kSlabs == 1 && !kTokenRows);

struct Stage {
  struct Tiles {
    char x[2][kTokens * kRowBytes];
    char k_blocks[kGroups][kCodeBytes<Codes> + MOST_SCALE_BYTES];
  };
  struct alignas(1) Rest {};
};

using SharedStorage = BlockStorage<Stage>;
using Ring = Cursor<SharedStorage>;

// Panels beyond the last repeat it.
class TileLoader {
public:
  DEVICE TileLoader(const Sm90GemmParams &params, const Tile &tile)
      : params_(params.gemm), boxes_(params, tile) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i)
      panels_[i] = locate_k_block(params_, tile.channel + i * PANEL_CHANNELS, 0);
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
#pragma unroll
    for (int half = 0; half < 2; ++half)
      boxes_.load(ring.tiles().x[half], k_block * K_BLOCK + half * SLICE_DEPTH, ring.full());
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

// Returns when the MMAs of the slice before are done.
DEVICE void multiply_slice(Fragments &sums, u32 (&weights)[kSliceSteps][4], const Ring &ring,
                           int half) {
  ptx::pin(weights);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSliceSteps; ++step)
    Mma::start<true>(sums, weights[step], ring.operand(half * kTokens * kRowBytes + 32 * step));
  ptx::wgmma_commit();
  ptx::wgmma_wait<1>(sums);
}

DEVICE void multiply_tile(Fragments &sums, Ring &ring, const GemmParams &params,
                          const PackedParams &known, int warp) {
  const KBlocks k_blocks = own_k_blocks(params);
  SharedAddress previous = 0;
  ptx::pin(sums);
#pragma unroll 1
  for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, ring.move_on()) {
    u32 weights[2][kSliceSteps][4];
    ring.await_data();
    read_slice(ring, known, 0, warp).upcast(weights[0], known);
    // Read so early, it saves up to 6%.
    const StagedSlice<Codes> second = read_slice(ring, known, 1, warp);
    multiply_slice(sums, weights[0], ring, 0);
    if (k_block > k_blocks.first)
      ring.release_warp(previous);
    second.upcast(weights[1], known);
    multiply_slice(sums, weights[1], ring, 1);
    previous = ring.empty();
  }
  ptx::wgmma_wait<0>(sums);
  ring.release_warp(previous);
}

} // namespace

KERNEL_TRAITS(.op = "gemm", .role = "gemm", .backend = 90, .params_bytes = sizeof(Sm90GemmParams),
              .threads = kThreads, .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = BLOCKS,
              .is_dependent_launch = true)
GEMM_PROPERTIES(Codes::kDtype, Format::kDtype, GEMM_MOST_M, NVFP4_BLOCK, METHOD_WGMMA, kTokens,
                kChannels, SharedStorage::kStages)

KERNEL_ENTRY(Sm90GemmParams, kRegisters) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  run_roles<128, true>(
      shared, params, 1, [&](int warp) { keep_loading<TileLoader>(shared, params, warp); },
      [&](int warp) {
        Ring ring(shared, params.gemm);
        WarpgroupEpilogue<SharedStorage>(shared, params, warp).run([&](Sums &sums, const Tile &) {
          with_known_groups<Codes, false>(params.gemm.packed, [&](const PackedParams &known) {
            multiply_tile(sums[0], ring, params.gemm, known, warp);
          });
        });
      });
}

// Dense weights, as a checkpoint stores them, on Hopper (sm90/block.cuh). The tensor cores read
// both operands from shared memory. A group's 64 channels arrive as two boxes; with halves, one has
// the gates and the other their partners.
#include "gemm/dense/operands.cuh"
#include "gemm/sm90/epilogue.cuh"
#include "ptx/sm90/integer_wgmma.cuh"

namespace {

#if DENSE == 2
using Mma = ptx::Wgmma<COLUMNS, format::kSame<Format, format::bf16>>;
#else
using Mma = ptx::WgmmaS8<COLUMNS>;
#endif

using Totals = Accumulator[kFragments][4];

constexpr int kBlockColumns = kBlockBytes / kValueBytes;
constexpr int kBoxes = kChannels / DENSE_BOX_ROWS;
constexpr int kBoxBytes = DENSE_BOX_ROWS * kRowBytes;

static_assert(kSlabs == 1 && !kTokenRows && kGroupChannels == 2 * DENSE_BOX_ROWS);

struct Stage {
  struct Tiles {
    char x[kTokens * kRowBytes];
    char w[kBoxes][kBoxBytes];
  };
  struct alignas(1) Rest {};
};

using SharedStorage = BlockStorage<Stage>;
using Ring = Cursor<SharedStorage>;

// Boxes beyond the last channel are left as they are, and what comes of them is dropped.
class TileLoader {
public:
  DEVICE TileLoader(const Sm90GemmParams &params, const Tile &tile)
      : params_(params), tokens_(params, tile), channel_(tile.channel) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      boxes_ += int(first_channel(box) < params.gemm.n);
  }

  DEVICE void load(const Ring &ring, int k_block) const {
    if (!ptx::elect_sync())
      return;
    ptx::mbarrier_arrive_expect_tx(ring.full(), u32(boxes_ * kBoxBytes) + tokens_.bytes());
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      if (box < boxes_)
        ptx::tma_load_2d(ptx::shared_address(ring.tiles().w[box]), &params_.w,
                         row_of_channel(params_.gemm, first_channel(box)), k_block * kBlockColumns,
                         ring.full(), weight_policy(params_.gemm));
    tokens_.load(ring.tiles().x, k_block * kBlockColumns, ring.full());
  }

private:
  DEVICE int first_channel(int box) const {
    return channel_ + box / 2 * kGroupChannels +
           box % 2 * (params_.gemm.dense.gating == GATING_HALVES ? 1 : DENSE_BOX_ROWS);
  }

  const Sm90GemmParams &params_;
  TokenBoxes tokens_;
  int channel_;
  int boxes_ = 0;
};

// A stage is released once the next one's MMAs have been started.
DEVICE void multiply_tile(Totals &sums, Ring &ring, const GemmParams &params, int group) {
  const KBlocks k_blocks = own_k_blocks(params);
  const u32 weights = u32(kTokens + group * kGroupChannels) * kRowBytes;
  SharedAddress previous = 0;
  ptx::pin(sums);
#pragma unroll 1
  for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, ring.move_on()) {
    ring.await_data();
    ptx::wgmma_fence();
#pragma unroll
    for (u32 byte = 0; byte < kRowBytes; byte += 32)
      Mma::start<true>(sums, ring.operand(weights + byte), ring.operand(byte));
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>(sums);
    if (k_block > k_blocks.first)
      ring.release_warp(previous);
    previous = ring.empty();
  }
  ptx::wgmma_wait<0>(sums);
  ring.release_warp(previous);
}

// Of row 8 * i + quad_index() of a warp. `first` is its group's.
DEVICE int channel_of_row(const GemmParams &params, int first, int warp, int i) {
  const int row = warp % 4 * 16 + 8 * i + quad_index();
  return first + (params.dense.gating == GATING_HALVES
                      ? row % DENSE_BOX_ROWS * 2 + row / DENSE_BOX_ROWS
                      : row);
}

} // namespace

KERNEL_TRAITS(.op = "gemm", .role = "gemm", .backend = 90, .params_bytes = sizeof(Sm90GemmParams),
              .threads = kThreads, .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = BLOCKS,
              .is_dependent_launch = true)
GEMM_PROPERTIES(Format::kDtype, Format::kDtype, GEMM_MOST_M, K_BLOCK, METHOD_WGMMA, kTokens,
                kChannels, SharedStorage::kStages)

KERNEL_ENTRY(Sm90GemmParams, kRegisters) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  if (threadIdx.x == kConsumerThreads)
    ptx::prefetch_tensormap(&params.w);
  run_roles<64, false>(
      shared, params, 1, [&](int warp) { keep_loading<TileLoader>(shared, params, warp); },
      [&](int warp) {
        Ring ring(shared, params.gemm);
        WarpgroupEpilogue<SharedStorage>(shared, params, warp)
            .run([&](Sums &sums, const Tile &tile) {
              const Accumulation<1, kFragments> accumulation(
                  params.gemm, tile.token, own_k_blocks(params.gemm).first == 0,
                  [&](int i) { return channel_of_row(params.gemm, tile.channel, warp, i); });
              Totals totals[1] = {};
              multiply_tile(totals[0], ring, params.gemm, warp / 4);
              accumulation.finish(sums, totals);
            });
      });
}

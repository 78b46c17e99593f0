// e4m3 weights times 16-bit activations on Hopper (sm90/block.cuh and slices.cuh). A group's
// channels lie in one block, so each of its K blocks has one scale.
//
// bf16 has the range to take that scale with the weights, which are then rounded once. In fp16 the
// codes are multiplied as they are, and each K block's products are scaled and added in fp32. So
// they are in an expert's smallest tiles, for which that takes fewer instructions.
#include "gemm/sm90/slices.cuh"

namespace {

constexpr bool kScalesWeights =
    format::kSame<Format, format::bf16> && !(kGrouped && COLUMNS <= MOST_LATE_SCALED_TOKENS);

static_assert(kChannels == FP8_BLOCK);

struct Stage {
  struct Tiles {
    char x[2][kTokens * kRowBytes];
    char w[kChannels * kRowBytes];
  };
  struct Rest {
    float scales[2];
  };
};

using SharedStorage = BlockStorage<Stage>;
using Ring = Cursor<SharedStorage>;

class TileLoader {
public:
  static constexpr bool kPacked = false;

  static DEVICE int arrivals(const GemmParams &) { return 2; }

  DEVICE TileLoader(const Sm90GemmParams &all, const GemmParams &params, const Tile &tile)
      : boxes_(all, tile), weights_(all, params, tile) {}

  DEVICE void load(const Ring &ring, int k_block) const {
    if (!ptx::elect_sync())
      return;
    ptx::mbarrier_arrive_expect_tx(ring.full(), weights_.bytes() + 2 * boxes_.bytes());
    weights_.load(ring.tiles().w, k_block * K_BLOCK, ring.full());
    load_slices(boxes_, ring.tiles().x, k_block, ring.full());
    weights_.copy_scales(ring.rest().scales, k_block);
    ptx::cp_async_mbarrier_arrive(ring.full());
  }

private:
  TokenBoxes boxes_;
  WeightBoxes weights_;
};

// A lane's pairs of codes, in the order of the MMAs' operands. A matrix load would give it four
// adjacent columns, and x is not in that order.
struct Slice {
  u32 pairs[kSliceSteps][4];
  float scale;

  DEVICE Slice(const Ring &ring, const GemmParams &params, int half, int warp)
      : scale(params.w_scales.data != nullptr ? ring.rest().scales[params.is_gated & warp / 4]
                                              : 1) {
    const char *own =
        ring.tiles().w + ((16 * warp + quad_index()) * kRowBytes + 2 * lane_in_quad());
#pragma unroll
    for (int i = 0; i < 4 * kSliceSteps; ++i) {
      const int chunk = (half * kSliceSteps + i / 4) ^ quad_index();
      pairs[i / 4][i % 4] = *reinterpret_cast<const u16 *>(
          own + (16 * chunk + i % 2 * 8 * kRowBytes + i % 4 / 2 * 8));
    }
  }
};

DEVICE void upcast(Weights &weights, const Slice &slice) {
#pragma unroll
  for (int i = 0; i < 4 * kSliceSteps; ++i) {
    using Half = format::fp16;
    const u32 pair = format::e4m3::upcast<0, 1>(slice.pairs[i / 4][i % 4]);
    const float scale = kScalesWeights ? slice.scale : 1;
    weights[i / 4][i % 4] = format::kSame<Format, Half> ? pair
                                                        : Format::pack(Half::first(pair) * scale,
                                                                       Half::second(pair) * scale);
  }
}

// The other group has the tensor cores while this one adds.
template <int kColumns = kLeastWidth>
DEVICE void multiply_and_scale(Fragments &sums, Ring &ring, const GemmParams &params, int warp) {
  if constexpr (kColumns < COLUMNS)
    if (params.m > kColumns)
      return multiply_and_scale<COLUMNS>(sums, ring, params, warp);
  const KBlocks k_blocks = own_k_blocks(params);
  float products[kColumns / 8][4] = {};
#pragma unroll 1
  for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, ring.move_on()) {
    Weights weights[2];
    ring.await_operands();
    upcast(weights[0], Slice(ring, params, 0, warp));
    const Slice second(ring, params, 1, warp);
    ptx::pin(products);
    multiply_slice<false>(products, weights[0], ring, 0);
    upcast(weights[1], second);
    multiply_slice(products, weights[1], ring, 1);
    ptx::wgmma_wait<0>(products);
    ring.release_warp(ring.empty());
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i)
      sums[i / 4][i % 4] = fmaf(products[i / 4][i % 4], second.scale, sums[i / 4][i % 4]);
  }
}

DEVICE void multiply_tile(Fragments &sums, Ring &ring, const GemmParams &params, int warp) {
  if constexpr (kScalesWeights)
    multiply_slices(
        sums, ring, params, [&](int half) { return Slice(ring, params, half, warp); }, upcast);
  else
    multiply_and_scale(sums, ring, params, warp);
}

} // namespace

HOPPER_TRAITS(SharedStorage, CUBINET_E4M3, Format::kDtype, FP8_BLOCK)

KERNEL_ENTRY(Sm90GemmParams, kRegisters) {
  auto &shared = SharedStorage::of_block();
  run_roles<TileLoader, kGrouped ? 160 : 128>(shared, params, [&](int warp) {
    consume_tiles(shared, params, warp, [&](Sums &sums, Ring &ring, const GemmParams &own, Tile) {
      multiply_tile(sums[0], ring, own, warp);
    });
  });
}

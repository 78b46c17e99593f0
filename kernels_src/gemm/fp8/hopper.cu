// e4m3 weights times e4m3 activations on Hopper (hopper/block.cuh). The tensor cores read both from
// shared memory. They keep about 14 bits, so each unit's products are scaled and added to the sums
// in fp32, while another group's are under way.
//
// Large tiles have TOKEN_ROWS: a thread then needs the scales of two tokens a slab, not of 32.
#include "gemm/fp8/scales.cuh"
#include "gemm/hopper/output.cuh"

namespace {

using Product = ptx::E4m3Product<COLUMNS>;

struct Stage {
  struct Tiles {
    char w[kChannels * kRowBytes];
    char x[kTokens * kRowBytes];
  };
  using Rest = UnitScales<kTokens, kChannels>;
};

using SharedStorage = BlockStorage<Stage>;
using Ring = Cursor<SharedStorage>;

DEVICE void load_operand(SharedStorage &shared, const HopperGemmParams &params, int warp) {
  const GemmParams &gemm = params.gemm;
  if (warp == 0 && lane_index() == 0) {
    const u64 policy = weight_policy(gemm);
    keep_loading(shared, gemm, [&](const Ring &ring, const Tile &tile, int unit) {
      ptx::arrive_expecting(ring.full(), sizeof(ring.tiles().w));
      ptx::load_box(ptx::shared_address(ring.tiles().w), &params.w, tile.channel, unit * UNIT_DEPTH, ring.full(), policy);
    });
  } else if (warp == 1 && lane_index() == 0) {
    keep_loading(shared, gemm, [&](const Ring &ring, const Tile &tile, int unit) {
      ptx::arrive_expecting(ring.full(), sizeof(ring.tiles().x));
      load_x(ring.tiles().x, params, tile, unit * UNIT_DEPTH, ring.full());
    });
  } else if (warp >= 2) {
    keep_loading(shared, gemm, [&](const Ring &ring, const Tile &tile, int unit) {
      ring.rest().fetch<2 * kWarpLanes>(gemm, tile, unit, int(threadIdx.x) % (2 * kWarpLanes));
      ptx::arrive_after_copies(ring.full());
    });
    ptx::commit_copies();
    ptx::await_copies<0>();
  }
}

DEVICE void start_products(float (&products)[kFragments][4], const Ring &ring, int slab) {
  constexpr u32 kStartOfX = kChannels * kRowBytes;
  const u32 rows = (kTokenRows ? kStartOfX : 0) + slab * kSlabRows * kRowBytes, columns = kTokenRows ? 0 : kStartOfX;
  ptx::pin(products);
  ptx::open_products();
  Product::start<false>(products, ring.operand(rows), ring.operand(columns));
#pragma unroll
  for (u32 byte = 32; byte < kRowBytes; byte += 32)
    Product::start<true>(products, ring.operand(rows + byte), ring.operand(columns + byte));
  ptx::commit_products();
}

DEVICE void multiply_tile(Sums &sums, Ring &ring, const GemmParams &params, int warp) {
  const Units units = own_units(params);
  float products[kFragments][4] = {};
#pragma unroll 1
  for (int unit = units.first; unit < units.end; ++unit, ring.advance()) {
    ring.await_full();
    const Stage::Rest &scales = ring.rest();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int in_block = warp / 4 * kSlabs + slab;
      const bool is_last = slab == kSlabs - 1;
      start_products(products, ring, in_block);
      const float of_weights = scales.of_weights(params, kTokenRows ? 0 : in_block);
      if constexpr (kTokenRows) {
        const float *own = &scales.of_tokens[in_block * kSlabRows + warp % 4 * 16 + quad_index()];
        const float factors[] = {own[0] * of_weights, own[8] * of_weights};
        ptx::await_products<0>(products);
        if (is_last)
          ring.release(ring.empty());
#pragma unroll
        for (int i = 0; i < 4 * kFragments; ++i)
          sums[slab][i / 4][i % 4] = fmaf(products[i / 4][i % 4], factors[i % 4 / 2], sums[slab][i / 4][i % 4]);
      } else {
        ptx::await_products<0>(products);
        scales.promote(sums[slab], products, of_weights, true);
        if (is_last)
          ring.release(ring.empty());
      }
      ptx::pin(sums[slab]);
    }
  }
}

} // namespace

KERNEL_TRAITS("gemm", "gemm", 0, kThreads, sizeof(SharedStorage), BLOCKS, sizeof(HopperGemmParams),
              GEMM_PROPERTIES(KERNEL_E4M3, KERNEL_E4M3, GEMM_MOST_M, METHOD_HOPPER, kTokens, kChannels))

KERNEL_ENTRY(HopperGemmParams, kRegisters) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  if (threadIdx.x == kMultipliers)
    ptx::prefetch_map(&params.w);
  run_roles<COLUMNS / 2 + 40>(
      shared, params, 2 + 2 * kWarpLanes, [&](int warp) { load_operand(shared, params, warp); },
      [&](int warp) {
        Ring ring(shared, params.gemm);
        GroupOutput<SharedStorage>(shared, params, warp).run([&](Sums &sums) {
          multiply_tile(sums, ring, params.gemm, warp);
        });
      });
}

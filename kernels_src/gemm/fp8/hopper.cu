// e4m3 weights times e4m3 activations on Hopper (hopper/block.cuh). The tensor cores read both from
// shared memory. They keep about 14 bits, so each unit's products are scaled and added to the sums
// in fp32, while another group's are under way.
//
// Large tiles have TOKEN_ROWS: a thread then needs the scales of two tokens a slab, not of 32.
#include "gemm/fp8/scales.cuh"
#include "gemm/hopper/output.cuh"

namespace {

static_assert(FP8_BLOCK % kChannels == 0);

using Product = ptx::E4m3Product<COLUMNS>;

struct Stage {
  struct Tiles {
    char w[kChannels * kRowBytes];
    char x[kTokens * kRowBytes];
  };
  using Rest = UnitScales<kTokens>;
};

using SharedStorage = BlockStorage<Stage>;
using Ring = Cursor<SharedStorage>;

constexpr int kGatheringLanes = kTokens > 64 ? 2 * kWarpLanes : kWarpLanes;

DEVICE void load_weights(SharedStorage &shared, const HopperGemmParams &params) {
  const GemmParams &gemm = params.gemm;
  const u64 policy = weight_policy(gemm);
  keep_loading(shared, gemm, [&](const Tile &tile, int first) {
    const int channels = gemm.n - tile.channel;
    const u32 bytes = u32(max(min((channels + BOX_ROWS - 1) & -BOX_ROWS, kChannels), 0)) * kRowBytes;
    const char *scale = locate_scale(gemm.w_scales, tile.channel / FP8_BLOCK, first);
    const bool has_scale = gemm.w_scales.data != nullptr && channels > 0;
    return [=, &params](const Ring &ring, int unit) mutable {
      ptx::arrive_expecting(ring.full(), bytes);
#pragma unroll
      for (int row = 0; row < kChannels; row += BOX_ROWS)
        if (row < channels)
          ptx::load_box(ptx::shared_address(ring.tiles().w) + row * kRowBytes, &params.w, tile.channel + row, unit * UNIT_DEPTH, ring.full(), policy);
      ptx::copy_word_async(ptx::shared_address(&ring.rest().of_block), u64(scale), has_scale);
      ptx::arrive_after_copies(ring.full());
      scale += params.gemm.w_scales.unit_stride;
    };
  });
}

DEVICE void load_tokens(SharedStorage &shared, const HopperGemmParams &params) {
  const GemmParams &gemm = params.gemm;
  keep_loading(shared, gemm, [&](const Tile &tile, int first) {
    const TokenBoxes boxes(params, tile);
    const u32 scale_bytes = gemm.gathers_scales ? 0 : 4 * u32(min(gemm.m - tile.token, kTokens));
    const char *scales = locate_scale(gemm.x_scales, tile.token, first);
    return [=, &gemm](const Ring &ring, int unit) mutable {
      ptx::arrive_expecting(ring.full(), boxes.bytes() + scale_bytes);
      boxes.load(ring.tiles().x, unit * UNIT_DEPTH, ring.full());
      if (scale_bytes != 0)
        ptx::load_bytes(ptx::shared_address(ring.rest().of_tokens), scales, scale_bytes, ring.full(), ptx::usual_policy());
      scales += gemm.x_scales.unit_stride;
    };
  });
}

DEVICE void gather_scales(SharedStorage &shared, const GemmParams &params) {
  const int own = int(threadIdx.x) % kGatheringLanes;
  keep_loading(shared, params, [&](const Tile &tile, int first) {
    const char *scales = locate_scale(params.x_scales, tile.token + own, first);
    const int tokens = min(params.m - tile.token, kTokens) - own;
    return [=, &params](const Ring &ring, int) mutable {
#pragma unroll
      for (int i = 0; i < kTokens; i += kGatheringLanes)
        if (i < tokens)
          ptx::copy_word_async(ptx::shared_address(ring.rest().of_tokens + own + i), u64(scales + i * params.x_scales.row_stride), true);
      ptx::arrive_after_copies(ring.full());
      scales += params.x_scales.unit_stride;
    };
  });
}

DEVICE void load_operand(SharedStorage &shared, const HopperGemmParams &params, int warp) {
  if (warp == 0 && ptx::is_elected())
    load_weights(shared, params);
  if (warp == 1 && ptx::is_elected())
    load_tokens(shared, params);
  if (warp >= 2 && warp < 2 + kGatheringLanes / kWarpLanes && params.gemm.gathers_scales)
    gather_scales(shared, params.gemm);
  ptx::commit_copies();
  ptx::await_copies<0>();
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

constexpr bool kTakesTurns = MODE == 1 || MODE == 2;
constexpr int kFirstTurn = 8; // a hardware barrier

DEVICE void await_turn(int warp) {
  ptx::await_signal<2 * kGroupThreads>(kFirstTurn + warp / 4);
}

DEVICE void pass_turn(int warp) {
  ptx::signal<2 * kGroupThreads>(kFirstTurn + (warp / 4 + 1) % kGroups);
}

using Products = float[kFragments][4];

// Adds a slab's products to its sums. It calls await() before it uses them, and release() once it is
// done with the stage.
template <class Await, class Release>
DEVICE void promote(Products &sums, Products &products, const Stage::Rest &scales, const GemmParams &params,
                    int slab, int warp, Await await, Release release) {
  const float of_weights = scales.of_weights(params);
  if constexpr (kTokenRows) {
    const float *own = &scales.of_tokens[slab * kSlabRows + warp % 4 * 16 + quad_index()];
    const float factors[] = {own[0] * of_weights, own[8] * of_weights};
    await();
    release();
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      sums[i / 4][i % 4] = fmaf(products[i / 4][i % 4], factors[i % 4 / 2], sums[i / 4][i % 4]);
  } else {
    await();
    scales.promote(sums, products, of_weights, true);
    release();
  }
  ptx::pin(sums);
}

DEVICE void multiply_tile(Sums &sums, Ring &ring, const GemmParams &params, int warp) {
  const Units units = own_units(params);
  Products products = {};
#pragma unroll 1
  for (int unit = units.first; unit < units.end; ++unit, ring.advance()) {
    ring.await_full();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int in_block = warp / 4 * kSlabs + slab;
      if (kTakesTurns)
        await_turn(warp);
      start_products(products, ring, in_block);
      if (MODE == 1)
        pass_turn(warp);
      promote(
          sums[slab], products, ring.rest(), params, in_block, warp, [&] { ptx::await_products<0>(products); if (MODE == 2) pass_turn(warp); },
          [&] {
            if (slab == kSlabs - 1)
              ring.release(ring.empty());
          });
    }
  }
}

// With one slab there is room for two sets of products: one is promoted while the next is made.
DEVICE void multiply_overlapped(Sums &sums, Ring &ring, const GemmParams &params, int warp) {
  const Units units = own_units(params);
  Products even = {}, odd = {};
  const auto step = [&](Products &ready, Products &next) {
    const Ring stage = ring;
    ring.advance();
    ring.await_full();
    start_products(next, ring, warp / 4);
    promote(
        sums[0], ready, stage.rest(), params, warp / 4, warp, [&] { ptx::await_products<1>(ready); },
        [&] { stage.release(stage.empty()); });
  };
  const auto finish = [&](Products &last) {
    promote(
        sums[0], last, ring.rest(), params, warp / 4, warp, [&] { ptx::await_products<0>(last); },
        [&] { ring.release(ring.empty()); });
    ring.advance();
  };
  int left = units.end - units.first;
#pragma unroll 1
  for (; left >= 4; left -= 4) {
    ring.await_full();
    start_products(even, ring, warp / 4);
    step(even, odd);
    step(odd, even);
    step(even, odd);
    finish(odd);
  }
#pragma unroll 1
  for (; left > 0; --left) {
    ring.await_full();
    start_products(even, ring, warp / 4);
    finish(even);
  }
}

} // namespace

KERNEL_TRAITS("gemm", "gemm", 0, kThreads, sizeof(SharedStorage), BLOCKS, sizeof(HopperGemmParams),
              GEMM_PROPERTIES(KERNEL_E4M3, KERNEL_E4M3, GEMM_MOST_M, FP8_BLOCK, METHOD_HOPPER, kTokens, kChannels))

KERNEL_ENTRY(HopperGemmParams, kRegisters) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  if (threadIdx.x == kMultipliers)
    ptx::prefetch_map(&params.w);
  run_roles<(MODE == 3 ? COLUMNS : COLUMNS / 2) + 40>(
      shared, params, 3 + params.gemm.gathers_scales * kGatheringLanes, [&](int warp) { load_operand(shared, params, warp); },
      [&](int warp) {
        Ring ring(shared, params.gemm);
        if (kTakesTurns && warp / 4 == kGroups - 1)
          pass_turn(warp);
        GroupOutput<SharedStorage>(shared, params, warp).run([&](Sums &sums) {
          if constexpr (MODE == 3)
            multiply_overlapped(sums, ring, params.gemm, warp);
          else
            multiply_tile(sums, ring, params.gemm, warp);
        });
      });
}

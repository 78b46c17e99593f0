// Packed weights on Hopper (hopper/block.cuh). A slab is a panel. Each warp widens its strip of a
// slice in registers while the tensor cores multiply the one before, and they read x themselves.
//
// A variant defines FORMAT and CODES too.
#include "gemm/hopper/output.cuh"
#include "gemm/packed/slices.cuh"

namespace {

using Format = format::FORMAT;
using Codes = codes::CODES<Format>;
using Product = ptx::GroupProduct<COLUMNS, format::kSame<Format, format::bf16>>;

constexpr int kPanels = kGroups * kSlabs;

struct Stage {
  struct Tiles {
    char x[2][kTokens * kRowBytes];
    char units[kPanels][kCodeBytes<Codes> + MOST_SCALE_BYTES];
  };
  struct alignas(1) Rest {};
};

using SharedStorage = BlockStorage<Stage>;
using Ring = Cursor<SharedStorage>;

DEVICE void load_weights(SharedStorage &shared, const GemmParams &params) {
  const u64 policy = weight_policy(params);
  const u32 bytes = u32(params.packed.unit_bytes);
  keep_loading(shared, params, [&](const Ring &ring, const Tile &tile, int unit) {
    ptx::arrive_expecting(ring.full(), kPanels * bytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      ptx::load_bytes(ptx::shared_address(ring.tiles().units[panel]),
                      locate_unit(params, tile.channel + panel * PANEL_CHANNELS, unit), bytes, ring.full(), policy);
  });
}

DEVICE void load_tokens(SharedStorage &shared, const HopperGemmParams &params) {
  ptx::await_previous_kernel();
  keep_loading(shared, params.gemm, [&](const Ring &ring, const Tile &tile, int unit) {
    ptx::arrive_expecting(ring.full(), sizeof(ring.tiles().x));
#pragma unroll
    for (int half = 0; half < 2; ++half)
      load_x(ring.tiles().x[half], params, tile, unit * UNIT_DEPTH + half * SLICE_DEPTH, ring.full());
  });
}

DEVICE void multiply_tile(Sums &sums, Ring &ring, const GemmParams &params, const PackedParams &known, int warp) {
  const Units units = own_units(params);
  SharedAddress previous = 0;
#pragma unroll
  for (auto &slab : sums)
    ptx::pin(slab);
#pragma unroll 1
  for (int unit = units.first; unit < units.end; ++unit, ring.advance()) {
    ring.await_full();
#pragma unroll
    for (int batch = 0; batch < 2 * kSlabs; ++batch) {
      const int half = batch / kSlabs, slab = batch % kSlabs;
      const char *packed = ring.tiles().units[warp / 4 * kSlabs + slab];
      u32 weights[kSliceSteps][4];
      widen_slice<Codes>(weights, known, packed + half * kSliceBytes<Codes>,
                         packed + kCodeBytes<Codes>, half * SLICE_DEPTH, warp % 4);
      ptx::pin(weights);
      ptx::open_products();
#pragma unroll
      for (int step = 0; step < kSliceSteps; ++step)
        Product::start<true>(sums[slab], weights[step], ring.operand(half * kTokens * kRowBytes + 32 * step));
      ptx::commit_products();
      ptx::await_products<1>(sums[(slab + 1) % kSlabs]);
      if (batch == 0 && unit > units.first)
        ring.release(previous);
    }
    previous = ring.empty();
  }
#pragma unroll
  for (auto &slab : sums)
    ptx::await_products<0>(slab);
  ring.release(previous);
}

} // namespace

KERNEL_TRAITS("gemm", "gemm", KERNEL_DEPENDENT_LAUNCH, kThreads, sizeof(SharedStorage), BLOCKS,
              sizeof(HopperGemmParams),
              GEMM_PROPERTIES(Codes::kDtype, Format::kDtype, GEMM_MOST_M, METHOD_HOPPER, kTokens, kChannels))

KERNEL_ENTRY(HopperGemmParams, kRegisters) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  run_roles<88>(
      shared, params, 2,
      [&](int warp) {
        if (warp == 0 && lane_index() == 0)
          load_weights(shared, params.gemm);
        if (warp == 1 && lane_index() == 0)
          load_tokens(shared, params);
      },
      [&](int warp) {
        Ring ring(shared, params.gemm);
        GroupOutput<SharedStorage>(shared, params, warp).run([&](Sums &sums) {
          with_known_groups<Codes>(params.gemm.packed, [&](const PackedParams &known) { multiply_tile(sums, ring, params.gemm, known, warp); });
        });
      });
}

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
  keep_loading(shared, params, [&](const Tile &tile, int first) {
    const char *source = locate_unit(params, tile.channel, first);
    const u64 panel_bytes = u32(params.units) * u64(bytes);
    const int panels = min((params.n - tile.channel + PANEL_CHANNELS - 1) / PANEL_CHANNELS, kPanels);
    return [=](const Ring &ring, int) mutable {
      ptx::arrive_expecting(ring.full(), u32(max(panels, 0)) * bytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        if (panel < panels)
          ptx::load_bytes(ptx::shared_address(ring.tiles().units[panel]), source + panel * panel_bytes, bytes, ring.full(), policy);
      source += bytes;
    };
  });
}

DEVICE void load_tokens(SharedStorage &shared, const HopperGemmParams &params) {
  ptx::await_previous_kernel();
  keep_loading(shared, params.gemm, [&](const Tile &tile, int) {
    return [boxes = TokenBoxes(params, tile)](const Ring &ring, int unit) {
      ptx::arrive_expecting(ring.full(), 2 * boxes.bytes());
#pragma unroll
      for (int half = 0; half < 2; ++half)
        boxes.load(ring.tiles().x[half], unit * UNIT_DEPTH + half * SLICE_DEPTH, ring.full());
    };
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
              GEMM_PROPERTIES(Codes::kDtype, Format::kDtype, GEMM_MOST_M, NVFP4_BLOCK, METHOD_HOPPER, kTokens, kChannels))

KERNEL_ENTRY(HopperGemmParams, kRegisters) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  run_roles<112>(
      shared, params, 2,
      [&](int warp) {
        if (warp == 0 && ptx::is_elected())
          load_weights(shared, params.gemm);
        if (warp == 1 && ptx::is_elected())
          load_tokens(shared, params);
      },
      [&](int warp) {
        Ring ring(shared, params.gemm);
        GroupOutput<SharedStorage>(shared, params, warp).run([&](Sums &sums) {
          with_known_groups<Codes, false>(params.gemm.packed, [&](const PackedParams &known) { multiply_tile(sums, ring, params.gemm, known, warp); });
        });
      });
}

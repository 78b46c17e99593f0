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

// Panels beyond the last repeat it.
class TileLoader {
public:
  DEVICE TileLoader(const HopperGemmParams &params, const Tile &tile)
      : params_(params.gemm), boxes_(params, tile) {
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      panels_[i] = locate_unit(params_, tile.channel + i * PANEL_CHANNELS, 0);
  }

  DEVICE void load(const Ring &ring, int unit) const {
    const u32 bytes = u32(params_.packed.unit_bytes);
    if (!ptx::is_elected())
      return;
    ptx::arrive_expecting(ring.full(), kPanels * bytes + 2 * boxes_.bytes());
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      ptx::load_bytes(ptx::shared_address(ring.tiles().units[i]),
                      panels_[i] + u32(unit * params_.packed.unit_bytes), bytes, ring.full(),
                      weight_policy(params_));
#pragma unroll
    for (int half = 0; half < 2; ++half)
      boxes_.load(ring.tiles().x[half], unit * UNIT_DEPTH + half * SLICE_DEPTH, ring.full());
  }

private:
  const GemmParams &params_;
  TokenBoxes boxes_;
  const char *panels_[kPanels];
};

DEVICE void multiply_tile(Sums &sums, Ring &ring, const GemmParams &params,
                          const PackedParams &known, int warp) {
  const Units units = own_units(params);
  SharedAddress previous = 0;
#pragma unroll
  for (auto &slab : sums)
    ptx::pin(slab);
#pragma unroll 1
  for (int unit = units.first; unit < units.end; ++unit, ring.move_on()) {
    ring.await_data();
#pragma unroll
    for (int batch = 0; batch < 2 * kSlabs; ++batch) {
      const int half = batch / kSlabs, slab = batch % kSlabs;
      const char *packed = ring.tiles().units[warp / 4 * kSlabs + slab];
      u32 weights[kSliceSteps][4];
      widen_slice<Codes>(weights, known, packed + i64(half) * kSliceBytes<Codes>,
                         packed + kCodeBytes<Codes>, half * SLICE_DEPTH, warp % 4);
      ptx::pin(weights);
      ptx::open_products();
#pragma unroll
      for (int step = 0; step < kSliceSteps; ++step)
        Product::start<true>(sums[slab], weights[step],
                             ring.operand(half * kTokens * kRowBytes + 32 * step));
      ptx::commit_products();
      ptx::await_products<1>(sums[(slab + 1) % kSlabs]);
      if (batch == 0 && unit > units.first)
        ring.release_warp(previous);
    }
    previous = ring.empty();
  }
#pragma unroll
  for (auto &slab : sums)
    ptx::await_products<0>(slab);
  ring.release_warp(previous);
}

} // namespace

KERNEL_TRAITS("gemm", "gemm", KERNEL_DEPENDENT_LAUNCH, kThreads, sizeof(SharedStorage), BLOCKS,
              sizeof(HopperGemmParams),
              GEMM_PROPERTIES(Codes::kDtype, Format::kDtype, GEMM_MOST_M, NVFP4_BLOCK,
                              METHOD_HOPPER, kTokens, kChannels, SharedStorage::kStages))

KERNEL_ENTRY(HopperGemmParams, kRegisters) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  run_roles<112>(
      shared, params, 1,
      [&](int warp) {
        ptx::await_previous_kernel();
        keep_loading<TileLoader>(shared, params, warp);
      },
      [&](int warp) {
        Ring ring(shared, params.gemm);
        GroupOutput<SharedStorage>(shared, params, warp).run([&](Sums &sums) {
          with_known_groups<Codes, false>(params.gemm.packed, [&](const PackedParams &known) {
            multiply_tile(sums, ring, params.gemm, known, warp);
          });
        });
      });
}

// Packed weights on their way through shared memory.
#pragma once

#include "common/warp.cuh"
#include "gemm/packed/codes.cuh"
#include "gemm/params.h"
#include "ptx/memory.cuh"

constexpr int kSliceSteps = SLICE_DEPTH / 16;

// The unit of the panel that holds `channel`. Panels beyond the last repeat it.
DEVICE const char *locate_unit(const GemmParams &params, int channel, int unit) {
  const u64 panel = u32(min(channel, params.n - 1)) / PANEL_CHANNELS;
  return params.packed.panels +
         (panel * u32(params.units) + u32(unit)) * u32(params.packed.unit_bytes);
}

// Widens one strip of a slice, which starts at `column` of its unit. `codes` are those of the
// slice, and `scales` those of the unit.
template <class Codes>
DEVICE void widen_slice(u32 (&operands)[kSliceSteps][4], const PackedParams &packed,
                        const char *codes, const char *scales, int column, int strip) {
  u32 planes[Codes::kPlanes][kSliceSteps];
#pragma unroll
  for (int plane = 0; plane < Codes::kPlanes; ++plane)
    ptx::load_matrices(planes[plane], ptx::shared_address(codes) + strip * kStripBytes<Codes> +
                                          plane * PLANE_BYTES +
                                          chunk_offset(lane_index() % 8, lane_index() / 8));
  GroupEntries entries = Codes::absent();
#pragma unroll
  for (int step = 0; step < kSliceSteps; ++step) {
    if (16 * step % Codes::kSmallestGroup == 0 &&
        (16 * step & ((1 << packed.group_shift) - 1)) == 0)
      read_entries<Codes>(entries, packed,
                          scales +
                              entry_offset<Codes>(packed, column + 16 * step, strip, quad_index()),
                          [](u32 &value, const typename Codes::Entry *entry, bool present) {
                            if (present)
                              value = *entry;
                          });
    u32 words[Codes::kPlanes];
#pragma unroll
    for (int plane = 0; plane < Codes::kPlanes; ++plane)
      words[plane] = planes[plane][step];
    widen_operand(operands[step], Codes(entries, packed), words);
  }
}

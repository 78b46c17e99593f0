// Packed weights on their way through shared memory.
#pragma once

#include "common/warp.cuh"
#include "common/weights/codes.cuh"
#include "gemm/tiles.cuh"
#include "ptx/memory.cuh"

// A lane's share of one strip of a slice.
template <class Codes>
class StagedSlice {
public:
  // The slice starts at `column` of its K block. `codes` are its own, and `scales` the K block's.
  DEVICE StagedSlice(const PackedParams &packed, const char *codes, const char *scales, int column,
                     int strip) {
#pragma unroll
    for (int plane = 0; plane < Codes::kPlanes; ++plane)
      ptx::ldmatrix(planes_[plane], ptx::shared_address(codes) + strip * kStripBytes<Codes> +
                                        plane * PLANE_BYTES +
                                        chunk_offset(lane_index() % 8, lane_index() / 8));
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const int first = i * Codes::kSmallestGroup;
      entries_[i] = i == 0 ? Codes::absent() : entries_[i - 1];
      if ((first & ((1 << packed.group_shift) - 1)) == 0)
        read_entries<Codes>(entries_[i], packed,
                            scales +
                                entry_offset<Codes>(packed, column + first, strip, quad_index()),
                            [](u32 &value, const typename Codes::Entry *entry, bool present) {
                              if (present)
                                value = *entry;
                            });
    }
  }

  DEVICE void upcast(u32 (&operands)[kSliceSteps][4], const PackedParams &packed) const {
#pragma unroll
    for (int step = 0; step < kSliceSteps; ++step) {
      u32 words[Codes::kPlanes];
#pragma unroll
      for (int plane = 0; plane < Codes::kPlanes; ++plane)
        words[plane] = planes_[plane][step];
      upcast_operand(operands[step], Codes(entries_[step * kGroups / kSliceSteps], packed), words);
    }
  }

private:
  static constexpr int kGroups = SLICE_DEPTH / Codes::kSmallestGroup;

  u32 planes_[Codes::kPlanes][kSliceSteps];
  GroupEntries entries_[kGroups];
};

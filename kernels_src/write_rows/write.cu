// Quantises a row of keys into its slot. A warp has a row, and a lane 16 of its channels. There is
// no shared memory and no barrier.
//
// A variant defines FORMAT.
#include "common/formats.cuh"
#include "common/kernel.cuh"
#include "common/warp.cuh"
#include "ptx/memory.cuh"
#include "write_rows/params.h"

using Format = format::FORMAT;

constexpr int kWarps = 4;

KERNEL_TRAITS(.op = "write_rows", .role = "write_rows", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(WriteRowsParams), .threads = kWarps * kWarpLanes,
              .blocks_per_sm = 8, .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(WriteRowsProperties, .dtype = Format::kDtype)

// The bits of the scale at which the largest value becomes 448, or of the next power of two. An
// infinity gives NaN, like a NaN.
DEVICE u32 scale_bits(float largest, bool is_power_of_two) {
  const u32 bits = __float_as_uint(ptx::max_or_nan(largest * (1 / 448.0f), 0x1p-100f));
  if (bits >= 0x7f800000)
    return 0x7fffffff;
  return is_power_of_two ? (bits + 0x7fffff) & 0x7f800000 : bits;
}

KERNEL_ENTRY(WriteRowsParams, 64) {
  await_previous_kernel();
  const RowFormat &layout = params.format;
  const i64 token = i64(blockIdx.x) * kWarps + find_warp_index(), lane = lane_index();
  if (token >= params.m)
    return;
  const i64 slot = params.has_int64_slots
                       ? ptx::load_fresh(static_cast<const i64 *>(params.slots) + token)
                       : ptx::load_fresh(static_cast<const int *>(params.slots) + token);
  const bool has_codes = 16 * lane < layout.codes,
             has_tail = layout.codes + 8 * lane < layout.channels;
  const auto *source = reinterpret_cast<const uint4 *>(params.x + token * params.x_stride);
  const auto *rest = reinterpret_cast<const uint4 *>(params.tail + token * params.tail_stride);
  float values[2][8], tail[8], largest = 0;
  format::unpack_chunk<Format>(values[0], has_codes ? source[2 * lane] : uint4{});
  format::unpack_chunk<Format>(values[1], has_codes ? source[2 * lane + 1] : uint4{});
  format::unpack_chunk<Format>(tail, has_tail ? rest[lane] : uint4{});
#pragma unroll
  for (int i = 0; i < 16; ++i)
    largest = ptx::max_or_nan(largest, fabsf(values[i / 8][i % 8]));
  const int group_lanes = 1 << (layout.group_shift - 4);
  const u32 scale = scale_bits(max_or_nan_over_lanes(largest, group_lanes),
                               params.has_powers_of_two || layout.has_e8m0);
  if (slot < 0 || slot >= params.slot_count)
    return;

  const StoredRow row = row_in_slot(params.pages, u32(slot));
  const float factor = ptx::reciprocal(__uint_as_float(scale));
  const auto codes = [&](const float *four) {
    return format::e4m3::encode(
        {four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor});
  };
  if (has_codes)
    reinterpret_cast<uint4 *>(row.codes)[lane] = {codes(values[0]), codes(values[0] + 4),
                                                  codes(values[1]), codes(values[1] + 4)};
  if (has_tail)
    reinterpret_cast<uint4 *>(row.codes + layout.tail)[lane] =
        format::pack_chunk<format::bf16>(tail);
  const i64 group = lane / group_lanes;
  if (lane % group_lanes == 0 && layout.has_e8m0)
    row.scales[group] = char(has_codes ? scale >> 23 : 0);
  else if (lane % group_lanes == 0 && has_codes)
    reinterpret_cast<u32 *>(row.scales)[group] = scale;
}

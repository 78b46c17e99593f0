// Turns a checkpoint's weights into the layout of common/weights/packing.h.
//
// Block x has strip x. It first finds each channel's largest scale, whose power of two moves to the
// channel's fp32 scale; one barrier publishes the threads' maxima, and another the channels'
// factors. Each thread then makes whole words and entries.
//
// A variant defines FORMAT and CODES.
#include "common/kernel.cuh"
#include "common/warp.cuh"
#include "common/weights/codes.cuh"
#include "pack/source.cuh"

namespace {

using Format = format::FORMAT;
using Codes = codes::CODES<Format>;

constexpr int kThreads = 256;
constexpr u32 kBits = 4 * Codes::kPlanes;
constexpr int kStrips = PANEL_CHANNELS / STRIP_CHANNELS;

struct SharedStorage {
  u32 largest[kThreads];
  float factors[STRIP_CHANNELS]; // from a checkpoint's scale to the packed one
};

// The bits of the largest size among the thread's groups. Infinity and NaN come out on top.
DEVICE u32 find_largest(const PackParams &params, int channel) {
  const auto size = [](float value) { return __float_as_uint(fabsf(value)); };
  u32 largest = 0;
  for (int group = int(threadIdx.x) / STRIP_CHANNELS; group < params.groups && channel < params.n;
       group += kThreads / STRIP_CHANNELS) {
    largest = max(largest, size(read_number(params, params.scales, channel, group)));
    if (params.packed.zeros == ZEROS_ADDENDS)
      largest =
          max(largest, size(read_number(params, params.zeros, channel, group) / (1 << kBits)));
  }
  // The kernels would read e4m3's NaN as a number, so it goes to the channel's scale.
  if constexpr (Codes::kDtype == CUBINET_MXFP8)
    for (int column = int(threadIdx.x) / STRIP_CHANNELS; column < params.k && channel < params.n;
         column += kThreads / STRIP_CHANNELS)
      if (read_code<kBits>(params.codes, channel, column) % 128 == 127)
        largest = ~0U;
  return largest;
}

// Stores the channel's scale, and returns the factor that it undoes.
DEVICE float scale_channel(const PackParams &params, int channel, u32 largest) {
  // In e4m3, the top power of two has no 1.875 times itself. Blackwell's kernels take NVFP4's
  // scales back to that format, so such a largest scale counts as the next power.
  const u32 lifted = largest + (Codes::kDtype == CUBINET_NVFP4 ? 1 << 20 : 0);
  const u32 exponent = u32(min(max(int(lifted >> 23) - Codes::kTopExponent, 1), 253));
  float scale =
      largest < 0x7f800000 ? __uint_as_float(exponent << 23) : __uint_as_float(0x7fffffff);
  if (params.packed.scale_bytes == 0 && channel < params.n)
    scale = read_number(params, params.scales, channel, 0);
  if (params.global_scale != nullptr) {
    const float global = ptx::load_constant(params.global_scale +
                                            i64(min(channel, params.n - 1)) * params.global_stride);
    scale = params.global_divides ? scale / global : scale * global;
  }
  reinterpret_cast<float *>(params.packed.header + PACKED_HEADER_BYTES)[channel] = scale;
  return __uint_as_float((254 - exponent) << 23);
}

// One strip of the weights, and where it goes.
template <class Codes>
class Strip {
public:
  DEVICE Strip(const PackParams &params, const SharedStorage &shared)
      : params_(params), shared_(shared) {}

  DEVICE void pack_words(int index) const {
    const int lane = index % 4, step = index / 4 % 4, row = index / 16 % 8, slice = index / 128;
    u32 words[Codes::kPlanes] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      Codes::place(words, i / 2, i % 2,
                   code_at(row + i / 2 % 2 * 8,
                           slice * SLICE_DEPTH + 16 * step + 2 * lane + i / 4 * 8 + i % 2));
    char *chunk = k_block_at(slice / 2) + slice % 2 * kSliceBytes<Codes> +
                  in_panel() * kStripBytes<Codes> + chunk_offset(row, step);
#pragma unroll
    for (int plane = 0; plane < Codes::kPlanes; ++plane)
      reinterpret_cast<u32 *>(chunk + i64(plane) * PLANE_BYTES)[lane] = words[plane];
  }

  DEVICE void pack_entries(int index) const {
    using Entry = typename Codes::Entry;
    const PackedParams &packed = params_.packed;
    const int row = index % 8, column = index / 8 << packed.group_shift;
    char *entry = k_block_at(column / K_BLOCK) + kCodeBytes<Codes> +
                  entry_offset<Codes>(packed, column % K_BLOCK, in_panel(), row);
    const auto scale = [&](int lower) { return number_at(params_.scales, row + lower, column); };
    if constexpr (Codes::kHasZeros) {
      if (packed.scale_bytes != 0)
        *reinterpret_cast<Entry *>(entry) = pack_numbers(scale(0), scale(8));
      if (packed.zeros != ZEROS_NONE)
        *reinterpret_cast<Entry *>(entry + packed.scale_bytes) =
            packed.zeros == ZEROS_POINTS
                ? Codes::zero_points(zero_point_at(row, column), zero_point_at(row + 8, column))
                : pack_numbers(number_at(params_.zeros, row, column),
                               number_at(params_.zeros, row + 8, column));
    } else {
      const auto byte = [&](int lower) {
        return Codes::scale_byte(fabsf(scale(lower)), packed) & 0xff;
      };
      *reinterpret_cast<Entry *>(entry) = Entry(byte(0) | byte(8) << 8);
    }
  }

private:
  static DEVICE int in_panel() {
    return int(blockIdx.x) % kStrips;
  }
  static DEVICE int channel_of(int row) {
    return int(blockIdx.x) * STRIP_CHANNELS + row;
  }

  // The checkpoint's, or -1 for padding.
  DEVICE int source_of(int column) const {
    if (params_.packed.order != nullptr && column < params_.depth)
      return ptx::load_constant(params_.packed.order + column);
    return column < params_.k ? column : -1;
  }
  DEVICE bool has(int row, int column) const {
    return channel_of(row) < params_.n && source_of(column) >= 0;
  }
  DEVICE int group_of(int column) const {
    return params_.is_uneven ? ptx::load_constant(params_.group_index + source_of(column))
                             : int(u32(column) / u32(params_.group_size));
  }

  DEVICE u32 pack_numbers(float first, float second) const {
    if (params_.packed.scaling == SCALING_FINE)
      return format::fp16::pack(first, second);
    return Format::pack(first, second);
  }

  DEVICE char *k_block_at(int k_block) const {
    return params_.packed.panels + (blockIdx.x / kStrips * u64(params_.k_blocks) + u32(k_block)) *
                                       u32(params_.packed.k_block_bytes);
  }

  DEVICE float number_at(const SourceParams &source, int row, int column) const {
    return has(row, column) ? read_number(params_, source, channel_of(row), group_of(column)) *
                                  shared_.factors[row]
                            : 0;
  }

  DEVICE int zero_point_at(int row, int column) const {
    return has(row, column)
               ? int(read_zero_point<kBits>(params_, channel_of(row), group_of(column)))
               : 0;
  }

  DEVICE u32 code_at(int row, int column) const {
    const PackedParams &packed = params_.packed;
    if (!has(row, column) && packed.zeros == ZEROS_POINTS)
      return u32(zero_point_at(row, column >> packed.group_shift << packed.group_shift));
    if (!has(row, column))
      return Codes::kHasZeros ? 1 << (kBits - 1) : 0;
    const u32 code = read_code<kBits>(params_.codes, channel_of(row), source_of(column));
    if (Codes::kHasZeros)
      return code;
    const float scale = number_at(params_.scales, row, column);
    return scale == 0 ? 0 : scale < 0 ? code ^ 8 : code;
  }

  const PackParams &params_;
  const SharedStorage &shared_;
};

} // namespace

KERNEL_TRAITS(.op = "pack", .role = "pack", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(PackParams), .threads = kThreads,
              .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = 4,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(PackProperties,
                  .weight = {Codes::kDtype,
                             Codes::kDtype == CUBINET_NVFP4 ? CUBINET_MXFP4 : Codes::kDtype},
                  .dtype = Format::kDtype)

KERNEL_ENTRY(PackParams, 64) {
  await_previous_kernel();
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  const int thread = int(threadIdx.x),
            channel = int(blockIdx.x) * STRIP_CHANNELS + thread % STRIP_CHANNELS;
  shared.largest[thread] = find_largest(params, channel);
  ptx::sync_block();
  if (thread < STRIP_CHANNELS) {
    u32 largest = 0;
    for (int i = thread; i < kThreads; i += STRIP_CHANNELS)
      largest = max(largest, shared.largest[i]);
    shared.factors[thread] = scale_channel(params, channel, largest);
  }
  ptx::sync_block();

  const Strip<Codes> strip(params, shared);
  const int columns = params.k_blocks * K_BLOCK;
#pragma unroll 1
  for (int i = thread; i < 2 * columns; i += kThreads)
    strip.pack_words(i);
#pragma unroll 1
  for (int i = thread; i < 8 * (columns >> params.packed.group_shift); i += kThreads)
    strip.pack_entries(i);
  if (blockIdx.x == 0 && thread < PACKED_HEADER_BYTES / 8)
    reinterpret_cast<u64 *>(params.packed.header)[thread] = thread == 0 ? params.packed.tag : 0;
}

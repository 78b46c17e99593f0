// A thread's place in its block, and values passed between the lanes of a warp.
#pragma once

#include "ptx/arithmetic.cuh"
#include "ptx/threads.cuh"

DEVICE int lane_index() {
  return int(threadIdx.x % kWarpLanes);
}

// Call it once, with all lanes. The shuffle shows the compiler that they share the value, so it
// keeps what follows in uniform registers and drops its code for divergence: up to 50 registers.
DEVICE int find_warp_index() {
  return int(ptx::shuffle(threadIdx.x / kWarpLanes, 0));
}

// `value`, made to depend on a count that is not negative and changes in each round of a loop. The
// compiler would otherwise work out all that follows from it ahead of the loop, and spill that.
DEVICE int in_place(int value, int count) {
  return value + (count >> 31);
}

// Matrix fragments give each quad of four lanes one row, and each lane of it a pair of columns.
DEVICE int quad_index() {
  return lane_index() / 4;
}
DEVICE int lane_in_quad() {
  return lane_index() % 4;
}

// The row and the 16-byte chunk that a lane names in a matrix load of 16 rows by 32 bytes. The four
// quarters arrive column by column, or else row by row.
struct SlabPlace {
  int row;
  int chunk;
};

DEVICE SlabPlace place_in_slab(bool by_column) {
  const int quarter = lane_index() / 8;
  return {8 * (by_column ? quarter % 2 : quarter / 2) + lane_index() % 8,
          by_column ? quarter / 2 : quarter % 2};
}

// The first of the lanes that have a bit, or 32.
DEVICE int first_lane_of(u32 lanes) {
  return __popc(~lanes & (lanes - 1));
}

// How many of them are lower than this lane.
DEVICE int rank_among(u32 lanes) {
  return __popc(lanes & ((1U << lane_index()) - 1));
}

DEVICE int from_lane(int value, int lane) {
  return int(ptx::shuffle(u32(value), lane));
}

DEVICE u64 from_lane(u64 value, int lane) {
  return ptx::shuffle(u32(value), lane) | u64(ptx::shuffle(u32(value >> 32), lane)) << 32;
}

DEVICE float from_lane(float value, int lane) {
  return __uint_as_float(ptx::shuffle(__float_as_uint(value), lane));
}

DEVICE float from_partner(float value, int mask) {
  return __uint_as_float(ptx::shuffle_xor(__float_as_uint(value), mask));
}

// The maximum over the lanes whose indices differ only in the bits from `first` up to, but not
// including, `end`. Both are powers of two.
DEVICE float max_over_lanes(float value, int first, int end) {
  for (int mask = first; mask < end; mask *= 2)
    value = fmaxf(value, from_partner(value, mask));
  return value;
}

// For a quantiser's scale, through which a NaN must reach the result.
DEVICE float max_or_nan_over_lanes(float value, int end) {
#pragma unroll
  for (int mask = 1; mask < kWarpLanes; mask *= 2)
    if (mask < end)
      value = ptx::max_or_nan(value, from_partner(value, mask));
  return value;
}

DEVICE float sum_over_lanes(float value, int first, int end) {
  for (int mask = first; mask < end; mask *= 2)
    value += from_partner(value, mask);
  return value;
}

// The sum of this lane's value and those of all lower lanes.
DEVICE int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const int lower = from_lane(value, lane_index() - distance);
    value += lane_index() >= distance ? lower : 0;
  }
  return value;
}

// Of two fragments, neighbouring lanes trade so that each has four adjacent channels of one: the
// even lane keeps `first`, and the odd one `second`. A quad then writes whole sectors.
DEVICE uint2 trade(u32 first, u32 second) {
  const bool odd = lane_index() % 2 != 0;
  const u32 other = ptx::shuffle_xor(odd ? first : second, 1);
  return odd ? uint2{other, second} : uint2{first, other};
}

DEVICE int traded_channel(int fragment) {
  return 8 * fragment + lane_index() % 2 * 8 + lane_in_quad() / 2 * 4;
}

// Rounds one of the quad's two rows, times `factor`, to 16 bits, and stores its first `channels`.
template <class Format, int kFragments>
DEVICE void store_side(const float (&values)[kFragments][4], int side, float factor, char *target,
                       int channels) {
#pragma unroll
  for (int f = 0; f < kFragments; f += 2) {
    const auto pair = [&](int i) {
      return Format::pack(values[i][2 * i64(side)] * factor, values[i][2 * side + 1] * factor);
    };
    const uint2 cell = trade(pair(f), pair(f + 1));
    if (8 * f < channels - traded_channel(0))
      reinterpret_cast<uint2 *>(target)[u32(traded_channel(0)) / 4 + 2 * i64(f)] = cell;
  }
}

// The operands of decode's MMAs, S' = K Q' and O' = V' P', in fragments of 16 channels.
//
// A matrix load moves 16-bit elements, so with narrower codes it hands a lane its channels in
// another order. The MMAs do not mind, as long as the queries come in the same order as K, and the
// sums are read out in that of V.
#pragma once

#include "attention/decode/stream.cuh"

template <int kRowBytes>
DEVICE SharedAddress slab_address(SharedAddress tile, int first_row, int slab, bool by_column) {
  const SlabPlace own = place_in_slab(by_column);
  return Tile<kRowBytes>::address(tile, own.row, own.chunk, first_row, 2 * slab);
}

// Hands `use` the index and the left operand of each fragment of K. Those of int4 are unsigned, and
// the odd ones 16 times too large.
template <class Cache, int kRowBytes, class Use>
DEVICE void for_each_key_fragment(SharedAddress tile, Use use) {
#pragma unroll
  for (int slab = 0; slab < kRowBytes / 32; ++slab) {
    u32 m[4];
    ptx::ldmatrix(m, slab_address<kRowBytes>(tile, 0, slab, true));
    if constexpr (Cache::kBits == 16)
      use(slab, m);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      [[maybe_unused]] const u32 top = m[2 * i64(half)], bottom = m[2 * half + 1];
      if constexpr (Cache::kBits == 8) {
        use(2 * slab + half,
            {Cache::template upcast<0, 1>(top), Cache::template upcast<0, 1>(bottom),
             Cache::template upcast<2, 3>(top), Cache::template upcast<2, 3>(bottom)});
      } else if constexpr (Cache::kBits == 4) {
        use(4 * slab + 2 * half,
            {Cache::template upcast_unsigned<0>(top), Cache::template upcast_unsigned<0>(bottom),
             Cache::template upcast_unsigned<2>(top), Cache::template upcast_unsigned<2>(bottom)});
        use(4 * slab + 2 * half + 1,
            {Cache::template upcast_unsigned<1>(top), Cache::template upcast_unsigned<1>(bottom),
             Cache::template upcast_unsigned<3>(top), Cache::template upcast_unsigned<3>(bottom)});
      }
    }
  }
}

// What takes the centres off int4 codes of V, for each slab of 64 channels and each quad.
template <int kHeadDim>
struct alignas(16) ValueOffsets {
  uint2 of[kHeadDim / 64][8][2];

  // By one warp. A warp barrier must follow.
  DEVICE void fill(const AttentionParams &params, int kv_head) {
#pragma unroll
    for (int first = 0; first < kHeadDim; first += 4 * kWarpLanes) {
      const int channel = first + 4 * lane_index();
      const float4 zero = value_zero_points(params, kv_head, channel);
      of[channel / 64][channel / 4 % 8][channel / 32 % 2] = {
          format::int4::offsets_for(zero.x, zero.y), format::int4::offsets_for(zero.z, zero.w)};
    }
  }
};

// The same for V, transposed. That leaves two tokens of several channels in each register.
template <class Cache, int kRowBytes, class Offsets, class Use>
DEVICE void for_each_value_fragment(SharedAddress tile, const Offsets &offsets, Use use) {
#pragma unroll
  for (int slab = 0; slab < kRowBytes / 32; ++slab) {
    u32 m[4];
    ptx::ldmatrix_trans(m, slab_address<kRowBytes>(tile, kTileTokens, slab, Cache::kBits < 16));
    if constexpr (Cache::kBits == 16)
      use(slab, m);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      [[maybe_unused]] const u32 early = m[2 * i64(half)], late = m[2 * half + 1];
      if constexpr (Cache::kBits == 8) {
        use(2 * slab + half,
            {Cache::template upcast<0, 2>(early), Cache::template upcast<1, 3>(early),
             Cache::template upcast<0, 2>(late), Cache::template upcast<1, 3>(late)});
      } else if constexpr (Cache::kBits == 4) {
        const uint2 own = offsets.of[slab][quad_index()][half];
        const u32 a = ptx::repeat_half<0>(own.x), b = ptx::repeat_half<1>(own.x);
        const u32 c = ptx::repeat_half<0>(own.y), d = ptx::repeat_half<1>(own.y);
        use(4 * slab + 2 * half,
            {Cache::template upcast<0>(early, a), Cache::template upcast<1>(early, b),
             Cache::template upcast<0>(late, a), Cache::template upcast<1>(late, b)});
        use(4 * slab + 2 * half + 1,
            {Cache::template upcast<2>(early, c), Cache::template upcast<3>(early, d),
             Cache::template upcast<2>(late, c), Cache::template upcast<3>(late, d)});
      }
    }
  }
}

// The channel of the upper or lower sum of a fragment of V, less 16 / kBits for each quad before.
template <int kBits>
DEVICE int value_channel(int fragment, int upper) {
  if (kBits == 4)
    return fragment / 2 * 32 + fragment % 2 * 2 + upper;
  return 16 * fragment + (kBits == 8 ? 1 : 8) * upper;
}

// A lane's part of one query, as right operands. The lanes of a quad share a row.
template <class Query, class Cache, int kFragments>
struct QueryRow {
  u32 fragments[kFragments][2];

  DEVICE void load(const char *row, int head_dim) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const bool present = 16 * i < head_dim;
      if constexpr (Cache::kBits == 16) {
        const auto *own = reinterpret_cast<const u32 *>(row) + lane_in_quad();
        fragments[i][0] = present ? ptx::load_constant(&own[8 * i64(i)]) : 0;
        fragments[i][1] = 16 * i + 8 < head_dim ? ptx::load_constant(&own[8 * i + 4]) : 0;
      } else {
        const auto *own = reinterpret_cast<const uint2 *>(row) + first_channel(i) / 4;
        const uint2 both = present ? ptx::load_constant(own) : uint2{};
        fragments[i][0] = both.x;
        fragments[i][1] = both.y;
      }
    }
  }

  // Converts to fp16, times any scales of K's channels. Returns the factor that undoes Narrowing.
  // Unless `rest` is null, it gets what the rounding left over.
  DEVICE float narrow(const float *channel_scales, int head_dim, QueryRow *rest) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const float4 x = scaled(i, channel_scales, head_dim);
      largest = fmaxf(largest, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
    }
    const Narrowing narrowing(max_over_lanes(largest, 1, 4));
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const float4 x = times(scaled(i, channel_scales, head_dim), narrowing.factor);
      pack(i, x);
      const float4 kept = unpack<format::fp16>(i);
      if (rest != nullptr)
        rest->pack(i, {x.x - kept.x, x.y - kept.y, x.z - kept.z, x.w - kept.w});
    }
    return narrowing.inverse;
  }

  // Pairs the narrowed row's channels as int4 upcasts them: c with c + 4, even ones first. Returns
  // its product with the unsigned codes that mean zero.
  DEVICE float prepare_for_int4(const float *zero_points, int head_dim) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const bool present = zero_points != nullptr && 16 * i < head_dim;
      const float4 z = present ? load_four(zero_points + first_channel(i)) : float4{};
      const float4 x = unpack<format::fp16>(i);
      sum = fmaf(x.x, z.x + 8, fmaf(x.y, z.y + 8, fmaf(x.z, z.z + 8, fmaf(x.w, z.w + 8, sum))));
    }
#pragma unroll
    for (int i = 0; i < kFragments; i += 2)
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const u32 low = fragments[i][j], high = fragments[i + 1][j];
        fragments[i][j] = ptx::prmt(low, high, 0x5410);
        fragments[i + 1][j] = ptx::prmt(low, high, 0x7632);
      }
    return sum_over_lanes(sum, 1, 4) * format::int4::kSubnormal;
  }

private:
  // With a quantised cache, a lane loads four adjacent channels for each fragment.
  static DEVICE u32 first_channel(int i) {
    return u32(Cache::kBits == 8 ? 16 * i + 4 * lane_in_quad()
                                 : i / 2 * 32 + i % 2 * 4 + 8 * lane_in_quad());
  }

  template <class Format>
  DEVICE float4 unpack(int i) const {
    return {Format::first(fragments[i][0]), Format::second(fragments[i][0]),
            Format::first(fragments[i][1]), Format::second(fragments[i][1])};
  }

  DEVICE void pack(int i, float4 x) {
    fragments[i][0] = format::fp16::pack(x.x, x.y);
    fragments[i][1] = format::fp16::pack(x.z, x.w);
  }

  DEVICE float4 scaled(int i, const float *channel_scales, int head_dim) const {
    return channel_scales != nullptr && 16 * i < head_dim
               ? times(unpack<Query>(i), load_four(channel_scales + first_channel(i)))
               : unpack<Query>(i);
  }
};

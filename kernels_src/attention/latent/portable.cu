// Latent attention for every target: one tile of the cache serves as K and as V.
//
// A block serves TILE_ROWS rows over one share of the batch (items.cuh). Its four warps divide the
// channels: each keeps a quarter of the queries in registers and makes a quarter of every score,
// all add those up and do the same softmax, and each then gathers a quarter of the sums.
//
// Shared memory holds a ring of tiles, which runs on into the next item, and the quarters of the
// scores. One barrier publishes a tile and frees the one before; the other publishes the quarters.
//
// A variant defines QUERY_FORMAT, CACHE_FORMAT and TILE_ROWS.
#include "attention/latent/scores.cuh"
#include "attention/latent/stream.cuh"
#include "attention/traits.cuh"
#include "ptx/launch.cuh"

namespace {

using Query = format::QUERY_FORMAT;
using Cache = format::CACHE_FORMAT;
using Operand = Cache::Operand;

constexpr bool kQuantised = Cache::kBits < 16;
constexpr int kWarps = 4, kThreads = kWarps * kWarpLanes;
constexpr int kSlabs = TILE_ROWS / 16;
constexpr int kTileTokens = kQuantised && kSlabs == 1 ? 32 : 16; // as registers allow
constexpr int kKeyFragments = kTileTokens / 8;
constexpr int kQueryFragments = kKeyChannels / kWarps / 16;
constexpr int kWarpValues = kValueChannels / kWarps;

// With an odd number of 16-byte chunks from row to row, eight rows cover all banks.
constexpr int kRowBytes = kKeyChannels * Cache::kBits / 8, kRowPitch = kRowBytes + 16;
constexpr int kTileBytes = kTileTokens * kRowPitch;

using Quarters = float4[kWarps][kSlabs][kKeyFragments][kWarpLanes];
constexpr int kStages = (96 * 1024 - sizeof(Quarters)) / kTileBytes;

struct SharedStorage {
  char tiles[kStages][kTileBytes];
  Quarters quarters;
  Item items[kWarps];
};

using Stream = RowStream<kThreads, kTileTokens, false>;
using Scores = float[kSlabs][kKeyFragments][4];

struct QuerySlab {
  u32 fragments[kQueryFragments][4];
  QueryScale<Query, Cache> scale;

  DEVICE void prepare(const AttentionParams &params) {
#pragma unroll
    for (const auto &fragment : fragments)
      scale.measure(fragment);
    scale.settle(params);
#pragma unroll
    for (auto &fragment : fragments)
      scale.convert(fragment);
  }
};

using Queries = QuerySlab[kSlabs];

struct Accumulator {
  RowSoftmax<Operand> softmax[kSlabs];
  float values[kSlabs][kWarpValues / 8][4] = {};
};

class TileRing {
public:
  DEVICE TileRing(const AttentionParams &params, const Share &share, const SharedStorage &shared)
      : stream_(params, share), start_(ptx::shared_address(shared.tiles)),
        target_(start_ + Stream::own_row() * kRowPitch + 16 * Stream::lane_in_row()) {}

  DEVICE void fill() {
#pragma unroll 1
    for (int stage = 1; stage < kStages; ++stage)
      fetch();
  }

  // The whole block moves on to the next tile.
  DEVICE SharedAddress next() {
    ptx::await_copies<kStages - 2>();
    ptx::sync_block();
    fetch();
    return start_ + free_stage_ * kTileBytes;
  }

private:
  DEVICE void fetch() {
    const RowSource row = stream_.next();
    const int own = 16 * Stream::lane_in_row();
    const u64 source = row.address + u32(own), policy = ptx::evict_first_policy();
    if (row.kind != TileKind::kNone)
#pragma unroll
      for (int at = 0; at < kRowBytes; at += 16 * Stream::kLanesPerRow)
        if (at + own < kRowBytes)
          ptx::copy_async(target_ + at, source + u32(at), row.address != 0, policy);
    ptx::commit_copies();
    const bool wraps = free_stage_ + 1 == kStages;
    free_stage_ = wraps ? 0 : free_stage_ + 1;
    target_ += wraps ? (1 - kStages) * kTileBytes : kTileBytes;
  }

  Stream stream_;
  SharedAddress start_;
  SharedAddress target_; // of this thread, in the free stage
  int free_stage_ = 0;
};

// A matrix load hands a lane four adjacent codes of K, so the queries then come in that order.
DEVICE void load_queries(Queries &queries, const AttentionParams &params, const Item &item,
                         int warp) {
#pragma unroll
  for (int i = 0; i < 2 * kSlabs; ++i) {
    const int side = i % 2;
    const ResultRow row = locate_result(params, item, row_of_side(i / 2 * 16, side));
    const char *own = row_address(params.q, row.token, row.head) +
                      u32(warp * kQueryFragments * 32 + lane_in_quad() * (kQuantised ? 8 : 4));
#pragma unroll
    for (u64 f = 0; f < kQueryFragments; ++f) {
      const auto *pairs = reinterpret_cast<const u32 *>(own + 32 * f);
      const uint2 both = kQuantised
                             ? ptx::load_constant(reinterpret_cast<const uint2 *>(pairs))
                             : uint2{ptx::load_constant(pairs), ptx::load_constant(pairs + 4)};
      queries[i / 2].fragments[f][side] = both.x;
      queries[i / 2].fragments[f][side + 2] = both.y;
    }
  }
}

template <class Codes = Cache>
DEVICE void multiply_keys(Scores &scores, SharedAddress tile, const Queries &queries, int warp) {
  const auto multiply = [&](int channels, int keys, const u32(&operand)[2]) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      Operand::mma(scores[slab][keys], queries[slab].fragments[channels], operand);
  };
  const SlabPlace place = place_in_slab(false);
  const SharedAddress own =
      tile + place.row * kRowPitch + 16 * place.chunk + warp * kRowBytes / kWarps;
#pragma unroll
  for (int slab = 0; 32 * slab < kRowBytes / kWarps; ++slab)
#pragma unroll
    for (int keys = 0; keys < kKeyFragments; keys += 2) {
      u32 m[4];
      ptx::load_matrices(m, own + 8 * keys * kRowPitch + 32 * slab);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (Codes::kBits == 8) {
          if (2 * slab + i % 2 < kQueryFragments)
            multiply(2 * slab + i % 2, keys + i / 2,
                     {Codes::template widen<0, 1>(m[i]), Codes::template widen<2, 3>(m[i])});
        } else if (i % 2 == 0) {
          multiply(slab, keys + i / 2, {m[i], m[i + 1]});
        }
      }
    }
}

// Every warp adds in the same order, so that all get the same weights.
DEVICE void add_quarters(Scores &scores, Quarters &quarters, int warp) {
#pragma unroll
  for (int i = 0; i < kSlabs * kKeyFragments; ++i) {
    const float(&own)[4] = scores[i / kKeyFragments][i % kKeyFragments];
    quarters[warp][i / kKeyFragments][i % kKeyFragments][lane_index()] = {own[0], own[1], own[2],
                                                                          own[3]};
  }
  ptx::sync_block();
#pragma unroll
  for (int i = 0; i < kSlabs * kKeyFragments; ++i) {
    const auto quarter = [&](int of) {
      return quarters[of][i / kKeyFragments][i % kKeyFragments][lane_index()];
    };
    const float4 sum = plus(plus(quarter(0), quarter(1)), plus(quarter(2), quarter(3)));
    float(&own)[4] = scores[i / kKeyFragments][i % kKeyFragments];
    own[0] = sum.x;
    own[1] = sum.y;
    own[2] = sum.z;
    own[3] = sum.w;
  }
}

// With 8-bit codes, two fragments of sums take the even and the odd of 16 channels.
template <class Codes = Cache>
DEVICE void multiply_values(Accumulator &sums, SharedAddress tile,
                            const u32 (&weights)[kSlabs][kTileTokens / 16][4], int warp) {
  constexpr int kWarpBytes = kWarpValues * Cache::kBits / 8;
  const auto multiply = [&](int channels, int keys, const u32(&operand)[2]) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      Operand::mma(sums.values[slab][channels], weights[slab][keys], operand);
  };
  const SlabPlace place = place_in_slab(true);
  const SharedAddress own = tile + place.row * kRowPitch + 16 * place.chunk + warp * kWarpBytes;
#pragma unroll
  for (int keys = 0; keys < kTileTokens / 16; ++keys)
#pragma unroll
    for (int slab = 0; slab < kWarpBytes / 32; ++slab) {
      u32 m[4];
      ptx::load_matrices_transposed(m, own + 16 * keys * kRowPitch + 32 * slab);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        if constexpr (Codes::kBits == 8) {
          multiply(4 * slab + i, keys,
                   {Codes::template widen<0, 2>(m[i]), Codes::template widen<0, 2>(m[i + 1])});
          multiply(4 * slab + i + 1, keys,
                   {Codes::template widen<1, 3>(m[i]), Codes::template widen<1, 3>(m[i + 1])});
        } else {
          multiply(2 * slab + i / 2, keys, {m[i], m[i + 1]});
        }
      }
    }
}

DEVICE void attend_item(const AttentionParams &params, SharedStorage &shared, TileRing &ring,
                        const Queries &queries, int warp) {
  const Item &item = shared.items[warp];
  const int first = from_lane(item.keys.begin, 0),
            end = first + from_lane(item.steps, 0) * kStepTokens;
  Accumulator sums;
#pragma unroll 1
  for (int key = first; key < end; key += kTileTokens) {
    const SharedAddress tile = ring.next();
    Scores scores = {};
    multiply_keys(scores, tile, queries, warp);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      queries[slab].scale.apply(scores[slab]);
    add_quarters(scores, shared.quarters, warp);
    u32 weights[kSlabs][kTileTokens / 16][4];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      weigh_tile(weights[slab], scores[slab], sums.softmax[slab], params, item, 16 * slab, key);
      rescale_if_needed(sums.values[slab], sums.softmax[slab]);
    }
    multiply_values(sums, tile, weights, warp);
  }
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab)
    store_rows<Query, Cache, kQuantised>(params, item, 16 * slab, sums.softmax[slab], 1,
                                         sums.values[slab], warp * kWarpValues);
}

DEVICE void attend_share(const AttentionParams &params) {
  const int warp = find_warp_index();
  const Share share = find_own_pieces(params);
  if (share.steps <= 0)
    return;
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  TileRing ring(params, share, shared);
  ItemWalker items(params, share);
#pragma unroll 1
  for (bool first = true;; first = false) {
    const Item item = items.next(params);
    if (item.steps == 0)
      return;
    Queries queries;
    load_queries(queries, params, item, warp);
    ptx::sync_warp();
    if (lane_index() == 0)
      shared.items[warp] = item;
    ptx::sync_warp();
    if (first)
      ring.fill();
#pragma unroll
    for (auto &slab : queries)
      slab.prepare(params);
    attend_item(params, shared, ring, queries, warp);
  }
}

} // namespace

KERNEL_TRAITS("attention", "latent", KERNEL_PORTABLE, kThreads, sizeof(SharedStorage), 2,
              sizeof(AttentionParams), LATENT_PROPERTIES(Query, Cache, TILE_ROWS, kStepTokens))

KERNEL_ENTRY(AttentionParams, kSlabs == 1 ? 192 : 255) {
  ptx::allow_next_kernel();
  if (params.has_options != 0)
    attend_share(params);
  else
    attend_share(without_options(params));
}

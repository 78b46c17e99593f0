// Latent attention for every target: one tile of the cache serves as K and as V.
//
// A block serves TILE_ROWS rows over one share of the batch (items.cuh), with four warps for
// each 16. Those divide the channels: each keeps a quarter of the queries in registers and makes a
// quarter of every score, all add those up and do the same softmax, and each gathers a quarter of
// the sums.
//
// Shared memory holds a ring of tiles, which runs on into the next item, and the quarters of the
// scores. One barrier, after each thread's wait for its own copies, publishes a tile and the copy
// of the item, and frees the tile before and the quarters; the other publishes the quarters. A
// third frees the copy of the item. The combining kernel waits for this whole grid.
//
// A variant defines QUERY_FORMAT, CACHE_FORMAT and TILE_ROWS. One with FINE_SCALES takes a scale
// for each token, and one with SPARSE_ROWS the caches of sparse/rows.cuh.
#include "attention/latent/scores.cuh"
#include "attention/latent/stream.cuh"
#include "attention/sparse/rows.cuh"
#include "attention/strays.cuh"
#include "attention/traits.cuh"

namespace {

using Query = format::QUERY_FORMAT;
using Cache = format::CACHE_FORMAT;
using Operand = Cache::Operand;

constexpr bool kQuantised = Cache::kBits < 16;
constexpr int kWarps = TILE_ROWS / 16 * 4, kThreads = kWarps * kWarpLanes;
constexpr int kBlocksPerSm = 8 / kWarps;
// This leaves room for the combining kernel. A scale that spills would be waited for at once.
constexpr int kRegisters = !ptx::kHasDependentLaunch ? 255 : kFineScales ? 232 : 192;
constexpr int kTileTokens = kQuantised ? 32 : 16;
constexpr int kKeyFragments = kTileTokens / 8;
constexpr int kRowBytes = kKeyChannels * Cache::kBits / 8, kTileBytes = kTileTokens * kRowBytes;

// A warp's quarter is the channels of its sums, and one fragment of those that only K has.
constexpr int kWarpValues = kValueChannels / 4, kQueryFragments = kWarpValues / 16 + 1;
constexpr int kWarpBytes = kWarpValues * Cache::kBits / 8;

// A row's 16-byte chunks are XOR-swizzled within this many bytes, so that eight rows cover all
// banks. Padding would do that too, but copies to shifted rows get 3% less from memory.
constexpr int kSwizzleBytes = kQuantised ? 64 : 128;

// Of a chunk in a tile.
DEVICE int place_of(int row, int chunk) {
  return row * kRowBytes + 16 * (chunk ^ (kQuantised ? row / 2 % 4 : row % 8));
}

// With two blocks on an H200, a fourth stage costs 2 to 5%.
constexpr int kStages = kBlocksPerSm == 2 ? 3 : 4;

using Quarter = float4[kKeyFragments][kWarpLanes];

struct SharedStorage {
  char tiles[kStages][kTileBytes];
  Quarter quarters[kWarps];
  Item item;
};

using Stream = RowStream<kThreads, kTileTokens>;
using Scores = float[kKeyFragments][4];
using Weights = u32[kTileTokens / 16][4];
using Sums = float[kWarpValues / 8][4];
using WarpCarry = RowCarry<kWarpValues / 8, false>;

struct Queries {
  u32 fragments[kQueryFragments][4];
  QueryScale<Query, Cache> scale;
};

// With FINE_SCALES, lane l gets the scale of each tile's token l.
class TileScales : ScaleStream<kWarpLanes> {
public:
  DEVICE TileScales(const AttentionParams &params, const Item &item)
      : ScaleStream(params, params.k, params.k_fine, item, lane_index()) {
    next();
  }

  DEVICE float next() { return kFineScales ? ScaleStream::next() : 1; }
};

class TileRing {
public:
  DEVICE TileRing(const AttentionParams &params, const SparseRows *rows, const Share &share,
                  const SharedStorage &shared)
      : params_(params), stream_(params, share), rows_(rows),
        start_(ptx::shared_address(shared.tiles)),
        target_(start_ + place_of(Stream::own_row(), Stream::lane_in_row())) {}

  DEVICE void fill() {
#pragma unroll 1
    for (int stage = 1; stage < kStages; ++stage)
      fetch();
  }

  // The whole block moves on to the next tile, which frees the one before.
  DEVICE SharedAddress next() const {
    ptx::cp_async_wait<kStages - 2>();
    const int offset = (free_stage_ + 1 == kStages ? 0 : free_stage_ + 1) * kTileBytes;
    if constexpr (kSparseRows)
      sparse_row().dequantise(ptx::shared_memory() + offset);
    ptx::sync_block();
    return start_ + offset;
  }

  // Once after each next().
  DEVICE void fetch() {
    const RowSource row = stream_.next();
    const int own = 16 * Stream::lane_in_row();
    const u64 source = row.address + u32(own);
    const u64 policy = has_lists(params_) ? ptx::usual_policy() : ptx::evict_first_policy();
    if (kSparseRows && row.has_tile)
      sparse_row().copy(start_ + free_stage_ * kTileBytes, row.address);
    else if (row.has_tile)
#pragma unroll
      for (int at = 0; at < kRowBytes; at += 16 * Stream::kLanesPerRow)
        if (at + own < kRowBytes)
          ptx::cp_async(target_ + at, source + u32(at), row.address != 0, policy);
    ptx::cp_async_commit();
    const bool wraps = free_stage_ + 1 == kStages;
    free_stage_ = wraps ? 0 : free_stage_ + 1;
    target_ += wraps ? (1 - kStages) * kTileBytes : kTileBytes;
  }

private:
  DEVICE SparseRow<Stream::kLanesPerRow> sparse_row() const {
    return {*rows_, Stream::own_row() * kRowBytes, Stream::own_row()};
  }

  const AttentionParams &params_;
  Stream stream_;
  const SparseRows *rows_;
  SharedAddress start_;
  SharedAddress target_; // of this thread, in the free stage
  int free_stage_ = 0;
};

// A matrix load hands a lane four adjacent codes of K, so the queries then come in that order.
DEVICE void load_queries(Queries &queries, const AttentionParams &params, const Item &item,
                         int warp) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const ResultRow row = locate_result(params, item, row_of_side(warp / 4 * 16, side));
    const u32 own = u32(lane_in_quad() * (kQuantised ? 8 : 4));
    const char *start = row_address(params.q, row.token, row.head) + own;
    const char *tail = row_address(params.q_tail, row.token, row.head) + own;
#pragma unroll
    for (u64 f = 0; f < kQueryFragments; ++f) {
      const char *fragment = f + 1 < kQueryFragments
                                 ? start + u32(warp % 4 * 2 * kWarpValues) + 32 * f
                                 : tail + u32(warp % 4 * 32);
      const auto *pairs = reinterpret_cast<const u32 *>(fragment);
      const uint2 both = kQuantised
                             ? ptx::load_constant(reinterpret_cast<const uint2 *>(pairs))
                             : uint2{ptx::load_constant(pairs), ptx::load_constant(pairs + 4)};
      queries.fragments[f][side] = both.x;
      queries.fragments[f][side + 2] = both.y;
    }
  }
}

DEVICE void prepare_queries(Queries &queries, const AttentionParams &params, const Item &item) {
#pragma unroll
  for (const auto &fragment : queries.fragments)
    queries.scale.measure(fragment);
  queries.scale.settle(params, item);
#pragma unroll
  for (auto &fragment : queries.fragments)
    queries.scale.convert(fragment);
}

// This lane's address for a matrix load of 16 tokens by the `slab`-th 32 bytes of the warp's
// values.
DEVICE SharedAddress own_slab(SharedAddress tile, int first_token, int slab, int warp,
                              bool by_column) {
  const SlabPlace place = place_in_slab(by_column);
  const int own = place_of(place.row, place.chunk) ^ 32 * slab % kSwizzleBytes;
  return tile + own + warp % 4 * kWarpBytes + first_token * kRowBytes +
         32 * slab / kSwizzleBytes * kSwizzleBytes;
}

// The same for the last fragment of its keys. With 8-bit codes, that comes twice.
DEVICE SharedAddress last_slab(SharedAddress tile, int first_token, int warp) {
  const SlabPlace place = place_in_slab(false);
  const int chunk = kQuantised ? warp % 4 : warp % 4 * 2 + place.chunk;
  return tile + place_of(place.row, chunk) + 4 * kWarpBytes + first_token * kRowBytes;
}

template <class Codes = Cache>
DEVICE void multiply_keys(Scores &scores, SharedAddress tile, const Queries &queries, int warp) {
  u32 codes[2][kKeyFragments / 2][4]; // each slab is loaded while the one before is multiplied
  const auto load = [&](int slab) {
#pragma unroll
    for (int keys = 0; keys < kKeyFragments; keys += 2)
      ptx::ldmatrix(codes[slab % 2][keys / 2], slab < kWarpBytes / 32
                                                   ? own_slab(tile, 8 * keys, slab, warp, false)
                                                   : last_slab(tile, 8 * keys, warp));
  };
  load(0);
#pragma unroll
  for (int slab = 0; slab <= kWarpBytes / 32; ++slab)
#pragma unroll
    for (int keys = 0; keys < kKeyFragments; keys += 2) {
      if (keys == 0 && slab < kWarpBytes / 32)
        load(slab + 1);
      const u32(&m)[4] = codes[slab % 2][keys / 2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (Codes::kBits == 8) {
          if (2 * slab + i % 2 < kQueryFragments)
            Operand::mma(scores[keys + i / 2], queries.fragments[2 * slab + i % 2],
                         {Codes::template upcast<0, 1>(m[i]), Codes::template upcast<2, 3>(m[i])});
        } else if (i % 2 == 0) {
          Operand::mma(scores[keys + i / 2], queries.fragments[slab], {m[i], m[i + 1]});
        }
      }
    }
  queries.scale.apply(scores, scores);
}

// Every warp adds in the same order, so that all get the same weights.
DEVICE void add_quarters(Scores &scores, SharedStorage &shared, int warp) {
#pragma unroll
  for (int f = 0; f < kKeyFragments; ++f)
    shared.quarters[warp][f][lane_index()] = {scores[f][0], scores[f][1], scores[f][2],
                                              scores[f][3]};
  ptx::sync_block();
#pragma unroll
  for (int f = 0; f < kKeyFragments; ++f) {
    const auto quarter = [&](int i) { return shared.quarters[(warp & -4) + i][f][lane_index()]; };
    const float4 sum = plus(plus(quarter(0), quarter(1)), plus(quarter(2), quarter(3)));
    scores[f][0] = sum.x;
    scores[f][1] = sum.y;
    scores[f][2] = sum.z;
    scores[f][3] = sum.w;
  }
}

// With 8-bit codes, two fragments of sums take the even and the odd of 16 channels.
template <class Codes = Cache>
DEVICE void multiply_values(Sums &sums, SharedAddress tile, const Weights &weights, int warp) {
#pragma unroll
  for (int keys = 0; keys < kTileTokens / 16; ++keys)
#pragma unroll
    for (int slab = 0; slab < kWarpBytes / 32; ++slab) {
      u32 m[4];
      ptx::ldmatrix_trans(m, own_slab(tile, 16 * keys, slab, warp, true));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        if constexpr (Codes::kBits == 8) {
          Operand::mma(
              sums[4 * slab + i], weights[keys],
              {Codes::template upcast<0, 2>(m[i]), Codes::template upcast<0, 2>(m[i + 1])});
          Operand::mma(
              sums[4 * slab + i + 1], weights[keys],
              {Codes::template upcast<1, 3>(m[i]), Codes::template upcast<1, 3>(m[i + 1])});
        } else {
          Operand::mma(sums[2 * slab + i / 2], weights[keys], {m[i], m[i + 1]});
        }
      }
    }
}

// The copy of `item` in shared memory spares registers.
DEVICE void attend_item(const AttentionParams &params, SharedStorage &shared, TileRing &ring,
                        const Item &item, const Queries &queries, WarpCarry &carry, int warp) {
  const int end = item.keys.begin + item.steps * kStepTokens, first_row = warp / 4 * 16;
  LazySoftmax<Operand> softmax;
  TileScales scales(params, item);
  Sums sums = {};
#pragma unroll 1
  for (int key = item.keys.begin;;) {
    const bool is_first = key == item.keys.begin;
#pragma unroll 1
    do {
      const SharedAddress tile = ring.next();
      Scores scores = {};
      multiply_keys(scores, tile, queries, warp);
      add_quarters(scores, shared, warp);
      ring.fetch(); // ahead of the loads of K, its copies would hold them up: 10% with e4m3
      Weights weights;
      // NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): only for scales of tokens.
      const float own_scale = scales.next();
      float of_columns[2 * kKeyFragments];
#pragma unroll
      for (int i = 0; i < 2 * kKeyFragments && kFineScales; ++i)
        of_columns[i] = from_lane(own_scale, column_of(i / 2, i));
      if (softmax.weigh_tile(weights, scores, params, shared.item, item.unmasked, first_row, key,
                             [&](int i) { return of_columns[i]; }))
        softmax.rescale(sums);
      multiply_values(sums, tile, weights, warp);
      key += kTileTokens;
    } while (u32(end - key) % kStretchKeys != 0);
    if (is_first && key == end)
      break;
    if (!is_first)
      carry.add_to(softmax, sums, 1);
    if (key == end)
      break;
    carry.set_aside(softmax, sums, 1, true);
  }
  store_rows<Query, Cache, kQuantised>(params, shared.item, first_row, softmax, 1, sums,
                                       warp % 4 * kWarpValues);
}

DEVICE void attend_share(const AttentionParams &params, const SparseRows *rows, WarpCarry &carry) {
  const int warp = find_warp_index() & (kWarps - 1);
  const Share share = find_own_splits(params);
  if (share.steps <= 0)
    return;
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  TileRing ring(params, rows, share, shared);
  ItemWalker items(params, share);
#pragma unroll 1
  for (bool first = true;; first = false) {
    const Item item = items.next(params);
    if (item.steps == 0)
      return;
    Queries queries;
    load_queries(queries, params, item, warp);
    if (threadIdx.x == 0)
      shared.item = item;
    if (first)
      ring.fill();
    prepare_queries(queries, params, item);
    attend_item(params, shared, ring, item, queries, carry, warp);
    ptx::sync_block();
  }
}

} // namespace

KERNEL_TRAITS(.op = "attention", .role = LATENT_ROLE, .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(LatentParams), .threads = kThreads,
              .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = kBlocksPerSm,
              .is_dependent_launch = ptx::kHasDependentLaunch, .local_bytes = sizeof(WarpCarry))
#if SPARSE_ROWS
SPARSE_LATENT_PROPERTIES(TILE_ROWS)
#else
LATENT_PROPERTIES(TILE_ROWS)
#endif

KERNEL_ENTRY(LatentParams, kRegisters) {
  const AttentionParams &call = attention_of(params);
  await_previous_kernel();
  WarpCarry carry;
  if (LAID_LAST(call.has_options > NO_OPTIONS))
    attend_share(knowing_options(call, true, true), sparse_rows_of(params), carry);
  else
    attend_share(knowing_options(call, false), sparse_rows_of(params), carry);
  if (threadIdx.x < kWarpLanes)
    fill_stray_rows(call);
}

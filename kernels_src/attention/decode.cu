// Decode attention on tensor cores: one query token per request, over a paged or contiguous cache.
//
// A block serves up to TILE_HEADS query heads of one KV head, over one share of the batch
// (schedule.cuh). In each step, warp w takes the step's w-th tile of 16 tokens. The products are
// transposed, S' = K Q' and O' = V' P', so tokens and channels fill the 16-row side of the matrix
// instruction and heads are padded only to columns of 8.
//
// Shared memory holds a ring of kStages tiles for each warp, then each warp's softmax statistics.
// A ring is private, so the main loop has no block barrier, and it runs on into the next request.
// At the end of a piece every warp lays its sums in the tile that it has just used up. One barrier
// publishes them, and a second keeps the ring from refilling that tile while it is read.
//
// With so few warps on an SM, each instruction takes about three cycles, and both a short call and
// an 8-bit cache are bound by their number. Even skipping an option costs a miss in the
// instruction cache, so the body is compiled twice: with has_options known to be off, and on.
//
// A variant defines QUERY_FORMAT, CACHE_FORMAT, TILE_HEADS and HEAD_DIM, to which it pads.
#include "attention/cache.cuh"
#include "attention/output.cuh"
#include "common/kernel.cuh"
#include "ptx/launch.cuh"

namespace {

using Query = format::QUERY_FORMAT;
using Cache = format::CACHE_FORMAT;
using Operand = Cache::Operand;
using Softmax = RunningSoftmax<Operand>;

constexpr int kHeadDim = HEAD_DIM;
constexpr int kColumnHeads = 8;
constexpr int kColumns = TILE_HEADS / kColumnHeads;
constexpr int kFragments = kHeadDim / 16; // of 16 channels
constexpr bool kByteCache = Cache::kBytes == 1;
constexpr bool kNarrowsQueries = !format::kSame<Query, Operand>;
constexpr int kRowBytes = kHeadDim * Cache::kBytes;
using Layout = Tile<kRowBytes>;

// Measured on an H200. Two blocks of about 64 KB keep memory busy, and one covers for the other at
// the end of a piece; a third block or a deeper ring only lengthens the start. The smallest tiles
// gain 11% from a third stage.
constexpr int kWarps = kRowBytes > 256 ? 1024 / kRowBytes : 4;
constexpr int kStages = kRowBytes == 64 ? 3 : 2;
constexpr int kBlocksPerSm = 2;

// 200 is the most that leaves the combining kernel room to start early, which saves 1.5 us. Blocks
// of one or two warps always do.
constexpr int kRegisters = kColumns * kHeadDim <= 128   ? 144
                           : kColumns * kHeadDim <= 256 ? 200
                                                        : 255;

constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kChunkChannels = 16 / Cache::kBytes;
constexpr int kStepTokens = kWarps * kTileTokens;

struct SharedStorage {
  Ring<kRowBytes, kStages> rings[kWarps];
  float2 stats[kWarps][kColumnHeads]; // base score, sum of weights
  float slopes[kWarps][TILE_HEADS];   // of ALiBi, in base 2
};

static_assert(TILE_HEADS % kColumnHeads == 0 && kHeadDim % 32 == 0);
static_assert(kByteCache || !kNarrowsQueries);
static_assert(sizeof(float) * kColumnHeads * kHeadDim <= Layout::kBytes, "a column fits a tile");

// The block's queries as right operands. Quad q of the warp holds head q of each column.
struct Queries {
  u32 fragments[kColumns][kFragments][2];
  float scale[kColumns][2]; // from a raw product to a score, for the lane's two heads
};

// What a warp has gathered over the tiles of one segment.
struct Accumulator {
  Softmax softmax[kColumns];
  float values[kColumns][kFragments][4] = {};
};

// A 16-bit matrix load of 8-bit keys hands each lane four adjacent channels in place of two pairs
// eight apart. The product does not mind, as long as the queries come in the same order.
template <bool kPadded>
DEVICE void load_query_row(u32 (&fragments)[kFragments][2], const char *row, int head_dim) {
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
    if constexpr (kByteCache) {
      const auto *own = reinterpret_cast<const uint2 *>(row) + lane_in_quad();
      const uint2 both =
          !kPadded || 16 * i < head_dim ? ptx::load_constant(&own[4 * i64(i)]) : uint2{};
      fragments[i][0] = both.x;
      fragments[i][1] = both.y;
    } else {
      const auto *own = reinterpret_cast<const u32 *>(row) + lane_in_quad();
#pragma unroll
      for (int half = 0; half < 2; ++half)
        fragments[i][half] = !kPadded || 16 * i + 8 * half < head_dim
                                 ? ptx::load_constant(&own[8 * i + 4 * half])
                                 : 0;
    }
  }
}

DEVICE void load_queries(Queries &queries, const AttentionParams &params, const HeadGroup &heads,
                         int request) {
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    // Spare columns repeat the last head, and their results are dropped.
    const int head = heads.first + min(column * kColumnHeads + quad_index(), heads.count - 1);
    const char *row = row_address(params.q, request, head);
    if (params.has_options)
      load_query_row<true>(queries.fragments[column], row, params.head_dim);
    else
      load_query_row<false>(queries.fragments[column], row, kHeadDim);
  }
}

// Converts one head from bf16 to fp16, times the power of two that puts its largest channel just
// under 2^15. Channels within 2^-31 of the largest stay exact. Returns the inverse of that factor.
DEVICE float narrow_to_fp16(u32 (&fragments)[kFragments][2]) {
  using format::bf16;
  float largest = 0;
#pragma unroll
  for (const auto &fragment : fragments)
#pragma unroll
    for (const u32 pair : fragment)
      largest = fmaxf(largest, fmaxf(fabsf(bf16::first(pair)), fabsf(bf16::second(pair))));
  const u32 exponent = max(__float_as_uint(max_over_lanes(largest, 1, 4)) >> 23, 15u) - 14;
  const float factor = __uint_as_float((254 - exponent) << 23);
#pragma unroll
  for (auto &fragment : fragments)
#pragma unroll
    for (u32 &pair : fragment)
      pair = format::fp16::pack(bf16::first(pair) * factor, bf16::second(pair) * factor);
  return __uint_as_float(exponent << 23);
}

DEVICE void prepare_queries(Queries &queries, float score_scale) {
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    float(&scale)[2] = queries.scale[column];
    scale[0] = scale[1] = score_scale;
    if constexpr (kNarrowsQueries) {
      const float undo = narrow_to_fp16(queries.fragments[column]);
      scale[0] *= from_lane(undo, 8 * lane_in_quad());
      scale[1] *= from_lane(undo, 8 * lane_in_quad() + 4);
    }
  }
}

// This lane's address for a matrix load of 16 rows by 32 bytes. The slab's quarters arrive column
// by column, or else row by row.
DEVICE SharedAddress slab_address(SharedAddress tile, int first_row, int slab, bool by_column) {
  const int quarter = lane_index() / 8;
  const int lower = by_column ? quarter % 2 : quarter / 2;
  const int right = by_column ? quarter / 2 : quarter % 2;
  return Layout::address(tile, 8 * lower + lane_index() % 8, right, first_row, 2 * slab);
}

// Hands `use` the index and the left operand of each 16-channel fragment of K.
template <class Format, class Use>
DEVICE void for_each_key_fragment(SharedAddress tile, Use use) {
#pragma unroll
  for (int slab = 0; slab < kRowBytes / 32; ++slab) {
    u32 m[4];
    ptx::load_matrices(m, slab_address(tile, 0, slab, true));
    if constexpr (Format::kBytes == 2) {
      use(slab, m);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 top = m[2 * i64(half)], bottom = m[2 * half + 1];
        use(2 * slab + half,
            {Format::template widen<0, 1>(top), Format::template widen<0, 1>(bottom),
             Format::template widen<2, 3>(top), Format::template widen<2, 3>(bottom)});
      }
    }
  }
}

// The same for V, transposed. Transposing 8-bit values as 16-bit ones leaves two tokens of two
// channels in each register, so a fragment's rows are its even channels, then its odd ones.
template <class Format, class Use>
DEVICE void for_each_value_fragment(SharedAddress tile, Use use) {
#pragma unroll
  for (int slab = 0; slab < kRowBytes / 32; ++slab) {
    u32 m[4];
    ptx::load_matrices_transposed(m, slab_address(tile, kTileTokens, slab, Format::kBytes == 1));
    if constexpr (Format::kBytes == 2) {
      use(slab, m);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 early = m[2 * i64(half)], late = m[2 * half + 1];
        use(2 * slab + half,
            {Format::template widen<0, 2>(early), Format::template widen<1, 3>(early),
             Format::template widen<0, 2>(late), Format::template widen<1, 3>(late)});
      }
    }
  }
}

DEVICE void score_tile(float (&scores)[kColumns][4], SharedAddress tile, const Queries &queries) {
  // Two chains of products halve the wait for the last one.
  float products[kColumns][2][4] = {};
  for_each_key_fragment<Cache>(tile, [&](int i, const u32(&keys)[4]) {
#pragma unroll
    for (int column = 0; column < kColumns; ++column)
      Operand::mma(products[column][i % 2], keys, queries.fragments[column][i]);
  });
#pragma unroll
  for (int column = 0; column < kColumns; ++column)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[column][i] =
          (products[column][0][i] + products[column][1][i]) * queries.scale[column][i % 2];
}

DEVICE bool has_alibi(const AttentionParams &params) {
  return params.has_options && params.alibi_slopes != nullptr;
}

// The soft cap, ALiBi and the mask of a last tile. `keys_left` counts from the tile's first row.
// Distances are taken from the last key, where they are exact; complete_row adds the rest.
DEVICE void adjust_scores(float (&scores)[kColumns][4], const AttentionParams &params,
                          const float *slopes, int keys_left) {
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    float(&own)[4] = scores[column];
    if (params.has_options && params.soft_cap != 0)
#pragma unroll
      for (float &score : own)
        score = apply_soft_cap(score, params.soft_cap);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int past_last = quad_index() + i / 2 * 8 + 1 - keys_left;
      if (has_alibi(params))
        own[i] = fmaf(slopes[column * kColumnHeads + 2 * lane_in_quad() + i % 2], float(past_last),
                      own[i]);
      own[i] = past_last <= 0 ? own[i] : minus_infinity();
    }
  }
}

DEVICE void accumulate_tile(Accumulator &sums, SharedAddress tile,
                            const float (&scores)[kColumns][4]) {
  u32 weights[kColumns][2];
#pragma unroll
  for (int column = 0; column < kColumns; ++column)
    sums.softmax[column].weigh(scores[column], weights[column], sums.values[column]);
  for_each_value_fragment<Cache>(tile, [&](int i, const u32(&values)[4]) {
#pragma unroll
    for (int column = 0; column < kColumns; ++column)
      Operand::mma(sums.values[column][i], values, weights[column]);
  });
}

// Where a warp lays one sum for the others. As in a tile, the channel comes in a part that depends
// on the lane and a constant one. The swizzle spreads a quad's heads over the banks.
DEVICE float *published_value(SharedStorage &shared, int warp, int stage, int head,
                              int lane_channel, int channel) {
  const int place = head * kHeadDim + (lane_channel ^ head / 2 * 8 ^ (channel & 24));
  return reinterpret_cast<float *>(shared.rings[warp].tiles[stage]) + place + (channel & ~24);
}

DEVICE void publish_column(SharedStorage &shared, int warp, int stage, const Softmax &softmax,
                           const float (&values)[kFragments][4]) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int head = 2 * lane_in_quad() + side;
    if (quad_index() == 0)
      shared.stats[warp][head] = {softmax.base[side], softmax.sum[side]};
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
#pragma unroll
      for (int upper = 0; upper < 2; ++upper)
        *published_value(shared, warp, stage, head, (kByteCache ? 2 : 1) * quad_index(),
                         16 * i + (kByteCache ? 1 : 8) * upper) = values[i][2 * upper + side];
  }
}

DEVICE Partial merge_warps(SharedStorage &shared, int stage, int head, int channel,
                           float value_scale) {
  Partial parts[kWarps];
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const float2 stats = shared.stats[warp][head];
    const float *values = published_value(shared, warp, stage, head, channel, 0);
    parts[warp] = {stats.x, stats.y, *reinterpret_cast<const float4 *>(values)};
  }
  Partial total = merge(parts);
  const float4 raw = total.values;
  total.values = {raw.x * value_scale, raw.y * value_scale, raw.z * value_scale,
                  raw.w * value_scale};
  return total;
}

// Merges the warps' sums into the output or, for a part of a request, into the workspace.
DEVICE void finish_piece(const AttentionParams &params, SharedStorage &shared, int warp, int stage,
                         const Accumulator &sums, const Piece &piece, float value_scale) {
  constexpr u32 kCellsPerHead = kHeadDim / 4;
  const HeadGroup heads = find_head_group(params);
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    publish_column(shared, warp, stage, sums.softmax[column], sums.values[column]);
    const int slot = slot_of(params, piece);
    const int cells = min(heads.count - column * kColumnHeads, kColumnHeads) * int(kCellsPerHead);
    ptx::sync_block();
#pragma unroll 1
    for (int cell = int(threadIdx.x); cell < cells; cell += kThreads) {
      const int own_head = int(u32(cell) / kCellsPerHead),
                channel = int(u32(cell) % kCellsPerHead * 4);
      const int head = heads.first + column * kColumnHeads + own_head;
      const Partial total = merge_warps(shared, stage, own_head, channel, value_scale);
      if (channel >= params.head_dim_v)
        continue;
      if (piece.steps == piece.request_steps)
        ResultCell(params, piece.index, head, channel).store(total, piece.request.lag);
      else
        PartialCell(params, slot, head, channel).store(total);
    }
    ptx::sync_block();
  }
}

DEVICE void attend_share(const AttentionParams &params) {
  const int warp = find_warp_index();
  Share share = find_share(params);
  if (cuts_by_length(params) && share.steps > 0)
    skip_to_piece(params, share);
  if (share.steps <= 0)
    return;

  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  auto &ring = shared.rings[warp];
  const HeadGroup heads = find_head_group(params);
  TileStream<Cache, kHeadDim, kStages, kStepTokens> stream(params, ring, share, heads.kv_head,
                                                           warp);
  const float key_scale = kByteCache ? cache_scale(params.k_scales, heads.kv_head) : 1.0f;
  const float value_scale = kByteCache ? cache_scale(params.v_scales, heads.kv_head) : 1.0f;
  Queries queries;
  load_queries(queries, params, heads, share.request);
  int free_stage = 0;
#pragma unroll 1
  for (; free_stage < kStages - 1; ++free_stage) {
    stream.fetch(free_stage);
    ptx::sync_warp();
  }
  if (has_alibi(params) && lane_index() < TILE_HEADS)
    shared.slopes[warp][lane_index()] =
        kLog2E *
        ptx::load_constant(params.alibi_slopes + heads.first + min(lane_index(), heads.count - 1));

  for (PieceWalker pieces(params, share); !pieces.done();) {
    const Piece piece = pieces.next(params);
    prepare_queries(queries, params.score_scale * key_scale * Cache::widened_unit());
    int keys_left = piece.request.end - piece.request.begin - piece.first_step * kStepTokens -
                    warp * kTileTokens;
    Accumulator sums;
    int steps_left = piece.steps;
#pragma unroll 1
    do {
      stream.fetch(free_stage);
      free_stage = free_stage + 1 == kStages ? 0 : free_stage + 1;
      ptx::await_copies<kStages - 1>();
      ptx::sync_warp();
      if (keys_left > 0) {
        const SharedAddress tile = ptx::shared_address(ring.tiles[free_stage]);
        float scores[kColumns][4];
        score_tile(scores, tile, queries);
        if (params.has_options || keys_left < kTileTokens)
          adjust_scores(scores, params, shared.slopes[warp], keys_left);
        accumulate_tile(sums, tile, scores);
      }
      ptx::sync_warp();
      keys_left -= kStepTokens;
    } while (--steps_left > 0);

    if (!pieces.done())
      load_queries(queries, params, heads, pieces.index());
    finish_piece(params, shared, warp, free_stage, sums, piece,
                 value_scale * Cache::widened_unit());
  }
  // The zeros of the tiles after the last may still be on their way.
  ptx::await_copies<0>();
}

} // namespace

KERNEL_TRAITS("attention", "decode", KERNEL_PORTABLE, kThreads, sizeof(SharedStorage), kBlocksPerSm,
              sizeof(AttentionParams),
              {
                  {"kv_dtype", KERNEL_PROPERTY_DTYPE, Cache::kDtype, Cache::kDtype},
                  {"dtype", KERNEL_PROPERTY_DTYPE, Query::kDtype, Query::kDtype},
                  {"head_dim", KERNEL_PROPERTY_RANGE, kChunkChannels, kHeadDim, kChunkChannels},
                  {"head_dim_v", KERNEL_PROPERTY_RANGE, kChunkChannels, kHeadDim, kChunkChannels},
                  {"q_len", KERNEL_PROPERTY_RANGE, 1, 1},
                  {"q_per_kv", KERNEL_PROPERTY_RANGE, 1, 128},
                  {"page_size", KERNEL_PROPERTY_RANGE, 0, ATTENTION_MAX_INDEX},
                  {"tile_heads", KERNEL_PROPERTY_NUMBER, TILE_HEADS, TILE_HEADS},
                  {"tile_tokens", KERNEL_PROPERTY_NUMBER, kStepTokens, kStepTokens},
              })

KERNEL_ENTRY(AttentionParams, kRegisters) {
  ptx::allow_next_kernel();
  if (params.has_options == 0) {
    AttentionParams plain = params;
    plain.has_options = 0;
    attend_share(plain);
  } else {
    attend_share(params);
  }
}

// Decode attention on tensor cores: one query token per request, over a paged or contiguous cache.
//
// A block serves up to TILE_HEADS query heads of one KV head, over one share of the batch
// (schedule.cuh). In each step, warp w takes the step's w-th tile of 16 tokens. The products are
// transposed, S' = K Q' and O' = V' P', so tokens and channels fill the 16-row side of the matrix
// instruction and heads are padded only to columns of 8.
//
// Shared memory holds a ring of kStages tiles for each warp, then each warp's softmax statistics.
// A ring is private, so the main loop has no block barrier, and it runs on into the next request.
// At the end of a segment every warp lays its sums in the tile that it has just used up. One
// barrier publishes them, and a second keeps the ring from refilling that tile while it is read.
//
// A variant defines QUERY_FORMAT, CACHE_FORMAT, HEAD_DIM and TILE_HEADS.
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
constexpr int kRowBytes = kHeadDim * Cache::kBytes;
using Layout = Tile<kRowBytes>;

#ifndef X_WARPS
#define X_WARPS 4
#endif
#ifndef X_STAGES
#define X_STAGES 2
#endif
#ifndef X_BLOCKS
#define X_BLOCKS 2
#endif
constexpr int kWarps = kRowBytes > 256 ? X_WARPS / 2 : X_WARPS;
constexpr int kStages = X_STAGES;
constexpr int kBlocksPerSm = X_BLOCKS;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kStepTokens = kWarps * kTileTokens;

struct SharedStorage {
  Ring<kRowBytes, kStages> rings[kWarps];
  float2 stats[kWarps][kColumnHeads]; // largest score, sum of weights
};

static_assert(TILE_HEADS % kColumnHeads == 0 && kHeadDim % 32 == 0);
static_assert(kByteCache || Cache::kDtype == Query::kDtype);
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
DEVICE void load_queries(Queries &queries, const AttentionParams &params, const HeadGroup &heads,
                         int request) {
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    // Spare columns repeat the last head, and their results are dropped.
    const int head = heads.first + min(column * kColumnHeads + quad_index(), heads.count - 1);
    const auto *pairs = reinterpret_cast<const u32 *>(row_address(params.q, request, head));
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      u32(&fragment)[2] = queries.fragments[column][i];
      if constexpr (kByteCache) {
        const uint2 both =
            ptx::load_constant(reinterpret_cast<const uint2 *>(pairs) + 4 * i + lane_in_quad());
        fragment[0] = both.x;
        fragment[1] = both.y;
      } else {
        fragment[0] = ptx::load_constant(pairs + 8 * i + lane_in_quad());
        fragment[1] = ptx::load_constant(pairs + 8 * i + 4 + lane_in_quad());
      }
    }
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
    if constexpr (Query::kDtype != Operand::kDtype) {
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
        const u32 top = m[2 * half], bottom = m[2 * half + 1];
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
        const u32 early = m[2 * half], late = m[2 * half + 1];
        use(2 * slab + half,
            {Format::template widen<0, 2>(early), Format::template widen<1, 3>(early),
             Format::template widen<0, 2>(late), Format::template widen<1, 3>(late)});
      }
    }
  }
}

// The channel of a value fragment that this lane holds in its upper or lower two elements.
DEVICE int value_channel(int fragment, int upper) {
  return 16 * fragment + (kByteCache ? 2 * quad_index() + upper : quad_index() + 8 * upper);
}

DEVICE void score_tile(float (&scores)[kColumns][4], SharedAddress tile, int visible_tokens,
                       const Queries &queries) {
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
    for (int i = 0; i < 4; ++i) {
      const float product = products[column][0][i] + products[column][1][i];
      const bool visible = quad_index() + i / 2 * 8 < visible_tokens;
      scores[column][i] = visible ? product * queries.scale[column][i % 2] : minus_infinity();
    }
}

DEVICE void attend_tile(Accumulator &sums, SharedAddress tile, int visible_tokens,
                        const Queries &queries) {
  float scores[kColumns][4];
  score_tile(scores, tile, visible_tokens, queries);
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

// Where a warp lays one sum for the others. The swizzle spreads a quad's heads over the banks.
DEVICE float *published_value(SharedStorage &shared, int warp, int stage, int head, int channel) {
  return reinterpret_cast<float *>(shared.rings[warp].tiles[stage]) + head * kHeadDim +
         (channel ^ head / 2 * 8);
}

DEVICE void publish_column(SharedStorage &shared, int warp, int stage, const Softmax &softmax,
                           const float (&values)[kFragments][4], float value_scale) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int head = 2 * lane_in_quad() + side;
    if (quad_index() == 0)
      shared.stats[warp][head] = {softmax.largest[side], softmax.sum[side] * Softmax::kUnlift};
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
#pragma unroll
      for (int upper = 0; upper < 2; ++upper)
        *published_value(shared, warp, stage, head, value_channel(i, upper)) =
            values[i][2 * upper + side] * value_scale;
  }
}

DEVICE Partial merge_warps(SharedStorage &shared, int stage, int head, int channel) {
  Partial parts[kWarps];
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const float2 stats = shared.stats[warp][head];
    const float *values = published_value(shared, warp, stage, head, channel);
    parts[warp] = {stats.x, stats.y, *reinterpret_cast<const float4 *>(values)};
  }
  return merge(parts);
}

// Merges the warps' sums, and hands `store` each head, channel and Partial of the result.
template <class Store>
DEVICE void finish_segment(SharedStorage &shared, int warp, int stage, const Accumulator &sums,
                           const HeadGroup &heads, float value_scale, Store store) {
  constexpr int kCellsPerHead = kHeadDim / 4;
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    publish_column(shared, warp, stage, sums.softmax[column], sums.values[column], value_scale);
    ptx::sync_block();
    const int cells = min(heads.count - column * kColumnHeads, kColumnHeads) * kCellsPerHead;
#pragma unroll 1
    for (int cell = int(threadIdx.x); cell < cells; cell += kThreads) {
      const int head = cell / kCellsPerHead, channel = cell % kCellsPerHead * 4;
      store(heads.first + column * kColumnHeads + head, channel,
            merge_warps(shared, stage, head, channel));
    }
    ptx::sync_block();
  }
}

} // namespace

KERNEL_TRAITS("attention", "decode", KERNEL_PORTABLE, kThreads, sizeof(SharedStorage), kBlocksPerSm,
              sizeof(AttentionParams),
              {
                  {"head_dim", KERNEL_PROPERTY_NUMBER, kHeadDim, kHeadDim},
                  {"kv_dtype", KERNEL_PROPERTY_DTYPE, Cache::kDtype, Cache::kDtype},
                  {"dtype", KERNEL_PROPERTY_DTYPE, Query::kDtype, Query::kDtype},
                  {"head_dim_v", KERNEL_PROPERTY_NUMBER, kHeadDim, kHeadDim},
                  {"q_len", KERNEL_PROPERTY_RANGE, 1, 1},
                  {"q_per_kv", KERNEL_PROPERTY_RANGE, 1, 128},
                  {"page_size", KERNEL_PROPERTY_RANGE, 0, ATTENTION_MAX_INDEX},
                  {"tile_heads", KERNEL_PROPERTY_NUMBER, TILE_HEADS, TILE_HEADS},
                  {"tile_tokens", KERNEL_PROPERTY_NUMBER, kStepTokens, kStepTokens},
              })

KERNEL_ENTRY(AttentionParams, kThreads, kBlocksPerSm) {
  ptx::allow_next_kernel();
  const int warp = find_warp_index();
  const HeadGroup heads = find_head_group(params);
  const float key_scale = kByteCache ? cache_scale(params.k, heads.kv_head) : 1.0f;
  const float value_scale = kByteCache ? cache_scale(params.v, heads.kv_head) : 1.0f;
  const Share share = find_share(params);
  if (share.steps <= 0)
    return;

  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  RequestReader requests(params, share.request);
  auto &ring = shared.rings[warp];
  TileStream<kRowBytes, kStages, kStepTokens> stream(params, ring, share, heads.kv_head, warp);
  Queries queries;
  load_queries(queries, params, heads, share.request);
  ptx::await_copies<0>();
  int free_stage = 0;
#pragma unroll 1
  for (; free_stage < kStages - 1; ++free_stage)
    stream.fetch(free_stage);

  int first_step = share.first_step;
  for (int request = share.request, steps_left = share.steps; steps_left > 0; ++request) {
    const int length = requests.length(request);
    const int all_steps = steps_for_length(params, length);
    const int steps = min(all_steps - first_step, steps_left);
    prepare_queries(queries, params.score_scale * key_scale * Cache::widened_unit());

    Accumulator sums;
#pragma unroll 1
    for (int step = first_step; step < first_step + steps; ++step) {
      stream.fetch(free_stage);
      free_stage = free_stage + 1 == kStages ? 0 : free_stage + 1;
      ptx::await_copies<kStages - 1>();
      ptx::sync_warp();
      const int visible_tokens = length - step * kStepTokens - warp * kTileTokens;
      if (visible_tokens > 0)
        attend_tile(sums, ptx::shared_address(ring.tiles[free_stage]), visible_tokens, queries);
      ptx::sync_warp();
    }

    steps_left -= steps;
    if (steps_left > 0)
      load_queries(queries, params, heads, request + 1);
    const int slot = partial_slot(int(blockIdx.z), first_step == 0);
    finish_segment(shared, warp, free_stage, sums, heads,
                   value_scale * (Cache::widened_unit() * Softmax::kUnlift),
                   [&](int head, int channel, const Partial &result) {
                     if (steps == all_steps)
                       store_result(params, request, head, channel, result);
                     else
                       PartialCell(params, slot, head, channel).store(result);
                   });
    first_step = 0;
  }
}

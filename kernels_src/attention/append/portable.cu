// Append attention for every target: many queries a request, over any cache format.
//
// A fixed grid of blocks takes items from the schedule (items.cuh). Each of a block's four warps
// owns a quarter of the item's rows. Shared memory holds one tile each of Q, K and V (tiles.cuh).
// V arrives while S = Q K' is computed, and the next K during the softmax and O += P V. One barrier
// publishes K and frees V's tile; the other publishes V and frees K's. Each thread has waited for
// its own copies by then. The same two order the tokens' scales, the narrowed queries and int4's
// offsets. Two more, around an item, publish its description and free it with Q's tile.
//
// The kernel waits for the scheduling kernel before anything else. Tickets only have to differ, so
// their counter orders nothing.
//
// A V of more channels than the sums have room for takes several passes over the keys.
//
// A variant defines QUERY_FORMAT, CACHE_FORMAT, TILE_ROWS, and HEAD_DIM and HEAD_DIM_V, to which it
// pads.
#include "attention/append/loader.cuh"
#include "attention/append/narrowing.cuh"
#include "attention/append/rows.cuh"
#include "attention/strays.cuh"
#include "attention/traits.cuh"

namespace {

using Query = format::QUERY_FORMAT;
using Cache = format::CACHE_FORMAT;
using Operand = Cache::Operand;

constexpr bool kQuantised = Cache::kBits < 16;
constexpr int kWarps = 4;
constexpr int kSlabs = TILE_ROWS / kWarps / 16; // of 16 rows, for each warp
constexpr int kPassChannels = HEAD_DIM_V / ((HEAD_DIM_V + 255) / 256);

// As many keys as leave the scores room beside the sums, and the tiles within 99 KB.
constexpr int kStepTokens = HEAD_DIM > 256                                                ? 16
                            : kSlabs *kPassChannels == 256 && (kQuantised || kSlabs == 1) ? 32
                                                                                          : 64;
constexpr int kBlocksPerSm = kSlabs * HEAD_DIM > 128 || (kQuantised && kSlabs * HEAD_DIM > 64) ? 2
                                                                                               : 3;

using QueryTile = PanelTile<TILE_ROWS, HEAD_DIM>;
using KeyLoader = TileLoader<Cache, kStepTokens, HEAD_DIM>;
using ValueLoader = TileLoader<Cache, kStepTokens, kPassChannels>;
using Scores = float[kSlabs][kStepTokens / 8][4];

struct alignas(128) SharedStorage {
  char queries[QueryTile::kBytes];
  char keys[KeyLoader::Tile::kBytes];
  char values[ValueLoader::Tile::kBytes];
  Item item;
  NarrowedQueries<Query, Cache, TILE_ROWS, HEAD_DIM> narrowed;
  float key_scales[kStepTokens];
  float value_scales[kStepTokens];
  uint4 value_offsets[Cache::kBits == 4 ? HEAD_DIM_V / 8 : 1];
};

struct Accumulator {
  RowSoftmax<Operand> softmax[kSlabs];
  float values[kSlabs][kPassChannels / 8][4] = {};
};

using Carries = RowCarry<kPassChannels / 8, false>[kSlabs];

template <bool kRefines>
DEVICE void multiply_keys(Scores &scores, const SharedStorage &shared, int first_row) {
  const SharedAddress queries = ptx::shared_address(shared.queries) + first_row * 128;
#pragma unroll
  for (int channel = 0; channel < HEAD_DIM; channel += 16) {
    u32 rows[kRefines ? 2 * kSlabs : kSlabs][4];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      ptx::ldmatrix(rows[slab], QueryTile::slab(queries, 16 * slab, channel, true));
      if constexpr (kRefines)
        shared.narrowed.split(rows[slab], rows[kSlabs + slab], channel);
    }
#pragma unroll
    for (int f = 0; f < kStepTokens / 8; f += 2) {
      u32 keys[4];
      ptx::ldmatrix(keys,
                    KeyLoader::Tile::slab(ptx::shared_address(shared.keys), 8 * f, channel, false));
#pragma unroll
      for (int i = 0; i < (kRefines ? 2 * kSlabs : kSlabs); ++i) {
        Operand::mma(scores[i % kSlabs][f], rows[i], {keys[0], keys[1]});
        Operand::mma(scores[i % kSlabs][f + 1], rows[i], {keys[2], keys[3]});
      }
    }
  }
}

// Applies change(score, slab, side, key) to every score.
template <class Change>
DEVICE void change_scores(Scores &scores, Change change) {
#pragma unroll
  for (int f = 0; f < kStepTokens / 8; ++f)
#pragma unroll
    for (int i = 0; i < 4 * kSlabs; ++i)
      scores[i / 4][f][i % 4] = change(scores[i / 4][f][i % 4], i / 4, i % 4 / 2, column_of(f, i));
}

DEVICE void scale_scores(Scores &scores, const AttentionParams &params, const SharedStorage &shared,
                         int first_row, bool token_scales) {
  if (kQuantised) {
    change_scores(scores, [&](float score, int slab, int side, int) {
      return shared.narrowed.score_of(score, row_of_side(first_row + 16 * slab, side));
    });
  } else if (params.append.shapes_scores) {
    const float scale = score_scale_of(params, shared.item.request.index, shared.item.kv_head);
    change_scores(scores, [&](float score, int, int, int) { return score * scale; });
  }
  if (token_scales)
    change_scores(scores,
                  [&](float score, int, int, int key) { return score * shared.key_scales[key]; });
}

DEVICE float score_unit(const AttentionParams &params) {
  return kQuantised || params.append.shapes_scores ? 1.0f : params.score_scale;
}

DEVICE void weigh_scores(Scores &scores, Accumulator &sums, const AttentionParams &params,
                         const SharedStorage &shared, int first_row, int key, bool token_scales) {
  const Item &item = shared.item;
  if (params.append.shapes_scores)
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      shape_scores(scores[slab], params, item, first_row + 16 * slab, key);
  if (key < item.unmasked.begin || key + kStepTokens > item.unmasked.end)
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      mask_scores(scores[slab], params, item, first_row + 16 * slab, key);
      if (params.queries.tree_mask != nullptr)
        apply_tree(scores[slab], params, item, first_row + 16 * slab, key);
    }

  const auto lift = [&](int own) { return lift_of_scale(shared.value_scales[own]); };
  if (token_scales)
    change_scores(scores, [&](float score, int, int, int own) { return score + lift(own); });
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab)
    sums.softmax[slab].weigh(scores[slab], score_unit(params));
  if (token_scales)
    change_scores(scores,
                  [&](float weight, int, int, int own) { return weight * ptx::exp2(-lift(own)); });
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    sums.softmax[slab].add(scores[slab]);
    sums.softmax[slab].rescale(sums.values[slab]);
  }
  if (token_scales)
    change_scores(
        scores, [&](float weight, int, int, int own) { return weight * shared.value_scales[own]; });
}

DEVICE void multiply_values(Accumulator &sums, const Scores &weights, const SharedStorage &shared) {
  u32 operands[kSlabs][kStepTokens / 16][4];
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab)
    pack_weights<Operand>(operands[slab], weights[slab]);
#pragma unroll
  for (int keys = 0; keys < kStepTokens / 16; ++keys)
#pragma unroll
    for (int f = 0; f < kPassChannels / 8; f += 2) {
      u32 values[4];
      ptx::ldmatrix_trans(values, ValueLoader::Tile::slab(ptx::shared_address(shared.values),
                                                          16 * keys, 8 * f, true));
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        Operand::mma(sums.values[slab][f], operands[slab][keys], {values[0], values[1]});
        Operand::mma(sums.values[slab][f + 1], operands[slab][keys], {values[2], values[3]});
      }
    }
}

DEVICE void attend_pass(const AttentionParams &params, SharedStorage &shared, int warp,
                        int first_channel) {
  Item &item = shared.item;
  const int first_row = warp * QueryTile::kWarpRows, steps = from_lane(item.steps, 0);
  const bool has_rows = first_row < from_lane(item.rows, 0);
  KeyLoader keys(params, params.k, params.k_fine, item, warp, shared.keys);
  ValueLoader values(params, params.v, params.v_fine, item, warp, shared.values);
  KeyLoader::InFlight key_codes;
  keys.begin(key_codes, 0, params.head_dim);
  if (kQuantised && first_channel == 0) {
    ptx::cp_async_wait<0>();
    shared.narrowed.narrow(params, shared.queries, item, warp);
  }
  if (Cache::kBits == 4 && threadIdx.x < HEAD_DIM_V / 8)
    shared.value_offsets[threadIdx.x] = value_offsets(params, item.kv_head, int(threadIdx.x));

  Accumulator sums;
  Carries carries;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    keys.finish(key_codes, shared.key_scales);
    const int key = item.keys.begin + step * kStepTokens;
    if (opens_stretch<kStepTokens>(key) && step > 0)
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        carries[slab].set_aside(sums.softmax[slab], sums.values[slab], score_unit(params),
                                stretches_before(item, key) == 1);
    ptx::sync_block();
    ValueLoader::InFlight value_codes;
    values.begin(value_codes, first_channel, params.head_dim_v);
    Scores scores = {};
    if (has_rows) {
      if (refines_queries<Cache>(params))
        multiply_keys<kQuantised>(scores, shared, first_row);
      else
        multiply_keys<false>(scores, shared, first_row);
      scale_scores(scores, params, shared, first_row, keys.has_token_scales());
    }
    values.finish(value_codes, shared.value_scales, shared.value_offsets);
    ptx::sync_block();
    if (step + 1 < steps)
      keys.begin(key_codes, 0, params.head_dim);
    if (has_rows) {
      weigh_scores(scores, sums, params, shared, first_row, key, values.has_token_scales());
      multiply_values(sums, scores, shared);
    }
  }
  if (stretches_before(item, item.keys.begin + (steps - 1) * kStepTokens) != 0)
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      carries[slab].add_to(sums.softmax[slab], sums.values[slab], score_unit(params));
  if (has_rows)
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      store_rows<Query, Cache>(params, item, first_row + 16 * slab, sums.softmax[slab],
                               score_unit(params), sums.values[slab], first_channel);
}

} // namespace

KERNEL_TRAITS(.op = "attention", .role = "append", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(AttentionParams), .threads = kWarpLanes * kWarps,
              .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = kBlocksPerSm,
              .is_dependent_launch = ptx::kHasDependentLaunch, .local_bytes = sizeof(Carries))
ATTENTION_PROPERTIES(HEAD_DIM, HEAD_DIM_V, ATTENTION_MAX_INDEX, CUBINET_SCALE_PER_TOKEN, TILE_ROWS,
                     0)

KERNEL_ENTRY(AttentionParams, kBlocksPerSm == 2 ? 255 : 168) {
  if (params.has_options == 0) // never; this tells the compiler so
    return;
  await_previous_kernel();
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  const int warp = find_warp_index();
  if (warp == kWarps - 1 && params.queries.decode_limit == 0)
    fill_stray_rows(params);
  ScheduleReader schedule(params);
  for (int number = int(blockIdx.x);;) {
    if (warp == 0) {
      const Item item = schedule.item(schedule.totals(), from_lane(number, 0));
      if (lane_index() == 0)
        shared.item = item;
    }
    ptx::sync_block();
    if (from_lane(shared.item.steps, 0) == 0)
      return;
    copy_queries<QueryTile>(params, shared.item, ptx::shared_address(shared.queries), warp);
    ptx::cp_async_commit();
#pragma unroll 1
    for (int channel = 0; channel < (HEAD_DIM_V > kPassChannels ? params.head_dim_v : 1);
         channel += kPassChannels)
      attend_pass(params, shared, warp, channel);
    if (warp == 0)
      number = schedule.take_ticket(number);
    ptx::sync_block();
  }
}

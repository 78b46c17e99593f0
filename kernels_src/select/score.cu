// The indexer's scores. A block has one query and a share of its keys. Where the scores of all
// queries would not fit the workspace, it takes query after query with all their keys, and makes
// their lists itself (top.cuh); a barrier on each side keeps that apart from the scoring.
//
// A warp holds all heads of the query as B operands, and takes tiles of 16 keys straight from
// global memory as A operands (tiles.cuh), ahead of their use.
//
// A variant defines FORMAT.
#include "common/kernel.cuh"
#include "select/tiles.cuh"
#include "select/top.cuh"

constexpr int kWarps = 8, kHeadTiles = SCORE_MOST_HEADS / 8;
constexpr int kAhead = Format::kBits == 8 ? 2 : 1; // tiles in flight

KERNEL_TRAITS(.op = "select_keys", .role = "score", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(SelectParams), .threads = kWarps * kWarpLanes,
              .shared_bytes = sizeof(TopShared), .blocks_per_sm = 1,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(ScoreProperties, .dtype = Format::kDtype, .head_dim = {16, SCORE_HEAD_DIM, 16},
                  .heads = {1, SCORE_MOST_HEADS}, .page_keys = {0, ATTENTION_MAX_INDEX},
                  .each_head = {0, 1}, .block = {1, SCORE_LARGEST_BLOCK}, .queries = 1)

struct Query {
  u32 operands[kHeadTiles][kSteps][2];
  float weights[kHeadTiles][2];

  DEVICE Query(const SelectParams &params, int query) {
    const int heads = params.call.queries.heads;
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const int head = 8 * tile + quad_index();
      Quarter quarter;
      quarter.load(row_address(params.call.q, query, head), head < heads, params.call.head_dim);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint2 pairs = quarter.operand(step);
        operands[tile][step][0] = pairs.x;
        operands[tile][step][1] = pairs.y;
      }
#pragma unroll
      for (int i = 0; i < 2; ++i)
        weights[tile][i] = weight_of(params, query, 8 * tile + 2 * lane_in_quad() + i);
    }
  }
};

// The quad's two keys, which are eight apart. One on a page outside the pool has a scale of NaN.
struct Tile {
  Quarter keys[2];
  float scales[2];
};

// A warp's tiles come in runs, one for each unit. Page ids are read a tile early.
class TileStream {
public:
  DEVICE TileStream(const SelectParams &params, const Sight &sight, int first_key, int run)
      : params_(params), sight_(sight), run_(run), key_(first_key) {
    look_up();
  }

  static DEVICE int after(int key, int run) {
    key += kTile;
    return key % run == 0 ? key + (int(gridDim.y) * kWarps - 1) * run : key;
  }

  DEVICE void fetch(Tile &tile) {
    const AttentionParams &call = params_.call;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const TokenPlace place = {places_[side].page,
                                divide(places_[side].token, params_.tokens_per_key)};
      const bool present = place.page < call.page_count;
      tile.keys[side].load(call.k.data + place.offset(call.k, 0), present, call.head_dim);
      tile.scales[side] = !present ? not_a_number()
                          : call.k_fine.of_tokens == nullptr
                              ? 1
                              : *reinterpret_cast<const float *>(call.k_fine.of_tokens +
                                                                 place.offset(call.k_fine, 0));
    }
    key_ = after(key_, run_);
    look_up();
  }

private:
  DEVICE void look_up() {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int key = key_ + quad_index() + 8 * side;
      const bool is_seen = key >= sight_.keys.begin && key < sight_.keys.end;
      places_[side] = look_up_token(params_.call, params_.call.k.page_table, sight_.first_entry,
                                    is_seen ? key * int(params_.tokens_per_key.value) : 0, is_seen);
    }
  }

  const SelectParams &params_;
  const Sight &sight_;
  int run_, key_;
  TokenPlace places_[2];
};

// As an MMA's result: the lane's two keys by its two heads. If heads are summed, all have the sum.
DEVICE void score_tile(float (&scores)[4], const SelectParams &params, const Query &query,
                       const Tile &tile) {
  constexpr int kTogether = 2; // chains of MMAs
  const float floor = params.has_relu ? 0 : minus_infinity();
  scores[0] = scores[1] = scores[2] = scores[3] = 0;
#pragma unroll
  for (int first = 0; first < kHeadTiles; first += kTogether) {
    if (8 * first >= params.call.queries.heads)
      break;
    float products[kTogether][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint2 upper = tile.keys[0].operand(step), lower = tile.keys[1].operand(step);
#pragma unroll
      for (int i = 0; i < kTogether; ++i)
        Operand::mma(products[i], {upper.x, lower.x, upper.y, lower.y},
                     query.operands[first + i][step]);
    }
#pragma unroll
    for (int i = 0; i < 4 * kTogether; ++i)
      scores[i % 4] = fmaf(ptx::max_or_nan(products[i / 4][i % 4], floor),
                           query.weights[first + i / 4][i % 2], scores[i % 4]);
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    float *const own = side == 0 ? scores : scores + 2;
    if (params.sums_heads)
      own[0] = own[1] = sum_over_lanes(own[0] + own[1], 1, 4);
    const float scale = tile.scales[side] * Format::upcast_unit() * Format::upcast_unit();
    own[0] *= scale;
    own[1] *= scale;
  }
}

// Keeps the best score of a block over its tiles.
class ScoreWriter {
public:
  DEVICE ScoreWriter(const SelectParams &params, const Sight &sight, float *rows)
      : params_(params), sight_(sight), rows_(rows) {}

  DEVICE void take(const float (&scores)[4], int first_key) {
    const int block = int(params_.block.value);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = first_key + quad_index() + i / 2 * 8;
      if (key < sight_.keys.begin || key >= sight_.keys.end)
        continue;
      if (block == 1)
        store(key, i % 2, scores[i]);
      best_[i % 2] = ptx::max_or_nan(best_[i % 2], scores[i]);
    }
    if (block == 1 || ((first_key + kTile) % block != 0 && first_key + kTile < sight_.keys.end))
      return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      for (int mask = 4; mask < kWarpLanes; mask *= 2)
        best_[i] = ptx::max_or_nan(best_[i], from_partner(best_[i], mask));
      if (quad_index() == 0)
        store(int(divide(first_key, params_.block)), i, best_[i]);
      best_[i] = minus_infinity();
    }
  }

private:
  DEVICE void store(int unit, int column, float score) const {
    const int list = 2 * lane_in_quad() + column;
    if (list < params_.lists)
      rows_[list * params_.scores_stride + unit] = sight_.stored(params_, unit, score);
  }

  const SelectParams &params_;
  const Sight &sight_;
  float *rows_;
  float best_[2] = {minus_infinity(), minus_infinity()};
};

DEVICE void score_keys(const SelectParams &params, const Sight &sight, int number, float *rows,
                       int warp) {
  const int run = max(int(params.block.value), kTile);
  int key = (sight.keys.begin / run + int(blockIdx.y) * kWarps + warp) * run;
  if (key >= sight.keys.end)
    return;
  TileStream stream(params, sight, key, run);
  Tile tiles[kAhead + 1];
#pragma unroll
  for (int i = 0; i < kAhead; ++i)
    stream.fetch(tiles[i]);
  const Query query(params, number);
  ScoreWriter writer(params, sight, rows);
  while (key < sight.keys.end) {
#pragma unroll
    for (int i = 0; i <= kAhead; ++i, key = TileStream::after(key, run)) {
      if (key >= sight.keys.end)
        break;
      float scores[4];
      stream.fetch(tiles[(i + kAhead) % (kAhead + 1)]);
      score_tile(scores, params, query, tiles[i]);
      writer.take(scores, key);
    }
  }
}

KERNEL_ENTRY(SelectParams, 255) {
  await_previous_kernel();
  const int warp = find_warp_index();
  float *const rows = params.scores + i64(blockIdx.x) * params.lists * params.scores_stride;
  for (int query = int(blockIdx.x); query < params.call.queries.count; query += int(gridDim.x)) {
    const Sight sight(params, query);
    if (sight.needs_scores(params))
      score_keys(params, sight, query, rows, warp);
    if (!params.selects)
      continue;
    for (int list = 0; list < params.lists; ++list) {
      ptx::sync_block();
      write_list<kWarps>(*reinterpret_cast<TopShared *>(ptx::shared_memory()), params, sight,
                         rows + list * params.scores_stride, i64(query) * params.lists + list);
    }
    ptx::sync_block();
  }
}

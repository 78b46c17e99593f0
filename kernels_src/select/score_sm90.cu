// The indexer's scores on Hopper, for single keys and summed heads. A block has a group of up to
// four adjacent queries and a share of their keys or, as in score.cu, takes group after group and
// makes their lists itself.
//
// Shared memory has each query's heads as a B operand, its weights and what it sees; warpgroup g
// stores those of query g. A warpgroup then takes 64 keys at a time as the A operand (tiles.cuh),
// and multiplies them by each query of their request in turn. Block barriers keep the queries'
// writers apart from their readers, and the scoring from the lists.
//
// It is bound by its instructions, so it takes only pages that hold whole tiles of 16 keys.
//
// A variant defines FORMAT.
#include "common/kernel.cuh"
#include "common/panels.cuh"
#include "ptx/sm90/barriers.cuh"
#include "ptx/sm90/wgmma.cuh"
#include "ptx/streaming.cuh"
#include "select/tiles.cuh"
#include "select/top.cuh"

constexpr int kQueries = SCORE_MOST_QUERIES, kWarps = 4 * kQueries,
              kHeadTiles = SCORE_MOST_HEADS / 8;
constexpr int kAhead = Format::kBits == 8 ? 2 : 1; // tiles in flight

using QueryTile = PanelTile<SCORE_MOST_HEADS, SCORE_HEAD_DIM>;
using Mma = ptx::Wgmma<SCORE_MOST_HEADS, Operand::kDtype == CUBINET_BF16>;
using Keys = u32[kSteps][4];

struct SharedStorage {
  char queries[kQueries][QueryTile::kBytes];
  float4 weights[kQueries][kHeadTiles / 2][4]; // a lane's, of two fragments
  TopShared top;
  Sight sights[kQueries];
};

KERNEL_TRAITS(.op = "select_keys", .role = "score", .backend = 90,
              .params_bytes = sizeof(SelectParams), .threads = kWarps * kWarpLanes,
              .shared_bytes = sizeof(SharedStorage) + kTileAlignment, .blocks_per_sm = 1,
              .is_dependent_launch = true)
KERNEL_PROPERTIES(ScoreProperties, .dtype = Format::kDtype, .head_dim = SCORE_HEAD_DIM,
                  .heads = {1, SCORE_MOST_HEADS}, .page_keys = {0, ATTENTION_MAX_INDEX, kTile},
                  .each_head = 0, .block = 1, .queries = kQueries)

DEVICE void make_operand(u32 (&operand)[4], const Quarter (&rows)[2], int step) {
  const uint2 upper = rows[0].operand(step), lower = rows[1].operand(step);
  operand[0] = upper.x, operand[1] = lower.x, operand[2] = upper.y, operand[3] = lower.y;
}

// A warp has 16 heads.
DEVICE void store_query(SharedStorage &shared, const SelectParams &params, int query, int warp) {
  const int first = warp % 4 * 16, own = first + 2 * lane_in_quad();
  Quarter heads[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int head = first + quad_index() + 8 * side;
    heads[side].load(row_address(params.call.q, query, head), head < params.call.queries.heads,
                     SCORE_HEAD_DIM);
  }
  const float4 weights = {weight_of(params, query, own), weight_of(params, query, own + 1),
                          weight_of(params, query, own + 8), weight_of(params, query, own + 9)};
  const Sight sight(params, query);
  if (quad_index() == 0)
    shared.weights[warp / 4][warp % 4][lane_in_quad()] = weights;
  if (threadIdx.x % kWarpgroupThreads == 0)
    shared.sights[warp / 4] = sight;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    u32 operand[4];
    make_operand(operand, heads, step);
    ptx::stmatrix(
        QueryTile::slab(ptx::shared_address(shared.queries[warp / 4]), first, 16 * step, true),
        operand);
  }
  ptx::fence_proxy_async();
}

// The quad's two keys, which are eight apart, and the scale of the one that the lane stores.
struct Tile {
  Quarter keys[2] = {};
  u32 scale;
};

// A warp's tiles. Page ids are read a tile early, and keys past the end repeat the last.
class TileStream {
public:
  DEVICE TileStream(const SelectParams &params, const Sight &sight, int first_key)
      : params_(params), first_entry_(i64(from_lane(u64(sight.first_entry), 0))),
        end_(from_lane(sight.keys.end, 0)), key_(first_key) {
    look_up();
  }

  static DEVICE int stride() { return int(gridDim.y) * kWarps * kTile; }

  // A page outside the pool gives a scale of NaN.
  DEVICE void fetch(Tile &tile) {
    const AttentionParams &call = params_.call;
    const TokenPlace place = {place_.page, divide(place_.token, params_.tokens_per_key)};
    const bool present = place.page < call.page_count;
    const char *first = call.k.data + place.offset(call.k, 0) + u32(16 * lane_in_quad());
    const auto row = [&](int side) { return u32(min(quad_index() + 8 * side, end_ - 1 - key_)); };
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i)
      ptx::load_once(tile.keys[i / kChunks].chunks[i % kChunks],
                     first + row(i / kChunks) * u64(call.k.token_stride) + i64(i % kChunks) * 64,
                     present);
    const TokenPlace own = {place.page, place.token + row(lane_index() % 2)};
    tile.scale = __float_as_uint(present ? 1 : not_a_number());
    ptx::load_ahead(
        tile.scale,
        reinterpret_cast<const u32 *>(call.k_fine.of_tokens + own.offset(call.k_fine, 0)),
        present && call.k_fine.of_tokens != nullptr);
    key_ += stride();
    look_up();
  }

private:
  DEVICE void look_up() {
    place_ = look_up_token(params_.call, params_.call.k.page_table, first_entry_,
                           key_ < end_ ? key_ * int(params_.tokens_per_key.value) : 0, key_ < end_);
  }

  const SelectParams &params_;
  i64 first_entry_;
  int end_, key_;
  TokenPlace place_;
};

// The even lanes of a quad get the sum for its first key, and the odd ones for its second.
DEVICE float score_tile(float (&products)[kHeadTiles][4], const SharedStorage &shared, int query,
                        const Keys &keys, float floor) {
  const u64 heads = ptx::wgmma_descriptor(ptx::shared_address(shared.queries[query]), 16);
  float sums[4] = {};
  ptx::wgmma_fence();
  Mma::start<false>(products, keys[0], heads);
#pragma unroll
  for (int step = 1; step < kSteps; ++step)
    Mma::start<true>(products, keys[step], heads + QueryTile::to_channels(16 * step));
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>(products);
#pragma unroll
  for (int f = 0; f < kHeadTiles; f += 2) {
    const float4 own = shared.weights[query][f / 2][lane_in_quad()];
    const float weights[] = {own.x, own.y, own.z, own.w};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sums[i % 4] = fmaf(ptx::max_or_nan(products[f + i / 4][i % 4], floor),
                         weights[i / 4 * 2 + i % 2], sums[i % 4]);
  }
  const bool is_odd = lane_index() % 2 != 0;
  const float first = sums[0] + sums[1], second = sums[2] + sums[3];
  const float half = (is_odd ? second : first) + from_partner(is_odd ? first : second, 1);
  return half + from_partner(half, 2);
}

// For adjacent queries of one request, of which the last sees all that the others do.
DEVICE void score_keys(const SharedStorage &shared, const SelectParams &params, Span queries,
                       float *rows, int warp) {
  const Sight &widest = shared.sights[queries.end - 1];
  const int begin = widest.keys.begin, end = from_lane(widest.keys.end, 0) + warp % 4 * kTile;
  const float floor = params.has_relu ? 0 : minus_infinity();
  int key = from_lane(begin / kTile + int(blockIdx.y) * kWarps + warp, 0) * kTile;
  TileStream stream(params, widest, key);
  float products[kHeadTiles][4] = {};
  Tile tiles[kAhead];
#pragma unroll
  for (Tile &tile : tiles)
    stream.fetch(tile);
  while (key < end) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i, key += TileStream::stride()) {
      if (key >= end)
        break;
      Keys keys;
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        make_operand(keys[step], tiles[i].keys, step);
      ptx::pin(keys);
      const int own = key + quad_index() + lane_index() % 2 * 8;
      const float scale = __uint_as_float(tiles[i].scale);
      stream.fetch(tiles[i]);
      NOT_UNROLLED
      for (int query = queries.begin; query < queries.end; ++query) {
        const float score = scale * score_tile(products, shared, query, keys, floor);
        const Sight &sight = shared.sights[query];
        if (lane_in_quad() < 2 && own >= begin && own < sight.keys.end)
          rows[query * params.scores_stride + own] = sight.stored(params, own, score);
      }
    }
  }
}

DEVICE bool goes_on(const Sight &sight, const Sight &next) {
  return next.first_entry == sight.first_entry && next.keys.begin == sight.keys.begin &&
         next.keys.end >= sight.keys.end;
}

KERNEL_ENTRY(SelectParams, 128) {
  auto &shared = aligned_for_wgmma<SharedStorage>();
  await_previous_kernel();
  const int warp = find_warp_index(), group = params.group, total = params.call.queries.count;
  float *const rows = params.scores + i64(blockIdx.x) * group * params.scores_stride;
  NOT_UNROLLED
  for (int first = int(blockIdx.x) * group; first < total; first += int(gridDim.x) * group) {
    const int count = min(group, total - first);
    if (warp / 4 < count)
      store_query(shared, params, first + warp / 4, warp);
    ptx::sync_block();
    NOT_UNROLLED
    for (Span run = {0, 1}; run.begin < count; run = {run.end, run.end + 1}) {
      if (!from_lane(int(shared.sights[run.begin].needs_scores(params)), 0))
        continue;
      while (run.end < count &&
             from_lane(int(goes_on(shared.sights[run.end - 1], shared.sights[run.end])), 0))
        ++run.end;
      score_keys(shared, params, run, rows, warp);
    }
    if (!params.selects)
      return;
    NOT_UNROLLED
    for (int query = 0; query < count; ++query) {
      ptx::sync_block();
      write_list<kWarps>(shared.top, params, shared.sights[query],
                         rows + query * params.scores_stride, first + query);
    }
    ptx::sync_block();
  }
}

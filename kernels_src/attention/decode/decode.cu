// Decode attention on tensor cores: one or a few queries a request.
//
// A block serves up to TILE_ROWS rows of one KV head, over one share of the batch (schedule.cuh).
// In each step, warp w takes the step's w-th tile of 16 tokens. The MMAs are transposed
// (operands.cuh), so tokens and channels fill the 16-row side of the matrix instruction and the
// rows are padded only to columns of 8.
//
// Shared memory holds a ring of kStages tiles for each warp, then each warp's softmax statistics. A
// ring is private, so the main loop has no block barrier, and it runs on into the next request.
// Each lane waits for its own copies, and a warp barrier then publishes the tile; another, after
// the products, frees it. They also order the ring's row addresses, ALiBi and int4's offsets.
// At the end of a split every warp lays its sums in the tile that it has just used up. One block
// barrier publishes them, and a second keeps the ring from refilling that tile while it is read.
// Where queries are refined (scales.cuh), the first warp stores their rests, and a third publishes
// those. The combining kernel waits for this whole grid before it reads the workspace.
//
// Pages that requests share are read before all that, in a pass of their own (prefixes.cuh).
//
// With so few warps on an SM, each instruction takes about three cycles, and both a short call and
// a quantised cache are bound by their number.
//
// A variant defines QUERY_FORMAT, CACHE_FORMAT, TILE_ROWS and HEAD_DIM, to which it pads.
#include "attention/decode/prefixes.cuh"
#include "attention/strays.cuh"
#include "attention/traits.cuh"
#include "attention/tree.cuh"

namespace {

constexpr int kColumns = kOwnColumns;

// Spare rows repeat the last, and their results are dropped.
DEVICE int row_or_last(const RowGroup &rows, int row) {
  return max(rows.first + min(row, rows.count - 1), 0);
}

DEVICE void load_queries(Queries<kColumns> &queries, const AttentionParams &params, int request) {
  const Span tokens = locate_queries(&params, request);
  const RowGroup rows = find_rows(params, tokens.end - tokens.begin);
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    const int own = column * kColumnRows + quad_index();
    const int row =
        params.has_options ? row_or_last(rows, own) : rows.first + min(own, rows.count - 1);
    const int token = params.has_options
                          ? min(tokens.begin + query_of_row(params, row), params.queries.count - 1)
                          : request;
    queries.rows[column].load(row_address(params.q, token, head_of_row(params, rows.kv_head, row)),
                              params.head_dim);
  }
}

DEVICE int query_of_lane(const AttentionParams &params, const Request &request) {
  return query_of_row(params, row_or_last(find_rows(params, request.queries), lane_index()));
}

// Lane r works it out for row r.
DEVICE void prepare_alibi(Alibi *rows, const AttentionParams &params, const Request &request) {
  const int row = row_or_last(find_rows(params, request.queries), lane_index());
  if (lane_index() < TILE_ROWS)
    rows[lane_index()] = {
        slope_of(params, request.index, head_of_row(params, int(blockIdx.y), row)),
        alibi_anchor(params, request, query_of_row(params, row))};
}

// Lane r works out what a tree does to the positions of row r's keys.
DEVICE void shift_by_tree(float (&scores)[kColumns][4], const AttentionParams &params,
                          const Request &request, const Alibi *alibi, int keys_left) {
  const TreeShift own = tree_shift(TreeRow(params, request, query_of_lane(params, request)),
                                   request.keys.end - keys_left);
#pragma unroll
  for (int i = 0; i < 4 * kColumns; ++i) {
    const int row = i / 4 * kColumnRows + 2 * lane_in_quad() + i % 2;
    const TreeShift shift = {from_lane(own.of_first, row), ptx::shuffle(own.hidden, row)};
    scores[i / 4][i % 4] = fmaf(alibi[row].slope, float(shift.of_key(quad_index() + i % 4 / 2 * 8)),
                                scores[i / 4][i % 4]);
  }
}

// Token scales, the soft cap and ALiBi. `keys_left` counts from the tile's first key.
DEVICE void shape_scores(float (&scores)[kColumns][4], const AttentionParams &params,
                         const Request &request, const TokenScales &scales, const Alibi *alibi,
                         int keys_left) {
  scale_and_cap(scores, params, scales);
  if (!has_alibi(params))
    return;
  if (params.queries.tree_mask != nullptr)
    shift_by_tree(scores, params, request, alibi, keys_left);
#pragma unroll
  for (int i = 0; i < 4 * kColumns; ++i) {
    const Alibi row = alibi[i / 4 * kColumnRows + 2 * lane_in_quad() + i % 2];
    const int key = request.keys.end - keys_left + quad_index() + i % 4 / 2 * 8;
    scores[i / 4][i % 4] = fmaf(-row.slope, fabsf(float(key - row.anchor)), scores[i / 4][i % 4]);
  }
}

// Lane r works out which of the tile's keys row r sees.
DEVICE void mask_scores(float (&scores)[kColumns][4], const AttentionParams &params,
                        const Request &request, int keys_left) {
  u32 bits = 0;
  if (params.has_options) {
    const int query = query_of_lane(params, request), key = request.keys.end - keys_left;
    bits = bits_of(keys_of_query(params, request, query), key);
    if (params.queries.tree_mask != nullptr)
      bits &= TreeRow(params, request, query).bits_from(key);
  }
#pragma unroll
  for (int i = 0; i < 4 * kColumns; ++i) {
    const int key = quad_index() + i % 4 / 2 * 8;
    const int row = i / 4 * kColumnRows + 2 * lane_in_quad() + i % 2;
    const bool seen =
        params.has_options ? (ptx::shuffle(bits, row) >> key & 1) != 0 : key < keys_left;
    scores[i / 4][i % 4] = seen ? scores[i / 4][i % 4] : minus_infinity();
  }
}

// The values of keys_left at which a tile needs no mask, both ends included.
DEVICE Span unmasked_tiles(const AttentionParams &params, const Request &request) {
  if (!params.has_options)
    return {kTileTokens, ATTENTION_MAX_INDEX};
  const Span keys = unmasked_keys(params, request, 0, request.queries - 1);
  return {request.keys.end - max(keys.end, 0) + kTileTokens, request.keys.end - keys.begin};
}

// Where a warp lays one sum for the others. As in a tile, the channel comes in a part that depends
// on the lane and a constant one. The swizzle spreads a quad's rows over the banks.
DEVICE float *published_value(SharedStorage &shared, int warp, int stage, int row, int lane_channel,
                              int channel) {
  void *sums = kNibbles ? static_cast<void *>(shared.sums[warp]) : shared.rings[warp].tiles[stage];
  const int place = row * kHeadDim + (lane_channel ^ row / 2 * 8 ^ (channel & 24));
  return static_cast<float *>(sums) + place + (channel & ~24);
}

DEVICE void publish_column(SharedStorage &shared, int warp, int stage, const Softmax &softmax,
                           bool token_scales, const float (&values)[kFragments][4], int steps) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = in_place(2 * lane_in_quad() + side, steps);
    const float sum = softmax.total(side, token_scales);
    if (quad_index() == 0)
      shared.stats[warp][row] = {softmax.base[side], sum};
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
#pragma unroll
      for (int upper = 0; upper < 2; ++upper)
        *published_value(shared, warp, stage, row, 16 / Cache::kBits * quad_index(),
                         value_channel<Cache::kBits>(i, upper)) = values[i][2 * upper + side];
  }
}

DEVICE Partial merge_warps(SharedStorage &shared, int stage, int row, int channel) {
  Partial parts[kWarps];
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const float2 stats = shared.stats[warp][row];
    const float *values = published_value(shared, warp, stage, row, channel, 0);
    parts[warp] = {stats.x, stats.y, *reinterpret_cast<const float4 *>(values)};
  }
  return merge(parts);
}

// Merges the warps' sums into the output or, for a part of a request, into the workspace.
DEVICE void finish_split(const AttentionParams &params, SharedStorage &shared, int warp, int stage,
                         const Accumulator<kColumns> &sums, const Split &split, float value_scale) {
  constexpr u32 kCellsPerRow = kHeadDim / 4;
  const RowGroup rows = find_rows(params, split.request.queries);
  const bool is_whole = split.steps == split.request_steps;
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    publish_column(shared, warp, stage, sums.softmax[column],
                   has_token_scales(params, params.v_fine), sums.values[column], split.steps);
    const int first_partial = params.sharing.is_in_use && is_whole
                                  ? suffix_row(params, split.index) + rows.first
                                  : first_row_in(params, slot_of(params, split), rows);
    const int cells = min(rows.count - column * kColumnRows, kColumnRows) * int(kCellsPerRow);
    ptx::sync_block();
#pragma unroll 1
    for (int cell = int(threadIdx.x); cell < cells; cell += kThreads) {
      const int own = int(u32(cell) / kCellsPerRow), channel = int(u32(cell) % kCellsPerRow * 4);
      const int row = column * kColumnRows + own;
      Partial total = merge_warps(shared, stage, own, channel);
      if (channel >= params.head_dim_v)
        continue;
      if (expects_channel_scales<Cache>(params))
        total.values = scale_channels(params, rows.kv_head, channel, total.sum, total.values);
      total.values = times(total.values, value_scale);
      if (is_whole && !has_prefix(params, split.request))
        ResultCell(params, locate_result(params, split.request, rows, row), channel).store(total);
      else
        PartialCell(params, first_partial + row, channel).store(total);
    }
    ptx::sync_block();
  }
}

DEVICE void attend_share(const AttentionParams &params, Carries &carries) {
  const int warp = find_warp_index();
  const Share share = find_own_splits(params);
  if (share.steps <= 0)
    return;

  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  auto &ring = shared.rings[warp];
  const int kv_head = int(blockIdx.y);
  TileStream<Cache, kHeadDim, kStages, kStepTokens, SplitWalker> stream(
      params, ring, {params, share}, kv_head, warp);
  const float key_scale = kQuantised ? head_scale(params.k_scales, kv_head) : 1.0f;
  const float value_scale = kQuantised ? head_scale(params.v_scales, kv_head) : 1.0f;
  const bool refines = refines_queries<Cache>(params);
  Queries<kColumns> queries;
  load_queries(queries, params, share.request);
  int free_stage = 0;
#pragma unroll 1
  for (; free_stage < kStages - 1; ++free_stage) {
    stream.fetch(free_stage);
    ptx::sync_warp();
  }
  auto &offsets = shared.offsets[kNibbles ? warp : 0];
  if (kNibbles)
    offsets.fill(params, kv_head);

  for (SplitWalker splits(params, share); !splits.done();) {
    const Split split = splits.next(params);
    if (has_alibi(params))
      prepare_alibi(shared.alibi[warp], params, split.request);
    const float score_scale = score_scale_of(params, split.request.index, kv_head) * key_scale *
                              (kNibbles ? 1 / format::int4::kSubnormal : Cache::upcast_unit());
    if (refines)
      prepare_queries<kQuantised>(queries, shared, params, score_scale);
    else
      prepare_queries<false>(queries, shared, params, score_scale);
    const Span keys = split.request.keys, unmasked = unmasked_tiles(params, split.request);
    int keys_left = keys.end - keys.begin - split.first_step * kStepTokens - warp * kTileTokens;
    Accumulator<kColumns> sums;
    spoil(sums, split.request.lost_keys != 0);
    take_steps<kTileTokens>(sums, carries, u32(split.steps), [&] {
      stream.fetch(free_stage);
      free_stage = free_stage + 1 == kStages ? 0 : free_stage + 1;
      ptx::cp_async_wait<kStages - 1>();
      ptx::sync_warp();
      if (keys_left > 0) {
        const SharedAddress tile = ptx::shared_address(ring.tiles[free_stage]);
        float scores[kColumns][4];
        if (refines)
          score_tile<kQuantised>(scores, tile, queries, shared);
        else
          score_tile<false>(scores, tile, queries, shared);
        const float *scales = ring.scales[free_stage];
        if (params.has_options)
          shape_scores(scores, params, split.request,
                       read_scales(has_token_scales(params, params.k_fine), scales),
                       shared.alibi[warp], keys_left);
        if (keys_left < unmasked.begin || (params.has_options && keys_left > unmasked.end))
          mask_scores(scores, params, split.request, keys_left);
        accumulate_tile(sums, tile, offsets, scores,
                        read_scales(has_token_scales(params, params.v_fine), scales + kTileTokens));
      }
      ptx::sync_warp();
      keys_left -= kStepTokens;
    });
    spoil(sums, stream.take_loss());

    if (!splits.done())
      load_queries(queries, params, splits.index());
    finish_split(params, shared, warp, free_stage, sums, split, value_scale * Cache::upcast_unit());
  }
  // The zeros of the tiles after the last may still be on their way.
  ptx::cp_async_wait<0>();
}

DEVICE bool may_share(const AttentionParams &params) {
  return kSharesPages && params.sharers > 0 && may_share_pages(params, kWarps);
}

// A call without options comes here only if it may share pages.
DEVICE void attend_with_options(const AttentionParams &params, Carries &carries) {
  constexpr bool kHasCommonCopy =
      !kNibbles && kColumns * kHeadDim <= 256; // wider tiles would spill more
  const AttentionParams known = knowing_options(params, true);
  const bool looks = kSharesPages && (params.has_options == NO_OPTIONS || may_share(known));
  const int obstacles = (params.has_options ^ COMMON_OPTIONS) | int(looks) | int(!kHasCommonCopy);
  if (LAID_LAST(obstacles > 0))
    attend_share(knowing_prefixes(known, looks && attend_prefixes(params, carries)), carries);
  else
    attend_share(knowing_common_options(params), carries);
}

} // namespace

KERNEL_TRAITS(.op = "attention", .role = "decode", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(AttentionParams), .threads = kThreads,
              .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = kBlocksPerSm,
              .is_dependent_launch = ptx::kHasDependentLaunch, .local_bytes = sizeof(Carries))
ATTENTION_PROPERTIES(kHeadDim, kHeadDim, DECODE_MOST_ROWS, CUBINET_SCALE_PER_TOKEN, TILE_ROWS,
                     kPrefixRows)

KERNEL_ENTRY(AttentionParams, kRegisters) {
  await_previous_kernel();
  Carries carries;
  // In just this form the compiler lays the plain path first, which saves short calls 0.15 us.
  if (params.has_options > NO_OPTIONS || may_share(knowing_options(params, false)))
    attend_with_options(params, carries);
  else
    attend_share(knowing_options(params, false), carries);
  if (threadIdx.x < kWarpLanes)
    fill_stray_rows(params);
}

// Prefill attention for Hopper, over a 16-bit cache or a quantised one.
//
// One block on each SM takes items of 128 rows from the schedule (items.cuh). Its first warpgroup
// only loads: it finds the next item, and keeps rings of Q, K and V tiles full (feed.cuh), across
// items too. It copies row by row, so that every page size and layout takes the same path and
// nothing past a request's end is touched. It upcasts codes on their way.
//
// The other two warpgroups own 64 rows each. Each starts S = Q K' for one step together with O += P
// V for the step before, and then does its softmax (optimistic.cuh). They start their MMAs in turns
// (ping-pong), so the tensor cores work for one while the other is at its softmax.
//
// Over 320 channels, a group's registers hold only half of the sums. Items then have 64 rows, both
// groups score them all, and each takes half of V.
//
// Each ring has a `full` mbarrier for each stage, on which every loading thread arrives once its
// copies have landed or its stores are made, and an `empty` one, on which every consumer thread
// arrives. Tiles are written in the generic proxy and read by wgmma in the async proxy, so each
// consumer has a proxy fence between its wait for `full` and its MMAs; that covers queries that it
// has converted in place too. It releases a tile only after waiting for the MMAs that read it. An
// item's description is free when all three groups are done with it.
//
// A variant defines QUERY_FORMAT, CACHE_FORMAT, and HEAD_DIM and HEAD_DIM_V, to which it pads.
// One with FINE_SCALES serves int4, and scales of channels and of tokens (fine_scales.cuh).
#include "attention/append/feed.cuh"
#include "attention/append/fine_scales.cuh"
#include "attention/append/optimistic.cuh"
#include "attention/strays.cuh"
#include "attention/traits.cuh"
#include "ptx/sm90/wgmma.cuh"

namespace {

using Query = format::QUERY_FORMAT;
using Cache = format::CACHE_FORMAT;
using Operand = Cache::Operand;

constexpr bool kQuantised = Cache::kBits < 16;
constexpr bool kSharesRows = HEAD_DIM_V > 320;
constexpr int kGroupRows = 64;
constexpr int kTileRows = kSharesRows ? kGroupRows : 2 * kGroupRows;
constexpr int kGroupChannels = kSharesRows ? HEAD_DIM_V / 2 : HEAD_DIM_V;
constexpr int kStepTokens = HEAD_DIM_V > 256 ? 32 : HEAD_DIM_V > 128 ? 64 : 128;

// Queries in registers spare shared memory some traffic and free their tile at once. With 128
// channels that causes spills outside the loop, and pays only where upcasting adds to the traffic.
constexpr bool kHoldsQueries = HEAD_DIM <= (kQuantised ? 128 : 96);

constexpr int kItemStages = 2;
constexpr bool kTokenScales = kFineScales && Cache::kBits == 8, kNibbles = Cache::kBits == 4;

// As far as shared memory allows.
constexpr int kAhead = !kQuantised ? 0 : HEAD_DIM > 128 || kTokenScales ? 1 : 2;

constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;
constexpr int kRegisters = (kProducerRegisters + 2 * kConsumerRegisters) / 3;

static_assert(kGroupChannels <= 256 || kGroupChannels == 320);
static_assert(!kFineScales || (kHoldsQueries && kStepTokens == kWarpgroupThreads));
static_assert(!kSharesRows || HEAD_DIM == HEAD_DIM_V, "the groups convert half of Q each");

using QueryTile = PanelTile<kTileRows, HEAD_DIM>;
using KeyFeed = Feed<Cache, kStepTokens, HEAD_DIM, kAhead>;
using ValueFeed = Feed<Cache, kStepTokens, HEAD_DIM_V, kAhead>;
using KeyTile = KeyFeed::Tile;
using ValueTile = ValueFeed::Tile;

// With one tile of queries, an item's first loads would wait for the last scores of the one before.
constexpr int kQueryStages =
    !kHoldsQueries && 2ULL * QueryTile::kBytes + sizeof(KeyFeed) + sizeof(ValueFeed) <= 224 << 10
        ? 2
        : 1;

using ScoreMma = ptx::Wgmma<kStepTokens, Operand::kDtype == CUBINET_BF16>;

// An MMA has at most 256 columns, so wider sums take two.
constexpr int kFirstChannels = kGroupChannels > 256 ? 192 : kGroupChannels;
template <int kChannels>
using OutputMma = ptx::Wgmma<kChannels, Operand::kDtype == CUBINET_BF16>;

using Scales = StepScales<kStepTokens>;
using ConsumerCarry = RowCarry<kGroupChannels / 8, false>;

struct SharedStorage {
  char queries[kQueryStages][QueryTile::kBytes];
  KeyFeed keys;
  ValueFeed values;
  alignas(Scales) char scales[kTokenScales ? sizeof(Scales) * 2 * kFeedStages : 1];
  uint4 value_offsets[kNibbles ? 4 : 1][kNibbles ? HEAD_DIM_V / 8 : 1]; // for each loading warp
  Item items[kItemStages];
  PipelineBarriers<kItemStages> item_barriers;
  PipelineBarriers<kQueryStages> query_barriers;
  PipelineBarriers<kFeedStages> key_barriers, value_barriers;
};

struct Pipelines {
  Pipeline<kItemStages> items;
  Pipeline<kQueryStages> queries;
  Pipeline<kFeedStages> keys, values;

  DEVICE explicit Pipelines(const SharedStorage &shared)
      : items(shared.item_barriers), queries(shared.query_barriers), keys(shared.key_barriers),
        values(shared.value_barriers) {}
};

DEVICE bool has_token_scales(const AttentionParams &params) {
  return kTokenScales && (params.k_fine.of_tokens != nullptr || params.v_fine.of_tokens != nullptr);
}

// The producer warpgroup

// A thread has one token of each step.
class ScaleFeed {
public:
  DEVICE ScaleFeed(const AttentionParams &params, const Item &item)
      : keys_(params, params.k, params.k_fine, item, int(threadIdx.x)),
        values_(params, params.v, params.v_fine, item, int(threadIdx.x)) {}

  // Before the step's keys.
  DEVICE void feed(SharedStorage &shared, const Pipeline<kFeedStages> &keys, int step, int steps) {
    const float of_key = keys_.next(), of_value = values_.next();
    if (u32(step) >= u32(steps))
      return;
    keys.await_space();
    reinterpret_cast<Scales *>(shared.scales)[keys.double_stage()].store(int(threadIdx.x), of_key,
                                                                         of_value);
  }

private:
  ScaleStream<kStepTokens> keys_, values_;
};

DEVICE const uint4 *store_value_offsets(const AttentionParams &params, SharedStorage &shared,
                                        const Item &item, int warp) {
  ptx::sync_warp();
  if (lane_index() < HEAD_DIM_V / 8)
    shared.value_offsets[warp][lane_index()] = value_offsets(params, item.kv_head, lane_index());
  ptx::sync_warp();
  return shared.value_offsets[warp];
}

DEVICE void load_items(const AttentionParams &params, SharedStorage &shared, int warp) {
  Pipelines pipelines(shared);
  ScheduleReader schedule(params);
  const Schedule totals = schedule.totals();
  for (int number = int(blockIdx.x);; pipelines.items.release()) {
    Item &item = shared.items[pipelines.items.stage()];
    if (warp == 0) {
      const Item found = schedule.item(totals, from_lane(number, 0));
      pipelines.items.await_space();
      if (lane_index() == 0) {
        item = found;
        pipelines.items.publish();
      }
    }
    pipelines.items.await_data();
    const int steps = from_lane(item.steps, 0);
    if (steps == 0)
      break;

    TokenCursor<kStepTokens> keys(params, params.k, item, KeyTile::source_row(warp));
    TokenCursor<kStepTokens> values(params, params.v, item, ValueTile::source_row(warp));
    ScaleFeed scales(params, item);
    pipelines.queries.await_space();
    copy_queries<QueryTile>(params, item,
                            ptx::shared_address(shared.queries[pipelines.queries.stage()]), warp);
    pipelines.queries.publish_copies();
    const uint4 *offsets = kNibbles ? store_value_offsets(params, shared, item, warp) : nullptr;
#pragma unroll 1
    for (int step = -kAhead; step <= steps; ++step) {
      if (has_token_scales(params))
        scales.feed(shared, pipelines.keys, step, steps);
      shared.keys.feed(pipelines.keys, keys, step, steps, warp, params.head_dim);
      if (step == steps && warp == 0)
        number = schedule.take_ticket(number);
      shared.values.feed(pipelines.values, values, step - 1, steps, warp, params.head_dim_v,
                         offsets);
    }
  }
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
}

// The consumer warpgroups

// Hardware barrier 1 + g opens when it is group g's turn to start MMAs. 3 + g is that of the warps
// that have its rows.
DEVICE void await_turn(int group) {
  ptx::bar_sync<2 * kWarpgroupThreads>(1 + group);
}

DEVICE void end_turn(int group) {
  ptx::bar_arrive<2 * kWarpgroupThreads>(2 - group);
}

// One warp's part of an item.
class Consumer {
public:
  DEVICE Consumer(const AttentionParams &params, const SharedStorage &shared, Pipelines &pipelines,
                  const Item &item, int warp)
      : params_(params), shared_(shared), pipelines_(pipelines), item_(item), warp_(warp),
        key_(item.keys.begin), unmasked_(item.unmasked) {}

  DEVICE void run(int steps, bool takes_turns) {
    ConsumerCarry carry;
    take_queries();
#pragma unroll 1
    while (true) {
      run_stretch(steps, takes_turns);
      if (steps == 0)
        break;
      carry.set_aside(softmax_, sums_, unit(), stretches_before(item_, key_) == 1);
    }
    if (stretches_before(item_, key_ - kStepTokens) != 0)
      carry.add_to(softmax_, sums_, unit());
    store_rows<Query, Cache>(params_, item_, first_row(), softmax_, unit(), sums_, first_channel());
  }

private:
  using Scale = QueryScale<Query, Cache>;

  // Counts `steps` down, as far as the stretch goes.
  DEVICE void run_stretch(int &steps, bool takes_turns) {
    pipelines_.keys.await_data();
    ptx::fence_proxy_async();
    start_scores();
    finish_scores<0>();
    if (has_token_scales(params_)) {
      softmax_.weigh(scores_, unit());
      make_scaled_weights();
    } else {
      softmax_.prepare(scores_, unit());
      softmax_.make_weights(weights_, scores_, unit(), true);
    }
#pragma unroll 1
    while (--steps != 0 && !opens_stretch<kStepTokens>(key_)) {
      pipelines_.keys.await_data();
      pipelines_.values.await_data();
      ptx::fence_proxy_async();
      if (takes_turns)
        await_turn(warp_ / 4);
      start_scores();
      start_sums();
      if (takes_turns)
        end_turn(warp_ / 4);
      weigh_step(finish_scores<1>());
    }
    if ((!kHoldsQueries || refines()) && steps == 0)
      pipelines_.queries.release();
    pipelines_.values.await_data();
    ptx::fence_proxy_async();
    start_sums();
    finish_sums();
  }

  // The weights wait for the MMAs that read the last ones; making them earlier, in other registers,
  // is slower. In a chunk-invariant call a row's bits must not depend on the rest of its warp, so
  // no step is optimistic.
  DEVICE void weigh_step(bool is_masked) {
    if (has_token_scales(params_))
      return weigh_scaled_step();
    bool is_prepared = is_masked || !softmax_.is_calm() || params_.append.step_mask != 0;
    if (is_prepared)
      softmax_.prepare(scores_, unit());
    finish_sums();
#pragma unroll 1
    for (; !softmax_.make_weights(weights_, scores_, unit(), is_prepared); is_prepared = true)
      softmax_.prepare(scores_, unit());
    if (is_prepared && softmax_.has_moved())
      softmax_.rescale(sums_);
  }

  // Lifted scores say nothing of the sums of the weights, so no step is optimistic.
  DEVICE void weigh_scaled_step() {
    softmax_.weigh(scores_, unit());
    finish_sums();
    make_scaled_weights();
    if (softmax_.has_moved())
      softmax_.rescale(sums_);
  }

  DEVICE const Scales &scales() const {
    return reinterpret_cast<const Scales *>(shared_.scales)[scale_stage_];
  }

  DEVICE void make_scaled_weights() {
    scales().make_weights(weights_, softmax_.sum, scores_);
  }

  // Then the tile of queries keeps what their fragments lack.
  DEVICE bool refines() const {
    return kFineScales && refines_queries<Cache>(params_);
  }

  DEVICE bool has_offsets() const {
    return kNibbles && params_.k_fine.zero_points != nullptr;
  }

  DEVICE int first_row() const {
    return 16 * (kSharesRows ? warp_ % 4 : warp_);
  }
  DEVICE int first_channel() const {
    return kSharesRows ? warp_ / 4 * kGroupChannels : 0;
  }

  template <class Tile>
  DEVICE int to_own_channels() const {
    return first_channel() / kPanelChannels * Tile::kPanelBytes;
  }

  DEVICE void sync_rows() const {
    ptx::bar_sync<(kSharesRows ? 2 : 1) * kWarpgroupThreads>(3 + (kSharesRows ? 0 : warp_ / 4));
  }

  DEVICE Units unit() const {
    if (kQuantised)
      return has_token_scales(params_) ? 1.0f : scale_.units();
    return params_.append.shapes_scores ? 1.0f : params_.score_scale;
  }

  DEVICE SharedAddress query_rows(int first) const {
    return ptx::shared_address(shared_.queries[pipelines_.queries.stage()]) + first * 128;
  }

  DEVICE SharedAddress query_fragment(int i) const {
    return QueryTile::slab(query_rows(first_row()), 0, 16 * i, true);
  }

  DEVICE void take_queries() {
    pipelines_.queries.await_data();
    if constexpr (kHoldsQueries) {
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 16; ++i)
        ptx::ldmatrix(queries_[i], query_fragment(i));
      if (!refines())
        pipelines_.queries.release();
    }
    if (refines() || has_offsets())
      fold_held_queries();
    else if constexpr (Scale::kConverts && kHoldsQueries)
      narrow_held_queries();
    else if constexpr (Scale::kConverts)
      narrow_query_tile();
    else if constexpr (kQuantised)
      scale_.settle(params_, item_);
    if constexpr (kQuantised)
      scale_.defer(!params_.append.shapes_scores);
  }

  DEVICE void fold_held_queries() {
    if constexpr (kFineScales)
      fold_channels(queries_, offsets_, scale_, params_, item_, [&](const u32(&rest)[4], int i) {
        if (refines())
          ptx::stmatrix(query_fragment(i), rest);
      });
    sync_rows();
  }

  DEVICE void narrow_held_queries() {
#pragma unroll
    for (const auto &fragment : queries_)
      scale_.measure(fragment);
    scale_.settle(params_, item_);
#pragma unroll
    for (auto &fragment : queries_)
      scale_.convert(fragment);
  }

  // Groups that share rows both measure all channels, before each converts its own.
  DEVICE void narrow_query_tile() {
    u32 fragment[4];
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 16; ++i) {
      ptx::ldmatrix(fragment, query_fragment(i));
      scale_.measure(fragment);
    }
    scale_.settle(params_, item_);
    if (kSharesRows)
      sync_rows();
#pragma unroll
    for (int i = 0; i < (kSharesRows ? kGroupChannels : HEAD_DIM) / 16; ++i) {
      const SharedAddress own = query_fragment(i) + to_own_channels<QueryTile>();
      ptx::ldmatrix(fragment, own);
      scale_.convert(fragment);
      ptx::stmatrix(own, fragment);
    }
    sync_rows();
  }

  template <bool kAdds>
  DEVICE void start_score_mma(u64 queries, u64 keys, int channel) {
    if constexpr (kHoldsQueries)
      ScoreMma::start<kAdds>(scores_, queries_[channel / 16], keys + KeyTile::to_channels(channel));
    else
      ScoreMma::start<kAdds>(scores_, queries + QueryTile::to_channels(channel),
                             keys + KeyTile::to_channels(channel));
  }

  DEVICE void start_scores() {
    const u64 queries =
        ptx::wgmma_descriptor(query_rows(kSharesRows ? 0 : warp_ / 4 * kGroupRows), 16);
    const u64 keys =
        ptx::wgmma_descriptor(ptx::shared_address(shared_.keys.tiles[pipelines_.keys.stage()]), 16);
    ptx::wgmma_fence();
    start_score_mma<false>(queries, keys, 0);
#pragma unroll
    for (int channel = 16; channel < HEAD_DIM; channel += 16)
      start_score_mma<true>(queries, keys, channel);
    if (refines())
#pragma unroll
      for (int channel = 0; channel < HEAD_DIM; channel += 16)
        ScoreMma::start<true>(scores_, queries + QueryTile::to_channels(channel),
                              keys + KeyTile::to_channels(channel));
    ptx::wgmma_commit();
  }

  // Returns whether a mask was applied.
  template <int kPending>
  DEVICE bool finish_scores() {
    ptx::wgmma_wait<kPending>(scores_);
    scale_stage_ = pipelines_.keys.double_stage();
    pipelines_.keys.release();
    if (has_offsets())
#pragma unroll
      for (int i = 0; i < kStepTokens / 2; ++i)
        scores_[i / 4][i % 4] += offsets_[i % 4 / 2];
    if (has_token_scales(params_))
      scales().scale_products(scores_);
    if (kQuantised && scale_.is_applied())
      scale_.apply(scores_, scores_);
    if (params_.append.shapes_scores) {
      const float scale = score_scale_of(params_, item_.request.index, item_.kv_head);
#pragma unroll
      for (int i = 0; i < kStepTokens / 2 && !kQuantised; ++i)
        scores_[i / 4][i % 4] *= scale;
      shape_scores(scores_, params_, item_, first_row(), key_);
    }
    const bool is_masked = key_ < unmasked_.begin || key_ + kStepTokens > unmasked_.end;
    if (is_masked) {
      mask_scores(scores_, params_, item_, first_row(), key_);
      if (params_.queries.tree_mask != nullptr)
        apply_tree(scores_, params_, item_, first_row(), key_);
    }
    if (has_token_scales(params_))
      scales().lift_scores(scores_, scale_.units());
    key_ += kStepTokens;
    return is_masked;
  }

  DEVICE void start_sums() {
    const u64 values =
        ptx::wgmma_descriptor(ptx::shared_address(shared_.values.tiles[pipelines_.values.stage()]) +
                                  to_own_channels<ValueTile>(),
                              ValueTile::kPanelBytes);
    ptx::pin(sums_);
    ptx::wgmma_fence();
#pragma unroll
    for (int keys = 0; keys < kStepTokens / 16; ++keys) {
      const u64 own = values + u64(keys) * 128;
      OutputMma<kFirstChannels>::start<true, true>(sums_, weights_[keys], own);
      if constexpr (kFirstChannels < kGroupChannels)
        OutputMma<128>::start<true, true>(sums_ + kFirstChannels / 8, weights_[keys],
                                          own + ValueTile::to_channels(kFirstChannels));
    }
    ptx::wgmma_commit();
  }

  DEVICE void finish_sums() {
    ptx::wgmma_wait<0>(sums_);
    pipelines_.values.release();
  }

  const AttentionParams &params_;
  const SharedStorage &shared_;
  Pipelines &pipelines_;
  const Item &item_;
  int warp_; // of the eight that work
  int key_;  // the first of the next scores
  Span unmasked_;

  u32 queries_[kHoldsQueries ? HEAD_DIM / 16 : 1][4];
  Scale scale_; // if kQuantised
  float offsets_[2] = {};
  int scale_stage_; // of the latest scores
  float scores_[kStepTokens / 8][4];
  u32 weights_[kStepTokens / 16][4];
  float sums_[kGroupChannels / 8][4] = {};
  OptimisticSoftmax<Operand> softmax_;
};

template <int kDepth>
DEVICE void pass_on(Pipeline<kDepth> &pipeline) {
  pipeline.await_data();
  pipeline.release();
}

// For a warpgroup that has no rows in an item.
DEVICE void skip_item(Pipelines &pipelines, int steps) {
  pass_on(pipelines.queries);
#pragma unroll 1
  for (int step = 0; step <= steps; ++step) {
    if (step < steps)
      pass_on(pipelines.keys);
    if (step > 0)
      pass_on(pipelines.values);
  }
}

DEVICE void work_on_items(const AttentionParams &params, const SharedStorage &shared, int warp) {
  Pipelines pipelines(shared);
  if (warp >= 4)
    end_turn(1);
  if (warp == 0 && params.queries.decode_limit == 0)
    fill_stray_rows(params);
  for (;; pipelines.items.release()) {
    pipelines.items.await_data();
    const Item &item = shared.items[pipelines.items.stage()];
    const int steps = from_lane(item.steps, 0);
    const bool both_groups = kSharesRows || from_lane(item.rows, 0) > kGroupRows;
    if (steps == 0)
      break;
    if (both_groups || warp < 4)
      Consumer(params, shared, pipelines, item, warp).run(steps, both_groups);
    else
      skip_item(pipelines, steps);
  }
  if (warp < 4)
    await_turn(0);
}

// Most calls run a second copy of the consumers, without the rare options. On an H200, that makes a
// batch of short prompts 9% faster.
DEVICE AttentionParams knowing_plain(const AttentionParams &params) {
  AttentionParams known = params;
  known.append.shapes_scores = 0;
  known.alibi_slopes = nullptr;
  known.q_scales = {};
  known.queries.tree_mask = nullptr;
  known.ranges.spans = {};
  known.ranges.chunk = {};
  known.ranges.chunks_from_first_key = 0;
  known.shaping = {};
  return known;
}

} // namespace

KERNEL_TRAITS(.op = "attention", .role = "append", .backend = 90,
              .params_bytes = sizeof(AttentionParams), .threads = 3 * kWarpgroupThreads,
              .shared_bytes = sizeof(SharedStorage) + kTileAlignment, .blocks_per_sm = 1,
              .is_dependent_launch = true, .local_bytes = sizeof(ConsumerCarry))
ATTENTION_PROPERTIES(HEAD_DIM, HEAD_DIM_V, ATTENTION_MAX_INDEX,
                     kFineScales ? CUBINET_SCALE_PER_TOKEN : CUBINET_SCALE_PER_HEAD, kTileRows, 0)

KERNEL_ENTRY(AttentionParams, kRegisters) {
  if (params.has_options == 0) // never; this tells the compiler so
    return;
  auto &shared = aligned_for_wgmma<SharedStorage>();
  if (threadIdx.x == 0) {
    shared.item_barriers.create(1, 3 * kWarpgroupThreads);
    shared.query_barriers.create(kWarpgroupThreads, 2 * kWarpgroupThreads);
    shared.key_barriers.create(kWarpgroupThreads, 2 * kWarpgroupThreads);
    shared.value_barriers.create(kWarpgroupThreads, 2 * kWarpgroupThreads);
  }
  ptx::sync_block();
  await_previous_kernel();
  const int warp = find_warp_index();
  if (LAID_LAST(warp > 3)) {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    if (!kSharesRows && params.append.is_plain)
      work_on_items(knowing_plain(params), shared, warp - 4);
    else
      work_on_items(params, shared, warp - 4);
  } else {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    load_items(params, shared, warp);
  }
}

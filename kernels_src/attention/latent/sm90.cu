// MLA for Hopper, for many rows.
//
// One block on each SM serves 64 rows over one share of the batch (items.cuh), with four
// warpgroups. The first loads a ring of steps of 64 rows (ring.cuh); an item's queries pass through
// it ahead of its keys. The second makes S = Q K' and the softmax. It keeps the queries
// in shared memory, or their second 256 channels in registers, and lays a step's weights over the
// tail of its keys. The last two each gather 256 channels of O += P V, from one stage of the step.
//
// The scoring group sends to those through two pipelines. `items` says that an item has begun.
// `notes` says that a step's weights are there and, after each stretch (carry.cuh), has the
// softmax's totals. The second gathering group hears of a step only once the next one's scores are
// under way, so that the tensor cores have work during a softmax. The first cannot wait so long,
// since the ring needs its stage. The scoring group frees the stages of queries, and a
// gathering group its own of keys.
//
// Each pipeline has a `full` and an `empty` mbarrier for each stage. Shared memory is written in
// the generic proxy and read by wgmma in the async proxy. The scorer's proxy fences, after its wait
// for a stage and its stores, lie on the way to the gatherers' MMAs too. A stage is released only
// after the wait for the MMAs that read it, and a named barrier shows the scorers that theirs are
// done. The combining kernel waits for this whole grid.
//
// A variant defines QUERY_FORMAT and CACHE_FORMAT. One with FINE_SCALES takes a scale for each
// token, and one with SPARSE_ROWS the caches of sparse/rows.cuh.
#include "attention/latent/ring.cuh"
#include "attention/latent/scores.cuh"
#include "attention/strays.cuh"
#include "attention/traits.cuh"
#include "ptx/sm90/wgmma.cuh"

namespace {

using Query = format::QUERY_FORMAT;
using Operand = Cache::Operand;

constexpr int kTileRows = 64, kKeyFragments = kStepTokens / 8;
constexpr int kFirstChannels = kHalfChannels + kPanelChannels; // that come with a first stage
constexpr int kSumColumns = 128, kMessages = 2;

// A spill in a loop would wait behind the rows in flight. So where the producer upcasts, it gets
// the registers in which the scorer would otherwise hold the queries' second half.
constexpr bool kHoldsHalf = !kUpcasts;
constexpr int kProducerRegisters = kUpcasts ? 96 : 48;
constexpr int kGatherRegisters = 160, kRegisters = 128;
constexpr int kScoreRegisters = 4 * kRegisters - kProducerRegisters - 2 * kGatherRegisters;

using ScoreMma = ptx::Wgmma<kStepTokens, Operand::kDtype == CUBINET_BF16>;
using OutputMma = ptx::Wgmma<kSumColumns, Operand::kDtype == CUBINET_BF16>;

static_assert(kTileRows == kStepTokens, "the queries are one step");
static_assert(TailTile::kBytes == 2 * kTileRows * kStepTokens, "a tail holds its step's weights");

using GatherCarry = RowCarry<kHalfChannels / 8, false>;
constexpr int kStretchSteps = kStretchKeys / kStepTokens;

struct SharedStorage {
  RingStorage ring;
  char queries[(kHoldsHalf ? 1 : 2) * HalfTile::kBytes +
               TailTile::kBytes]; // first half, tail, second
  // For the two rows of each quad: how their sums shrink, or their bases and sums of weights.
  float4 notes[kMessages][kWarpgroupThreads / 4];
  RingScales scales;
  Item items[kMessages];
  PipelineBarriers<kRingStages> ring_barriers;
  PipelineBarriers<kMessages> item_barriers, note_barriers[2];
};

struct Pipelines {
  RingPlace ring;
  Pipeline<kMessages> items, notes;

  DEVICE Pipelines(const SharedStorage &shared, int gatherer)
      : ring(shared.ring, shared.ring_barriers), items(shared.item_barriers),
        notes(shared.note_barriers[gatherer]) {}
};

// A gathering thread has the same place in the same rows as a scoring one.
DEVICE float4 &own_note(SharedStorage &shared, const Pipelines &pipelines) {
  return shared.notes[pipelines.notes.stage()][threadIdx.x % kWarpgroupThreads / 4];
}

// The scoring warpgroup

class Scorer {
public:
  DEVICE Scorer(const AttentionParams &params, SharedStorage &shared, Pipelines &pipelines,
                Pipeline<kMessages> &late_notes, int warp)
      : params_(params), shared_(shared), pipelines_(pipelines), late_notes_(late_notes),
        warp_(warp) {}

  DEVICE void take_queries(const Item &item) {
    RingPlace &ring = pipelines_.ring, second = ring;
    second.advance();
    ring.await_data();
    second.await_data();
#pragma unroll
    for (int i = 0; i < kHalfChannels / 16 && kHoldsHalf; ++i)
      ptx::ldmatrix(queries_[i], own_slab(second.half(), 16 * i));
    if (Scale::kConverts)
      for_stored(second, [&](const u32(&passing)[4], int) { scale_.measure(passing); });
    scale_.settle(params_, item);
    for_stored(second, [&](u32(&passing)[4], int channel) {
      scale_.convert(passing);
      ptx::stmatrix(own_slab(ptx::shared_address(shared_.queries), channel), passing);
    });
    ring.release();
    ring.release();
    ring.end_step();
    ptx::fence_proxy_async();
    ptx::bar_sync<kWarpgroupThreads>(1);
  }

  // `item` is the copy of `found` in shared memory.
  DEVICE void run(const Item &item, const Item &found) {
    const int end = found.keys.begin + found.steps * kStepTokens;
#pragma unroll 1
    for (int key = found.keys.begin; key < end; end_stretch()) {
      bool owes_note = false;
#pragma unroll 1
      do {
        score_step(item, found.unmasked, key, owes_note);
        owes_note = true;
        key += kStepTokens;
      } while (u32(end - key) % kStretchKeys != 0);
      send(late_notes_);
    }
  }

private:
  using Scale = QueryScale<Query, Cache>;
  static_assert(!(kHoldsHalf && Scale::kConverts));
  using Scores = float[kKeyFragments][4];

  // Hands `use` the fragments that go to shared memory, with their channels there.
  template <class Use>
  DEVICE void for_stored(const RingPlace &second, Use use) const {
    const RingPlace &ring = pipelines_.ring;
#pragma unroll 1
    for (int first = 0; first < (kHoldsHalf ? kFirstChannels : kKeyChannels); first += 64) {
      const SharedAddress panel = first < kHalfChannels ? ring.half() + first * 128
                                  : first < kFirstChannels
                                      ? ring.tail()
                                      : second.half() + (first - kFirstChannels) * 128;
      u32 passing[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::ldmatrix(passing[i], own_slab(panel, 16 * i));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        use(passing[i], first + 16 * i);
    }
  }

  // Of the warp's rows.
  DEVICE SharedAddress own_slab(SharedAddress tile, int channel) const {
    return HalfTile::slab(tile + warp_ * 16 * 128, 0, channel, true);
  }

  DEVICE void score_step(const Item &item, const Span &unmasked, int key, bool owes_note) {
    RingPlace &ring = pipelines_.ring;
    Scores scores = {};
    ptx::pin(scores);
    start_first_half(scores);
    start_second_half(scores);
    if (owes_note)
      send(late_notes_);
    ptx::wgmma_wait<0>(scores);
    scale_.apply(scores, scores);
    u32 weights[kKeyFragments / 2][4];
    const float *scales = shared_.scales[ring.scale_stage()] + column_of(0, 0);
    const bool moved = softmax_.weigh_tile(weights, scores, params_, item, unmasked, 16 * warp_,
                                           key, [&](int i) { return scales[i / 2 * 8 + i % 2]; });
    ptx::bar_sync<kWarpgroupThreads>(1);
#pragma unroll
    for (int i = 0; i < kKeyFragments / 2; ++i)
      ptx::stmatrix(own_slab(ring.tail(), 16 * i), weights[i]);
    ring.end_step();
    write_note(moved ? float4{softmax_.shrink[0], softmax_.shrink[1], 0, 0} : float4{1, 1, 0, 0});
    ptx::fence_proxy_async();
    send(pipelines_.notes);
  }

  DEVICE u64 stored_queries() const {
    return ptx::wgmma_descriptor(ptx::shared_address(shared_.queries), 16);
  }

  // Returns its descriptor.
  DEVICE u64 await_stage() {
    const SharedAddress half = pipelines_.ring.half();
    pipelines_.ring.await_data();
    pipelines_.ring.advance();
    ptx::fence_proxy_async();
    ptx::wgmma_fence();
    return ptx::wgmma_descriptor(half, 16);
  }

  DEVICE void start_first_half(Scores &scores) {
    const u64 queries = stored_queries();
    const u64 tail = ptx::wgmma_descriptor(pipelines_.ring.tail(), 16), keys = await_stage();
    ScoreMma::start<false>(scores, queries, keys);
#pragma unroll
    for (int channel = 16; channel < kFirstChannels; channel += 16)
      ScoreMma::start<true>(scores, queries + HalfTile::to_channels(channel),
                            channel < kHalfChannels
                                ? keys + HalfTile::to_channels(channel)
                                : tail + TailTile::to_channels(channel - kHalfChannels));
    ptx::wgmma_commit();
  }

  DEVICE void start_second_half(Scores &scores) {
    const u64 keys = await_stage();
#pragma unroll
    for (int channel = 0; channel < kHalfChannels; channel += 16)
      if constexpr (kHoldsHalf)
        ScoreMma::start<true>(scores, queries_[channel / 16],
                              keys + HalfTile::to_channels(channel));
      else
        ScoreMma::start<true>(scores,
                              stored_queries() + HalfTile::to_channels(kFirstChannels + channel),
                              keys + HalfTile::to_channels(channel));
    ptx::wgmma_commit();
  }

  // Stretches count from the item's end.
  DEVICE void end_stretch() {
    write_note({softmax_.base[0], softmax_.base[1], sum_over_lanes(softmax_.sum[0], 1, 4),
                sum_over_lanes(softmax_.sum[1], 1, 4)});
    send(pipelines_.notes);
    send(late_notes_);
    softmax_.sum[0] = softmax_.sum[1] = 0;
  }

  DEVICE void write_note(float4 note) {
    pipelines_.notes.await_space();
    late_notes_.await_space();
    if (lane_in_quad() == 0)
      own_note(shared_, pipelines_) = note;
  }

  static DEVICE void send(Pipeline<kMessages> &notes) {
    notes.publish();
    notes.advance();
  }

  const AttentionParams &params_;
  SharedStorage &shared_;
  Pipelines &pipelines_;
  Pipeline<kMessages> &late_notes_; // for the second gathering group
  int warp_;
  u32 queries_[kHoldsHalf ? kHalfChannels / 16 : 1][4];
  Scale scale_;
  LazySoftmax<Operand> softmax_;
};

DEVICE void score_items(const AttentionParams &params, const Share &share, SharedStorage &shared,
                        int warp) {
  Pipelines pipelines(shared, 0);
  Pipeline<kMessages> late_notes(shared.note_barriers[1]);
  for (ItemWalker items(params, share);; pipelines.items.advance()) {
    Item &item = shared.items[pipelines.items.stage()];
    const Item found = items.next(params);
    pipelines.items.await_space();
    if (threadIdx.x % kWarpgroupThreads == 0)
      item = found;
    pipelines.items.publish();
    if (found.steps == 0)
      return;
    Scorer scorer(params, shared, pipelines, late_notes, warp);
    scorer.take_queries(found);
    scorer.run(item, found);
  }
}

// The gathering warpgroups

using Sums = float[kHalfChannels / 8][4];

DEVICE float4 take_note(SharedStorage &shared, Pipelines &pipelines) {
  pipelines.notes.await_data();
  const float4 note = own_note(shared, pipelines);
  pipelines.notes.release();
  return note;
}

DEVICE void multiply_values(Sums &sums, SharedStorage &shared, Pipelines &pipelines) {
  const float4 note = take_note(shared, pipelines);
  if (ptx::ballot(note.x != 1 || note.y != 1) != 0)
    RowSoftmax<Operand>{{}, {}, {note.x, note.y}}.rescale(sums);
  const u64 weights = ptx::wgmma_descriptor(pipelines.ring.tail(), 16);
  const u64 values = ptx::wgmma_descriptor(pipelines.ring.half(), HalfTile::kPanelBytes);
  ptx::pin(sums);
  ptx::wgmma_fence();
#pragma unroll
  for (int key = 0; key < kStepTokens; key += 16)
#pragma unroll
    for (int channel = 0; channel < kHalfChannels; channel += kSumColumns)
      OutputMma::start<true, true>(sums + channel / 8, weights + TailTile::to_channels(key),
                                   values + HalfTile::to_channels(channel) + u64(key) * 128 / 16);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>(sums);
}

DEVICE RowSoftmax<Operand> gather_stretch(Sums &sums, SharedStorage &shared, Pipelines &pipelines,
                                          int &steps) {
#pragma unroll 1
  do {
    multiply_values(sums, shared, pipelines);
    pipelines.ring.release();
    pipelines.ring.advance();
    pipelines.ring.end_step();
  } while (u32(--steps) % kStretchSteps != 0);
  const float4 totals = take_note(shared, pipelines);
  // Each lane of a quad stands for a quarter of the sums.
  return {{totals.x, totals.y}, {totals.z / 4, totals.w / 4}};
}

DEVICE void gather_items(const AttentionParams &params, SharedStorage &shared, GatherCarry &carry,
                         int warp) {
  if (warp == 0)
    fill_stray_rows(params);
  Pipelines pipelines(shared, warp / 4);
  pipelines.ring.advance(warp / 4);
  for (int steps = 0;;) { // that the item has left
    const Item &item = shared.items[pipelines.items.stage()];
    const bool is_first = steps == 0;
    if (is_first) {
      pipelines.items.await_data();
      steps = from_lane(item.steps, 0);
      if (steps == 0)
        return;
      pipelines.ring.advance(2);
      pipelines.ring.end_step();
    }
    Sums sums = {};
    RowSoftmax<Operand> softmax = gather_stretch(sums, shared, pipelines, steps);
    if (!is_first)
      carry.add_to(softmax, sums, 1);
    if (steps > 0) {
      carry.set_aside(softmax, sums, 1, true);
      continue;
    }
    store_rows<Query, Cache>(params, item, warp % 4 * 16, softmax, 1, sums,
                             warp / 4 * kHalfChannels);
    pipelines.items.release();
  }
}

DEVICE void attend_share(const AttentionParams &params, const SparseRows *rows,
                         SharedStorage &shared, GatherCarry &carry) {
  const int warp = find_warp_index();
  const Share share = warp < 8 ? find_own_splits(params) : Share{};
  ptx::sync_block();
  if (warp < 4) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (share.steps > 0)
      RingLoader(params, rows, shared.ring, shared.scales, shared.ring_barriers).run(share);
  } else if (warp < 8) {
    if constexpr (kScoreRegisters > kRegisters)
      ptx::setmaxnreg_inc<kScoreRegisters>();
    else
      ptx::setmaxnreg_dec<kScoreRegisters>();
    score_items(params, share.steps > 0 ? share : Share{}, shared, warp - 4);
  } else {
    ptx::setmaxnreg_inc<kGatherRegisters>();
    gather_items(params, shared, carry, warp - 8);
  }
}

} // namespace

KERNEL_TRAITS(.op = "attention", .role = LATENT_ROLE, .backend = 90,
              .params_bytes = sizeof(LatentParams), .threads = 4 * kWarpgroupThreads,
              .shared_bytes = sizeof(SharedStorage) + kTileAlignment, .blocks_per_sm = 1,
              .is_dependent_launch = true, .local_bytes = sizeof(GatherCarry))
#if SPARSE_ROWS
SPARSE_LATENT_PROPERTIES(kTileRows)
#else
LATENT_PROPERTIES(kTileRows)
#endif

KERNEL_ENTRY(LatentParams, kRegisters) {
  const AttentionParams &call = attention_of(params);
  auto &shared = aligned_for_wgmma<SharedStorage>();
  if (threadIdx.x == 4 * kWarpgroupThreads - 1) {
    shared.ring_barriers.create(RingLoader::kArrivals, kWarpgroupThreads);
    shared.item_barriers.create(kWarpgroupThreads, 2 * kWarpgroupThreads);
    for (auto &barriers : shared.note_barriers)
      barriers.create(kWarpgroupThreads, kWarpgroupThreads);
  }
  await_previous_kernel();
  GatherCarry carry;
  if (LAID_LAST(call.has_options > NO_OPTIONS))
    attend_share(knowing_options(call, true, true), sparse_rows_of(params), shared, carry);
  else
    attend_share(knowing_options(call, false), sparse_rows_of(params), shared, carry);
}

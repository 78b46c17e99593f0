// MLA for Hopper, for many rows.
//
// One block on each SM serves 64 rows over one share of the batch (items.cuh), with four
// warpgroups. The first loads a ring of five tiles of 32 rows (ring.cuh); an item's queries pass
// through it ahead of its keys. The second makes S = Q K' and the softmax. It holds as much of the
// queries in registers as fits, which leaves the ring its room; the rest is their tail. The last
// two each gather 256 channels of O += P V.
//
// The scoring group sends to those through two pipelines. `items` says that an item has begun and
// that its queries are taken. `weights` has each tile's weights and, after each stretch
// (carry.cuh), the softmax's totals. So only the gathering groups need to free a tile.
//
// Each pipeline has a `full` and an `empty` mbarrier for each stage, on which all threads of its
// writers and of the gathering groups arrive. Tiles and the tail are written in the generic proxy
// and read by wgmma in the async proxy. The scorer's proxy fence, after its wait for a tile, lies
// on the way to the gatherers' MMAs too. Weights are sent, and a tile released, only after the wait
// for the MMAs that read it. A named barrier among the scorers frees the tail. The combining kernel
// waits for this whole grid.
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
using Cache = format::CACHE_FORMAT;
using Operand = Cache::Operand;

constexpr int kTileRows = 64, kStepTiles = kStepTokens / kRingTileRows;
constexpr int kHeldChannels = 320;
constexpr int kGroupValues = kValueChannels / 2, kSumColumns = 128;
constexpr int kMessages = 2;

// A tile's MMAs can run under the softmax of the one before. That takes registers and a stage of
// the ring, both of which the producer needs where it upcasts.
constexpr bool kOverlaps = Cache::kBits == 16 && !kSparseRows;

// A spill in a loop would wait behind the tiles in flight.
constexpr int kProducerRegisters = kOverlaps ? 40 : 56, kScoreRegisters = 192 - kProducerRegisters;
constexpr int kGatherRegisters = 160;
constexpr int kRegisters = (kProducerRegisters + kScoreRegisters + 2 * kGatherRegisters) / 4;

using QueryTail = PanelTile<kTileRows, kKeyChannels - kHeldChannels>;
using ScoreMma = ptx::Wgmma<kRingTileRows, Operand::kDtype == CUBINET_BF16>;
using OutputMma = ptx::Wgmma<kSumColumns, Operand::kDtype == CUBINET_BF16>;

static_assert(kTileRows == kStepTokens, "the queries are one step");

using GatherCarry = RowCarry<kGroupValues / 8, false>;
constexpr int kStretchTiles = kStretchKeys / kRingTileRows;

struct SharedStorage {
  RingTiles tiles;
  char query_tail[QueryTail::kBytes];
  uint4 weights[kMessages][kRingTileRows / 16][kWarpgroupThreads];
  // For the two rows of each quad: how their sums shrink, or their bases and sums of weights.
  float4 notes[kMessages][kWarpgroupThreads / 4];
  Item items[kMessages];
  PipelineBarriers<kRingStages> tile_barriers;
  PipelineBarriers<kMessages> item_barriers, weight_barriers;
};

struct Pipelines {
  Pipeline<kRingStages> tiles;
  Pipeline<kMessages> items, weights;

  DEVICE explicit Pipelines(const SharedStorage &shared)
      : tiles(shared.tile_barriers), items(shared.item_barriers), weights(shared.weight_barriers) {}
};

DEVICE SharedAddress tile_at(const SharedStorage &shared, const Pipelines &pipelines) {
  return ptx::shared_address(shared.tiles) + pipelines.tiles.stage() * RingTile::kBytes;
}

// A gathering thread has the same place in the same rows as a scoring one.
DEVICE uint4 &own_weights(SharedStorage &shared, const Pipelines &pipelines, int fragment) {
  return shared.weights[pipelines.weights.stage()][fragment][threadIdx.x % kWarpgroupThreads];
}

DEVICE float4 &own_note(SharedStorage &shared, const Pipelines &pipelines) {
  return shared.notes[pipelines.weights.stage()][threadIdx.x % kWarpgroupThreads / 4];
}

// The scoring warpgroup

class Scorer {
public:
  DEVICE Scorer(const AttentionParams &params, SharedStorage &shared, Pipelines &pipelines,
                int warp)
      : params_(params), shared_(shared), pipelines_(pipelines), warp_(warp) {}

  DEVICE void take_queries(const Item &item) {
    SharedAddress rows = 0;
#pragma unroll
    for (int i = 0; i < kStepTiles; ++i, pipelines_.tiles.advance()) {
      pipelines_.tiles.await_data();
      rows = warp_ / 2 == i ? tile_at(shared_, pipelines_) + warp_ % 2 * 16 * 128 : rows;
    }
    u32 passing[4];
#pragma unroll 4
    for (int channel = 0; channel < kKeyChannels && Scale::kConverts; channel += 16) {
      ptx::ldmatrix(passing, RingTile::slab(rows, 0, channel, true));
      scale_.measure(passing);
    }
    scale_.settle(params_, item);
    ptx::bar_sync<kWarpgroupThreads>(1); // no MMA reads the old tail any more
#pragma unroll 4
    for (int channel = kHeldChannels; channel < kKeyChannels; channel += 16) {
      ptx::ldmatrix(passing, RingTile::slab(rows, 0, channel, true));
      scale_.convert(passing);
      ptx::stmatrix(QueryTail::slab(ptx::shared_address(shared_.query_tail) + warp_ * 16 * 128, 0,
                                    channel - kHeldChannels, true),
                    passing);
    }
#pragma unroll
    for (int i = 0; i < kHeldChannels / 16; ++i) {
      ptx::ldmatrix(queries_[i], RingTile::slab(rows, 0, 16 * i, true));
      scale_.convert(queries_[i]);
    }
  }

  // `item` is the copy of `found` in shared memory.
  DEVICE void run(const Item &item, const Item &found) {
    const int end = found.keys.begin + found.steps * kStepTokens;
    TileScales scales(params_, item);
    if (kOverlaps) {
      await_tile();
      start_mmas();
      ptx::wgmma_wait<0>(products_);
    }
#pragma unroll 1
    for (int key = found.keys.begin; key < end; end_stretch()) {
#pragma unroll 1
      do {
        score_tile(item, found.unmasked, key, end, scales);
        key += kRingTileRows;
      } while (u32(end - key) % kStretchKeys != 0);
    }
  }

private:
  using Scale = QueryScale<Query, Cache>;

  DEVICE void score_tile(const Item &item, const Span &unmasked, int key, int end,
                         TileScales &scales) {
    float own_scale = 1;
    if (!kOverlaps) {
      // The MMAs overwrite them, but the compiler would keep the old ones through the softmax.
#pragma unroll
      for (int i = 0; i < kRingTileRows / 2; ++i)
        products_[i / 4][i % 4] = 0;
      ptx::pin(products_);
      await_tile();
      own_scale = scales.next(); // the next tile's fence waits for this load
      start_mmas();
      ptx::wgmma_wait<0>(products_);
    }
    float scores[kRingTileRows / 8][4];
    scale_.apply(scores, products_);
    ptx::pin(scores);
    if (kOverlaps && key + kRingTileRows < end) {
      await_tile();
      start_mmas();
    }
    u32 weights[kRingTileRows / 16][4];
    const bool moved =
        softmax_.weigh_tile(weights, scores, params_, item, unmasked, 16 * warp_, key, own_scale);
    pipelines_.weights.await_space();
#pragma unroll
    for (int i = 0; i < kRingTileRows / 16; ++i)
      own_weights(shared_, pipelines_, i) = {weights[i][0], weights[i][1], weights[i][2],
                                             weights[i][3]};
    send(moved ? float4{softmax_.shrink[0], softmax_.shrink[1], 0, 0} : float4{1, 1, 0, 0});
    if (kOverlaps)
      ptx::wgmma_wait<0>(products_);
  }

  // The fence serves the gathering groups too, which learn of the tile from this one.
  DEVICE void await_tile() const {
    pipelines_.tiles.await_data();
    ptx::fence_proxy_async();
  }

  DEVICE void start_mmas() {
    const u64 keys = ptx::wgmma_descriptor(tile_at(shared_, pipelines_), 16);
    const u64 tail = ptx::wgmma_descriptor(ptx::shared_address(shared_.query_tail), 16);
    ptx::wgmma_fence();
    ScoreMma::start<false>(products_, queries_[0], keys);
#pragma unroll
    for (int channel = 16; channel < kHeldChannels; channel += 16)
      ScoreMma::start<true>(products_, queries_[channel / 16],
                            keys + RingTile::to_channels(channel));
#pragma unroll
    for (int channel = kHeldChannels; channel < kKeyChannels; channel += 16)
      ScoreMma::start<true>(products_, tail + QueryTail::to_channels(channel - kHeldChannels),
                            keys + RingTile::to_channels(channel));
    ptx::wgmma_commit();
    pipelines_.tiles.advance();
  }

  // Stretches count from the item's end.
  DEVICE void end_stretch() {
    pipelines_.weights.await_space();
    send({softmax_.base[0], softmax_.base[1], sum_over_lanes(softmax_.sum[0], 1, 4),
          sum_over_lanes(softmax_.sum[1], 1, 4)});
    softmax_.sum[0] = softmax_.sum[1] = 0;
  }

  DEVICE void send(float4 note) {
    if (lane_in_quad() == 0)
      own_note(shared_, pipelines_) = note;
    pipelines_.weights.publish();
    pipelines_.weights.advance();
  }

  const AttentionParams &params_;
  SharedStorage &shared_;
  Pipelines &pipelines_;
  int warp_;
  u32 queries_[kHeldChannels / 16][4];
  Scale scale_;
  float products_[kRingTileRows / 8][4];
  LazySoftmax<Operand> softmax_;
};

DEVICE void score_items(const AttentionParams &params, const Share &share, SharedStorage &shared,
                        int warp) {
  Pipelines pipelines(shared);
  for (ItemWalker items(params, share);; pipelines.items.advance()) {
    Item &item = shared.items[pipelines.items.stage()];
    const Item found = items.next(params);
    pipelines.items.await_space();
    if (threadIdx.x % kWarpgroupThreads == 0)
      item = found;
    if (found.steps == 0)
      return pipelines.items.publish();
    Scorer scorer(params, shared, pipelines, warp);
    scorer.take_queries(found);
    pipelines.items.publish();
    pipelines.items.await_data();
    scorer.run(item, found);
  }
}

// The gathering warpgroups

using Sums = float[kGroupValues / 8][4];

// The registers hold the weights of only 16 keys.
DEVICE void multiply_values(Sums &sums, SharedStorage &shared, const Pipelines &pipelines,
                            int warp) {
  const u64 values = ptx::wgmma_descriptor(
      tile_at(shared, pipelines) + warp / 4 * kGroupValues / kPanelChannels * RingTile::kPanelBytes,
      RingTile::kPanelBytes);
  pipelines.weights.await_data();
  const float4 note = own_note(shared, pipelines);
  if (ptx::ballot(note.x != 1 || note.y != 1) != 0)
    RowSoftmax<Operand>{{}, {}, {note.x, note.y}}.rescale(sums);
#pragma unroll
  for (int i = 0; i < kRingTileRows / 16; ++i) {
    const uint4 weights = own_weights(shared, pipelines, i);
    const u32 operand[] = {weights.x, weights.y, weights.z, weights.w};
    ptx::pin(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int channel = 0; channel < kGroupValues; channel += kSumColumns)
      OutputMma::start<true, true>(sums + channel / 8, operand,
                                   values + RingTile::to_channels(channel) + u64(i) * 128);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>(sums);
  }
}

DEVICE RowSoftmax<Operand> gather_stretch(Sums &sums, SharedStorage &shared, Pipelines &pipelines,
                                          int &tiles, int warp) {
#pragma unroll 1
  do {
    multiply_values(sums, shared, pipelines, warp);
    pipelines.weights.release();
    pipelines.tiles.release();
  } while (u32(--tiles) % kStretchTiles != 0);
  pipelines.weights.await_data();
  const float4 totals = own_note(shared, pipelines);
  pipelines.weights.release();
  // Each lane of a quad stands for a quarter of the sums.
  return {{totals.x, totals.y}, {totals.z / 4, totals.w / 4}};
}

DEVICE void gather_items(const AttentionParams &params, SharedStorage &shared, GatherCarry &carry,
                         int warp) {
  if (warp == 0)
    fill_stray_rows(params);
  int tiles = 0; // that the item has left
  for (Pipelines pipelines(shared);;) {
    const Item &item = shared.items[pipelines.items.stage()];
    const bool is_first = tiles == 0;
    if (is_first) {
      pipelines.items.await_data();
      tiles = from_lane(item.steps, 0) * kStepTiles;
      if (tiles == 0)
        return;
#pragma unroll
      for (int i = 0; i < kStepTiles; ++i)
        pipelines.tiles.release();
    }
    Sums sums = {};
    RowSoftmax<Operand> softmax = gather_stretch(sums, shared, pipelines, tiles, warp);
    if (!is_first)
      carry.add_to(softmax, sums, 1);
    if (tiles > 0) {
      carry.set_aside(softmax, sums, 1, true);
      continue;
    }
    store_rows<Query, Cache>(params, item, warp % 4 * 16, softmax, 1, sums,
                             warp / 4 * kGroupValues);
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
      RingLoader<Cache>(params, rows, share, shared.tiles, shared.tile_barriers).run();
  } else if (warp < 8) {
    ptx::setmaxnreg_inc<kScoreRegisters>();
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
    shared.tile_barriers.create(kWarpgroupThreads, 2 * kWarpgroupThreads);
    shared.item_barriers.create(kWarpgroupThreads, 2 * kWarpgroupThreads);
    shared.weight_barriers.create(kWarpgroupThreads, 2 * kWarpgroupThreads);
  }
  await_previous_kernel();
  GatherCarry carry;
  if (call.has_options != 0)
    attend_share(knowing_options(call, true, true), sparse_rows_of(params), shared, carry);
  else
    attend_share(knowing_options(call, false), sparse_rows_of(params), shared, carry);
}

// The frame of the Hopper GEMM kernels. A block has GROUPS consumer warpgroups, and a producer
// warpgroup whose warps take turns to load a K block into a multistage pipeline.
//
// A stage's `full` mbarrier counts its bytes, and whoever sees it complete sees them. Its `empty`
// one counts the warps that are done with it: after their wait for the MMAs, a warp barrier orders
// all lanes' reads before the arrival of one. Scales and packed weights are read in the generic
// proxy and refilled by TMA in the async proxy, so the producer has a proxy fence between its wait
// for `empty` and the refill. Without it, a read that queues behind another kernel's memory traffic
// gets the next K block's bytes. Only x comes from the other block of a pair. wgmma alone reads
// that, and has finished before the warp arrives on both blocks' barriers.
//
// One barrier, of the block or of the pair, publishes the new mbarriers.
//
// Each consumer warpgroup has SLABS slabs of 64 rows by COLUMNS columns. The rows are channels and
// the columns tokens, which lets a few tokens fill an MMA; with TOKEN_ROWS it is the reverse.
//
// The kernel is persistent: blocks take every gridDim.x-th tile, so that loads run on during the
// output. With several large tiles of tokens, two of a cluster may take neighbouring tiles and each
// load half of x for both. Or else a cluster has a single tile, and each block a part of K
// (cells.cuh).
//
// In a grouped GEMM the tiles come from the schedule. x is then copied row by row in the generic
// proxy, so each consumer has a proxy fence after its wait for `full`.
//
// A variant also defines BLOCKS, the number that an SM holds.
#pragma once

#include "common/pipeline.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm90/params.h"
#include "ptx/sm90/tma.cuh"
#include "ptx/sm90/wgmma.cuh"

#ifndef TOKEN_ROWS
#define TOKEN_ROWS 0
#endif

// For racecheck, which does not follow an order through a warp barrier and another lane's arrival.
#ifndef EVERY_LANE_ARRIVES
#define EVERY_LANE_ARRIVES 0
#endif

constexpr bool kEveryLaneArrives = EVERY_LANE_ARRIVES;
constexpr bool kTokenRows = TOKEN_ROWS;
constexpr int kGroups = GROUPS;
constexpr int kSlabs = SLABS;
constexpr int kSlabRows = 64;
constexpr int kFragments = COLUMNS / 8;
constexpr int kGroupRows = kSlabs * kSlabRows;
constexpr int kTokens = kTokenRows ? kGroups * kGroupRows : COLUMNS;
constexpr int kChannels = kTokenRows ? COLUMNS : kGroups * kGroupRows;
constexpr int kGroupTokens = kTokenRows ? kGroupRows : COLUMNS;
constexpr int kGroupChannels = kTokenRows ? COLUMNS : kGroupRows;
constexpr int kConsumerThreads = kGroups * kWarpgroupThreads;
constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;

constexpr int kBoxTokens = BOX_ROWS_OF(kTokens);

// A main loop has so many columns, and passes on to a copy with all where the tokens need that.
constexpr int kLeastWidth = kGrouped && !kTokenRows ? NARROW_WIDTH(COLUMNS) : COLUMNS;

// Operands and the output lie in rows of 128 bytes, swizzled as wgmma_descriptor says.
constexpr int kRowBytes = 128;

constexpr int kProducerRegisters = kGrouped && kTokenRows     ? 88
                                   : kGrouped && kTokens > 64 ? 56
                                   : kGroups <= 2             ? 40
                                                              : 32;
constexpr int kEvenRegisters = 65536 / (BLOCKS * kThreads) / 8 * 8;
constexpr int kRegisters = kEvenRegisters < 168 ? kEvenRegisters : 168;
constexpr int kSpareRegisters =
    (kRegisters * kThreads - kProducerRegisters * kWarpgroupThreads) / kConsumerThreads / 8 * 8;
constexpr int kConsumerRegisters = kSpareRegisters < 240 ? kSpareRegisters : 240;

constexpr int kMostStages = 16;

constexpr bool kStoresDirectly = kGrouped || !STORES_IN_BOXES(kTokenRows, kTokens, kChannels);

// Lets the compiler drop what only pairs need from kernels whose tiles are too small for them.
DEVICE int is_paired(const GemmParams &params) {
  return !kGrouped && kTokens >= LEAST_PAIRED_TILE ? params.paired : 0;
}

DEVICE bool splits_k(const GemmParams &params) {
  return !kGrouped && params.parts.value > 1;
}

// Then the epilogue takes a stage of the ring after each tile's K blocks (cells.cuh).
DEVICE bool borrows_stage(const GemmParams &params) {
  return !splits_k(params) && (params.out.is_fused || !params.out.is_aligned);
}

DEVICE Channel channel_of(const GemmParams &params, const Tile &tile, int row) {
  return channel_of_tile<kChannels>(params, tile.channel, row);
}

using Fragments = float[kFragments][4]; // of a slab
using Sums = Fragments[kSlabs];

template <class Stage>
struct BlockStorage {
  static constexpr int kOutputBytes = kStoresDirectly ? 16 : 2 * kGroupTokens * kGroupChannels;
  static constexpr int kSpareBytes =
      228 * 1024 / BLOCKS - 1024 -
      kGroups * (kOutputBytes + kGroupChannels * int(sizeof(EpilogueTerms)));
  static constexpr int kFit =
      kSpareBytes / int(sizeof(typename Stage::Tiles) + sizeof(typename Stage::Rest) + 16);
  static constexpr int kStages = kFit < kMostStages ? kFit : kMostStages;

  struct Buffers {
    typename Stage::Tiles tiles[kStages]; // a multiple of 1024 bytes, as the swizzle needs
    char outputs[kGroups][kOutputBytes];
  };
  union {
    Buffers ring;
    float parts[kTokens][kChannels + 4];
  };
  typename Stage::Rest rests[kStages];
  EpilogueTerms epilogue_terms[kGroups * kGroupChannels];
  PipelineBarriers<kStages> barriers;

  // The largest tiles of upcast weights have no register for the address.
  static DEVICE BlockStorage &of_block() {
    return *reinterpret_cast<BlockStorage *>(COLUMNS >= 224 && !kDense ? ptx::shared_memory()
                                                                       : ptx::held_shared_memory());
  }

  static_assert(sizeof(typename Stage::Tiles) % 1024 == 0 && kStages >= 3);
};

// One warp's way around the ring.
template <class Storage>
class Cursor : public Pipeline<Storage::kStages> {
public:
  DEVICE Cursor(Storage &shared, const GemmParams &params)
      : Pipeline<Storage::kStages>(shared.barriers), shared_(shared), params_(params) {}

  DEVICE void await_operands() const {
    this->await_data();
    if (kGrouped)
      ptx::fence_proxy_async();
  }

  DEVICE auto &tiles() const { return shared_.ring.tiles[this->stage()]; }
  DEVICE auto &rest() const { return shared_.rests[this->stage()]; }

  // Of the operand at `offset` in the stage's tiles. In this form it takes one addition an MMA.
  DEVICE u64 operand(u32 offset) const {
    const u32 ring = ptx::shared_address(shared_.ring.tiles) / 16;
    return ptx::wgmma_descriptor(0, 0) |
           (ring + u32(this->stage()) * u32(sizeof(tiles()) / 16) + offset / 16);
  }

  // Takes what empty() gave, since the stage may be an earlier one.
  DEVICE void release_warp(SharedAddress barrier) const {
    ptx::sync_warp();
    if (is_paired(params_) && (kEveryLaneArrives || lane_index() < 2))
      ptx::mbarrier_arrive_cluster(ptx::mapa(barrier, kEveryLaneArrives ? 0 : u32(lane_index())));
    if (is_paired(params_) && kEveryLaneArrives)
      ptx::mbarrier_arrive_cluster(ptx::mapa(barrier, 1));
    if (!is_paired(params_) && (kEveryLaneArrives || ptx::elect_sync()))
      ptx::mbarrier_arrive(barrier);
  }

  DEVICE void move_on(int stages = 1) { this->advance(stages, params_.stages); }

private:
  Storage &shared_;
  const GemmParams &params_;
};

DEVICE Tile own_tile(const GemmParams &params, u32 index) {
  const int channels = kChannels >> params.is_gated;
  const Tile tile = locate_tile(params.tiles, index, kTokens, channels << is_paired(params));
  return {tile.token, tile.channel + is_paired(params) * int(blockIdx.y) * channels};
}

// TMA takes longer to fill a row with zeros than to load one. So the last of several tiles of
// tokens starts early enough to end with a whole box, and repeats some results. A residual may be
// y itself, and must not be added twice.
template <class Use>
DEVICE void for_each_own_tile(const GemmParams &params, Use use) {
  const bool may_repeat = params.fusion.residual.data == nullptr;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < u32(params.tiles.count); index += gridDim.x) {
    Tile tile = own_tile(params, index);
    if (tile.token > 0 && tile.token + kTokens > params.m)
      tile.token -= may_repeat ? int(u32(tile.token + kTokens - params.m) % kBoxTokens) : 0;
    use(params, tile);
  }
}

// A band is all the channels of one tile of the schedule, whose empty tiles come last. Each is read
// a tile early, a word in each lane; from shuffles the assembler knows that all lanes agree.
template <class Use>
DEVICE void for_each_expert_tile(const Sm90GemmParams &all, Use use) {
  const TileParams &tiles = all.gemm.tiles;
  const auto look_up = [&](u32 index) {
    const int *words = reinterpret_cast<const int *>(all.group.tiles + divide(index, tiles.band));
    return index < u32(tiles.count) ? ptx::load_fresh(words + lane_in_quad()) : 0;
  };
  int next = look_up(blockIdx.x);
#pragma unroll 1
  for (u32 index = blockIdx.x;; index += gridDim.x) {
    const GroupTile own = {from_lane(next, 0), from_lane(next, 1), from_lane(next, 2)};
    if (own.tokens == 0)
      return;
    next = look_up(index + gridDim.x);
    const int column = int(index - divide(index, tiles.band) * tiles.band.value);
    use(make_product(all.gemm, all.group, own), Tile{0, column * (kChannels >> all.gemm.is_gated)});
  }
}

// Calls use(the tile's product, tile).
template <class Use>
DEVICE void for_each_tile(const Sm90GemmParams &all, Use use) {
  if constexpr (kGrouped)
    for_each_expert_tile(all, use);
  else
    for_each_own_tile(all.gemm, use);
}

// Every warp calls this once, before it uses a barrier.
DEVICE void await_barriers(const GemmParams &params) {
  if (is_paired(params))
    ptx::barrier_cluster<false>();
  else
    ptx::bar_sync<kThreads>(2 + kGroups);
}

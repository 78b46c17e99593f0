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
// (epilogue.cuh).
//
// A variant also defines BLOCKS, the number that an SM holds.
#pragma once

#include "common/pipeline.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/tiles.cuh"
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

// Operands and the output lie in rows of 128 bytes, swizzled as wgmma_descriptor says.
constexpr int kRowBytes = 128;

constexpr int kProducerRegisters = kGroups <= 2 ? 40 : 32;
constexpr int kEvenRegisters = 65536 / (BLOCKS * kThreads) / 8 * 8;
constexpr int kRegisters = kEvenRegisters < 168 ? kEvenRegisters : 168;
constexpr int kSpareRegisters =
    (kRegisters * kThreads - kProducerRegisters * kWarpgroupThreads) / kConsumerThreads / 8 * 8;
constexpr int kConsumerRegisters = kSpareRegisters < 240 ? kSpareRegisters : 240;

constexpr int kMostStages = 16;

constexpr bool kStoresDirectly = !STORES_IN_BOXES(kTokenRows, kTokens, kChannels);

// Lets the compiler drop what only pairs need from kernels whose tiles are too small for them.
DEVICE int is_paired(const GemmParams &params) {
  return kTokens >= LEAST_PAIRED_TILE ? params.paired : 0;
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
    float parts[kGroups][kGroupTokens][kGroupChannels + 4];
  };
  typename Stage::Rest rests[kStages];
  EpilogueTerms epilogue_terms[kGroups][kGroupChannels];
  PipelineBarriers<kStages> barriers;

  static_assert(sizeof(typename Stage::Tiles) % 1024 == 0 && kStages >= 3);
};

// One warp's way around the ring.
template <class Storage>
class Cursor : public Pipeline<Storage::kStages> {
public:
  DEVICE Cursor(Storage &shared, const GemmParams &params)
      : Pipeline<Storage::kStages>(shared.barriers), shared_(shared), params_(params) {}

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
    if (!is_paired(params_) && (kEveryLaneArrives || lane_index() == 0))
      ptx::mbarrier_arrive(barrier);
  }

  DEVICE void move_on(int stages = 1) { this->advance(stages, params_.stages); }

private:
  Storage &shared_;
  const GemmParams &params_;
};

// TMA takes longer to fill a row with zeros than to load one. So the last of several tiles of
// tokens starts early enough to end with a whole box, and repeats some results. A residual may be
// y itself, and must not be added twice.
template <class Use>
DEVICE void for_each_tile(const GemmParams &params, Use use) {
  const bool may_repeat = !kDense || params.dense.residual.data == nullptr;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < u32(params.tiles.count); index += gridDim.x) {
    Tile tile = locate_tile(params.tiles, index, kTokens, kChannels << is_paired(params));
    tile.channel += is_paired(params) * int(blockIdx.y) * kChannels;
    if (tile.token > 0 && tile.token + kTokens > params.m)
      tile.token -= may_repeat ? int(u32(tile.token + kTokens - params.m) % kBoxTokens) : 0;
    use(tile);
  }
}

// Every warp calls this once, before it uses a barrier.
DEVICE void await_barriers(const GemmParams &params) {
  if (is_paired(params))
    ptx::barrier_cluster<false>();
  else
    ptx::bar_sync<kThreads>(2 + kGroups);
}

// Makes a Loader for each tile, and calls its load(cursor, K block) in all lanes as soon as that K
// block's stage is free. Loading a K block takes a warp longer than multiplying one may, so several
// take turns. More of them than stages could mistake one phase of a barrier for another.
template <class Loader, class Storage>
DEVICE void keep_loading(Storage &shared, const Sm90GemmParams &all, int warp) {
  const GemmParams &params = all.gemm;
  constexpr int kWarps = Storage::kStages < FEWEST_STAGES ? Storage::kStages : FEWEST_STAGES;
  if (warp >= kWarps)
    return await_barriers(params);
  const KBlocks k_blocks = own_k_blocks(params);
  Cursor<Storage> cursor(shared, params);
  cursor.move_on(warp);
  int k_block = k_blocks.first + warp;
  bool is_first = true;
  for_each_tile(params, [&](const Tile &tile) {
    const Loader loader(all, tile);
    if (is_first)
      await_barriers(params);
    is_first = false;
#pragma unroll 1
    for (; k_block < k_blocks.end; k_block += kWarps, cursor.move_on(kWarps)) {
      cursor.await_space();
      ptx::fence_proxy_async();
      loader.load(cursor, k_block);
    }
    k_block -= k_blocks.end - k_blocks.first;
  });
}

DEVICE u64 weight_policy(const GemmParams &params) {
  return params.streams_weights ? ptx::evict_first_policy() : ptx::usual_policy();
}

template <int kMultiple>
DEVICE int round_up(int count) {
  return int((u32(count) + kMultiple - 1) / kMultiple * kMultiple);
}

// The loads of a tile's x: one box if that holds all tokens, or else as many of kBoxTokens as have
// any. The other rows are left as they are, and what comes of them is dropped.
class TokenBoxes {
public:
  DEVICE TokenBoxes(const Sm90GemmParams &params, const Tile &tile)
      : params_(params), first_(tile.token) {
    const int box = params.gemm.box_tokens, left = params.gemm.m - tile.token;
    tokens_ = left <= box ? box : min(round_up<kBoxTokens>(left), kTokens);
  }

  // That each call of load brings.
  DEVICE u32 bytes() const { return u32(tokens_) * kRowBytes; }

  DEVICE void load(const char *target, int column, SharedAddress full) const {
    const SharedAddress start = ptx::shared_address(target);
    if (is_paired(params_.gemm)) {
#pragma unroll
      for (int i = 0; i < kTokens; i += 2 * kBoxTokens)
        if (const int token = i + int(blockIdx.y) * kBoxTokens; token < tokens_)
          ptx::tma_load_2d_multicast(start + token * kRowBytes, &params_.x, first_ + token, column,
                                     full);
    } else {
#pragma unroll
      for (int token = 0; token < kTokens; token += kBoxTokens)
        if (token == 0 || (token < tokens_ && params_.gemm.box_tokens == kBoxTokens))
          ptx::tma_load_2d(start + token * kRowBytes, &params_.x, first_ + token, column, full,
                           ptx::usual_policy());
    }
  }

private:
  const Sm90GemmParams &params_;
  int first_;
  int tokens_;
};

// Calls load(warp) in the producer warpgroup and multiply(warp) in the others. `arrivals` fill a
// stage. kOwnRegisters is what a consumer thread holds besides its sums.
template <int kOwnRegisters, bool kPacked, class Storage, class Load, class Multiply>
DEVICE void run_roles(Storage &shared, const Sm90GemmParams &params, int arrivals, Load load,
                      Multiply multiply) {
  constexpr bool kMovesRegisters = int(sizeof(Sums)) / 4 + kOwnRegisters > kRegisters;
  const int warp = find_warp_index(), paired = is_paired(params.gemm);
  if (threadIdx.x == kConsumerThreads + kWarpLanes)
    ptx::prefetch_tensormap(&params.x);
  prefetch_and_await<kPacked>(params.gemm, int(blockIdx.x) * kChannels, kChannels);
  if (warp >= 4 * kGroups) {
    if constexpr (kMovesRegisters)
      ptx::setmaxnreg_dec<kProducerRegisters>();
    return load(warp - 4 * kGroups);
  }
  // With a barrier for each lane, the compiler would loop over them, at a fence each.
  if (warp < 2 && ptx::elect_sync()) {
    const SharedAddress first =
        ptx::shared_address(warp == 0 ? shared.barriers.full : shared.barriers.empty);
#pragma unroll
    for (int stage = 0; stage < Storage::kStages; ++stage)
      ptx::mbarrier_init(
          u32(first + stage * sizeof(u64)),
          warp == 0 ? arrivals : (kEveryLaneArrives ? kConsumerThreads : 4 * kGroups) << paired);
    ptx::fence_mbarrier_init();
  }
  ptx::sync_warp();
  await_barriers(params.gemm);
  if constexpr (kMovesRegisters)
    ptx::setmaxnreg_inc<kConsumerRegisters>();
  multiply(warp);
}

// How a block of block.cuh starts, and what its producer does.
#pragma once

#include "gemm/sm90/operands.cuh"

// Once the stage is free, by all lanes of one warp. A K block beyond the last is the epilogue's.
template <class Loader, class Ring>
DEVICE void fill_stage(const Loader &loader, const Ring &ring, const GemmParams &params,
                       int k_block, int end) {
  ptx::fence_proxy_async();
  if (k_block < end)
    return loader.load(ring, k_block);
#pragma unroll 1
  for (int i = lane_index(); i < Loader::arrivals(params); i += kWarpLanes)
    ring.publish();
}

// Makes a Loader for each tile. Loading a K block takes a warp longer than multiplying one may, so
// several take turns. More of them than stages could mistake one phase of a barrier for another.
template <class Loader, class Storage>
DEVICE void keep_loading(Storage &shared, const Sm90GemmParams &all, int warp) {
  constexpr int kWarps = Storage::kStages < FEWEST_STAGES ? Storage::kStages : FEWEST_STAGES;
  if (warp >= kWarps)
    return await_barriers(all.gemm);
  const KBlocks k_blocks = own_k_blocks(all.gemm);
  const int end = k_blocks.end + int(borrows_stage(all.gemm));
  Cursor<Storage> cursor(shared, all.gemm);
  cursor.move_on(warp);
  int k_block = k_blocks.first + warp;
  bool is_first = true;
  for_each_tile(all, [&](const GemmParams &params, const Tile &tile) {
    const Loader loader(all, params, tile);
    if (is_first)
      await_barriers(params);
    is_first = false;
#pragma unroll 1
    for (; k_block < end; k_block += kWarps, cursor.move_on(kWarps)) {
      cursor.await_space();
      fill_stage(loader, cursor, params, k_block, k_blocks.end);
    }
    k_block -= end - k_blocks.first;
  });
}

// In a grouped GEMM, the warps take turns only with the weights.
template <class Loader, class Storage>
DEVICE void keep_gathering(Storage &shared, const Sm90GemmParams &all, int warp) {
  await_barriers(all.gemm);
  const int end = all.gemm.k_blocks + int(borrows_stage(all.gemm));
  Cursor<Storage> cursor(shared, all.gemm);
  u32 turn = u32(warp);
  for_each_tile(all, [&](const GemmParams &params, const Tile &tile) {
    const Loader loader(all, params, tile);
    const GatheredTokens gathered(params);
#pragma unroll 1
    for (int k_block = 0; k_block < end; ++k_block, cursor.move_on()) {
      cursor.await_space();
      if (++turn % 4 == 0)
        fill_stage(loader, cursor, params, k_block, params.k_blocks);
      if (k_block < params.k_blocks)
        gathered.copy(cursor, k_block);
      else
        cursor.publish();
    }
  });
}

// Runs the producer warpgroup, and calls multiply(warp) in the others. kOwnRegisters is what a
// consumer thread holds besides its sums. A Loader says how many arrivals fill a stage.
template <class Loader, int kOwnRegisters, class Storage, class Multiply>
DEVICE void run_roles(Storage &shared, const Sm90GemmParams &params, Multiply multiply) {
  constexpr bool kMovesRegisters = int(sizeof(Sums)) / 4 + kOwnRegisters > kRegisters;
  const int warp = find_warp_index(), paired = is_paired(params.gemm);
  const int arrivals = Loader::arrivals(params.gemm) + (kGrouped ? kWarpgroupThreads : 0);
  if (!Loader::kPacked && threadIdx.x == kConsumerThreads)
    ptx::prefetch_tensormap(&params.w);
  if (!kGrouped && threadIdx.x == kConsumerThreads + kWarpLanes)
    ptx::prefetch_tensormap(&params.x);
  if (!Loader::kPacked && params.gemm.is_gated && threadIdx.x == kConsumerThreads + 2 * kWarpLanes)
    ptx::prefetch_tensormap(&params.ups);
  if (warp >= 4 * kGroups) {
    await_previous_kernel();
    if constexpr (kMovesRegisters)
      ptx::setmaxnreg_dec<kProducerRegisters>();
    if constexpr (kGrouped)
      keep_gathering<Loader>(shared, params, warp - 4 * kGroups);
    else
      keep_loading<Loader>(shared, params, warp - 4 * kGroups);
    ptx::cp_async_commit();
    return ptx::cp_async_wait<0>();
  }
  // The producer would start its loads later for this.
  prefetch_tile<Loader::kPacked, kChannels>(params.gemm, own_tile(params.gemm, blockIdx.x).channel);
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
  await_previous_kernel();
  if constexpr (kMovesRegisters)
    ptx::setmaxnreg_inc<kConsumerRegisters>();
  multiply(warp);
}

// clang-format off
#define HOPPER_TRAITS(Storage, w, x, least_group)                                                            \
  KERNEL_TRAITS(.op = GEMM_OPERATOR, .role = GEMM_OPERATOR, .backend = 90,                         \
                .params_bytes = sizeof(Sm90GemmParams), .threads = kThreads,                       \
                .shared_bytes = sizeof(Storage), .blocks_per_sm = BLOCKS,                          \
                .is_dependent_launch = true)                                                       \
  GEMM_PROPERTIES(w, x, GEMM_MOST_M, least_group, METHOD_WGMMA, kTokens, kChannels, Storage::kStages)

// A team makes one list from its row of scores; see top.cuh.
//
// A variant with CLUSTERS has a cluster along y as its team. The blocks read each other's counts,
// so a last barrier keeps them all until that is done.
#include "common/kernel.cuh"
#include "select/top.cuh"

constexpr int kWarps = TOP_THREADS / kWarpLanes;

struct SharedStorage {
  TopShared top;
  uint4 sums[kBins / 4 + 1];
};

DEVICE SharedStorage &storage() {
  return *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
}

#if CLUSTERS
#include "ptx/sm90/tma.cuh"

struct Team {
  static DEVICE int size() { return int(gridDim.y); }
  static DEVICE int rank() { return int(blockIdx.y); }

  // The barrier of the cluster also frees the sums of the round before.
  static DEVICE const int *add_bins(const int *bins) {
    ptx::barrier_cluster<true>();
    if (threadIdx.x <= kBins / 4) {
      uint4 sum = {};
#pragma unroll
      for (int block = 0; block < TOP_MOST_BLOCKS; ++block) {
        const uint4 own = block < size() ? read(bins + u32(4 * threadIdx.x), block) : uint4{};
        sum = {sum.x + own.x, sum.y + own.y, sum.z + own.z, sum.w + own.w};
      }
      storage().sums[threadIdx.x] = sum;
    }
    ptx::sync_block();
    return reinterpret_cast<const int *>(storage().sums);
  }

  static DEVICE uint2 before_block(const TopShared &shared, int warps) {
    ptx::barrier_cluster<true>();
    uint2 sum = {};
#pragma unroll
    for (int first = 0; first < TOP_MOST_BLOCKS * warps; first += kWarpLanes) {
      const int warp = first + lane_index();
      const uint4 own =
          warp < rank() * warps ? read(shared.of_warps[warp % warps], warp / warps) : uint4{};
      sum = {sum.x + own.x, sum.y + own.y};
    }
    return sum;
  }

  static DEVICE void leave() {
    ptx::barrier_cluster<false>();
  }

private:
  static DEVICE uint4 read(const int *counts, int block) {
    const float4 bits = ptx::ld_shared_cluster(ptx::mapa(ptx::shared_address(counts), block));
    return {__float_as_uint(bits.x), __float_as_uint(bits.y), __float_as_uint(bits.z),
            __float_as_uint(bits.w)};
  }
};
#else
struct Team : LoneBlock {
  static DEVICE void leave() {}
};
#endif

KERNEL_TRAITS(.op = "select_keys", .role = "top", .backend = CLUSTERS ? 90 : PORTABLE_BACKEND,
              .params_bytes = sizeof(SelectParams), .threads = TOP_THREADS,
              .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = 1,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(TopProperties, .blocks = {1, CLUSTERS ? TOP_MOST_BLOCKS : 1})

KERNEL_ENTRY(SelectParams, 128) {
  await_previous_kernel();
  const i64 number = i64(blockIdx.x) * params.lists + blockIdx.z;
  write_list<kWarps, Team>(storage().top, params, Sight(params, int(blockIdx.x)),
                           params.scores + number * params.scores_stride, number);
  Team::leave();
}

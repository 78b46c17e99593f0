// Adds a token's weighted experts in the order of its choices, and then the addend. Block x has
// token x, and a thread eight columns, which it reads of the addend before it writes them. Lane j
// of each warp reads choice j. There is no shared memory and no barrier.
//
// A variant defines FORMAT.
#include "common/experts.cuh"
#include "common/kernel.cuh"
#include "common/warp.cuh"
#include "moe/params.h"

namespace {

using Format = format::FORMAT;

constexpr int kThreads = 128;
constexpr int kLoads = 8; // that a thread has in flight

static_assert(MOST_TOP_K == kWarpLanes && MOST_TOP_K % kLoads == 0);

DEVICE void add_chunk(float (&sums)[8], uint4 chunk, float weight) {
  float values[8];
  format::unpack_chunk<Format>(values, chunk);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    sums[i] = fmaf(values[i], weight, sums[i]);
}

} // namespace

KERNEL_TRAITS(.op = "moe", .role = "sum", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(ExpertSumParams), .threads = kThreads, .blocks_per_sm = 8,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(ExpertSumProperties, .dtype = Format::kDtype)

KERNEL_ENTRY(ExpertSumParams, 64) {
  await_previous_kernel();
  const u32 token = blockIdx.x, chunk = blockIdx.y * kThreads + threadIdx.x;
  const u32 slot = token * u32(params.top_k) + u32(lane_index());
  const bool has_place = params.places != nullptr && lane_index() < params.top_k;
  const int place = has_place ? ptx::load_fresh(params.places + slot) : int(slot);
  const bool is_local = lane_index() < params.top_k && expert_of(params.ids, slot) >= 0;
  const float weight = !is_local ? 0
                       : params.weights != nullptr
                           ? load_float(params.weights, params.weight_dtype, slot)
                           : 1;
  const u32 locals = ptx::ballot(is_local);
  const bool exists = chunk < u32(params.chunks);
  const auto *outputs = reinterpret_cast<const uint4 *>(params.outputs);
  float sums[8] = {};
#pragma unroll 1
  for (int first = 0; first < params.top_k; first += kLoads) {
    uint4 chunks[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const u32 row = u32(from_lane(place, first + i));
      if (exists && (locals >> (first + i) & 1) != 0)
        chunks[i] = ptx::load_fresh(outputs + row * u64(params.chunks) + chunk);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      add_chunk(sums, chunks[i], from_lane(weight, first + i));
  }
  if (!exists)
    return;
  if (params.addend != nullptr)
    add_chunk(sums,
              reinterpret_cast<const uint4 *>(params.addend + token * params.addend_stride)[chunk],
              1);
  reinterpret_cast<uint4 *>(params.out + token * params.out_stride)[chunk] =
      format::pack_chunk<Format>(sums);
}

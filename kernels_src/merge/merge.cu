// Merges the results of attention over disjoint keys.
//
// A group of lanes within one warp has a row, and each lane chunks of eight channels. The result
// may be one of the parts: a lane writes only channels that it has read, and a warp barrier
// separates the reads of a row's lse from its write.
//
// A variant defines FORMAT.
#include "common/kernel.cuh"
#include "common/softmax.cuh"
#include "merge/params.h"

namespace {

using Format = format::FORMAT;

constexpr int kThreads = 256;

// Some libraries mark an empty row with plus infinity.
DEVICE float read_lse(const PartParams &part, int token, int head) {
  const float lse = *reinterpret_cast<const float *>(row_address(part.lse, token, head));
  return lse == -minus_infinity() ? minus_infinity() : lse;
}

// Returns the sum of the parts' weights.
DEVICE float merge_chunk(const MergeParams &params, int token, int head, int chunk, float largest) {
  float total = 0, sums[8] = {};
#pragma unroll 2
  for (int i = 0; i < params.part_count; ++i) {
    const PartParams &part = params.parts[i];
    float values[8];
    format::unpack_chunk<Format>(
        values, reinterpret_cast<const uint4 *>(row_address(part.out, token, head))[chunk]);
    const float weight = ptx::exp2((read_lse(part, token, head) - largest) * params.to_base2);
    total += weight;
    // An empty part's values may be anything.
#pragma unroll
    for (int j = 0; j < 8; ++j)
      sums[j] = weight != 0 ? fmaf(weight, values[j], sums[j]) : sums[j];
  }
  const float factor = total != 0 ? ptx::reciprocal(total) : 0.0f;
#pragma unroll
  for (int j = 0; j < 8; ++j)
    sums[j] *= factor;
  reinterpret_cast<uint4 *>(row_address(params.result.out, token, head))[chunk] =
      format::pack_chunk<Format>(sums);
  return total;
}

} // namespace

KERNEL_TRAITS(.op = "merge", .role = "merge", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(MergeParams), .threads = kThreads, .blocks_per_sm = 4,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(MergeProperties, .dtype = Format::kDtype, .head_dim = {8, 1 << 16, 8})

KERNEL_ENTRY(MergeParams, 48) {
  await_previous_kernel();
  const int lanes = 1 << params.lane_shift, first_chunk = int(threadIdx.x) & (lanes - 1);
  const u32 row = blockIdx.x * (kThreads >> params.lane_shift) + (threadIdx.x >> params.lane_shift);
  const bool exists = row < u32(params.rows);
  const int token = int(divide(row, params.heads)), head = int(row - token * params.heads.value);
  float largest = kLowestScore, total = 0;
  for (int i = 0; i < params.part_count && exists; ++i)
    largest = fmaxf(largest, read_lse(params.parts[i], token, head));
#pragma unroll 1
  for (int chunk = first_chunk; chunk < params.head_dim / 8 && exists; chunk += lanes)
    total = merge_chunk(params, token, head, chunk, largest);
  ptx::sync_warp();
  if (exists && first_chunk == 0 && params.result.lse.data != nullptr)
    *reinterpret_cast<float *>(row_address(params.result.lse, token, head)) =
        fmaf(ptx::log2(total), ptx::reciprocal(params.to_base2), largest);
}

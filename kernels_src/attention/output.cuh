// Where results go: to the caller's output, or to the workspace until they are combined.
#pragma once

#include "attention/params.h"
#include "attention/softmax.cuh"
#include "ptx/memory.cuh"

DEVICE char *row_address(const RowParams &rows, int token, int head) {
  return rows.data + token * rows.token_stride + head * rows.head_stride;
}

// Writes four channels of a finished row; the thread with channel 0 writes its log-sum-exp too.
DEVICE void store_result(const AttentionParams &params, int token, int head, int channel,
                         const Partial &result) {
  const float norm = result.sum == 0 ? 0.0f : ptx::reciprocal(result.sum);
  const float4 y = {result.values.x * norm, result.values.y * norm, result.values.z * norm,
                    result.values.w * norm};
  const uint2 packed = params.out_dtype == KERNEL_FP16
                           ? uint2{format::fp16::pack(y.x, y.y), format::fp16::pack(y.z, y.w)}
                           : uint2{format::bf16::pack(y.x, y.y), format::bf16::pack(y.z, y.w)};
  reinterpret_cast<uint2 *>(row_address(params.out, token, head))[channel / 4] = packed;
  // An empty row has a sum of zero, whose logarithm is minus infinity.
  if (channel == 0 && params.lse.data != nullptr)
    *reinterpret_cast<float *>(row_address(params.lse, token, head)) =
        (result.largest + ptx::log2(result.sum)) * params.lse_scale;
}

// Four channels of one head in a workspace slot.
class PartialCell {
public:
  DEVICE PartialCell(const AttentionParams &params, int slot, int head, int channel)
      : leads_row_(channel == 0) {
    const i64 row = i64(slot) * params.q_heads + head;
    values_ = reinterpret_cast<float4 *>(params.partial_values + row * params.head_dim_v + channel);
    stats_ = reinterpret_cast<float2 *>(params.partial_stats) + row;
  }

  DEVICE void store(const Partial &partial) const {
    *values_ = partial.values;
    if (leads_row_)
      *stats_ = {partial.largest, partial.sum};
  }

  DEVICE Partial load() const {
    const float2 stats = ptx::load_fresh(stats_);
    return {stats.x, stats.y, ptx::load_fresh(values_)};
  }

private:
  bool leads_row_;
  float4 *values_;
  float2 *stats_;
};

// Where results go: to the caller's output, or to the workspace until they are combined.
#pragma once

#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "ptx/memory.cuh"

DEVICE char *row_address(const RowParams &rows, int token, int head) {
  return rows.data + u32(token) * u64(rows.token_stride) + u32(head) * u64(rows.head_stride);
}

// Adds what belongs to a whole row: the part of ALiBi that all keys share, and the sink.
DEVICE Partial complete_row(const AttentionParams &params, int head, int lag, Partial row) {
  if (params.alibi_slopes != nullptr && row.sum != 0)
    row.base -= ptx::load_constant(params.alibi_slopes + head) * kLog2E * float(lag);
  if (params.sinks == nullptr)
    return row;
  const float sink = ptx::load_constant(params.sinks + head) * kLog2E;
  return merge<2>({row, {sink, 1, {}}});
}

// Four channels of a finished row. The cell with channel 0 has the log-sum-exp too.
class ResultCell {
public:
  DEVICE ResultCell(const AttentionParams &params, int token, int head, int channel)
      : params_(params), head_(head),
        values_(reinterpret_cast<uint2 *>(row_address(params.out, token, head)) + u32(channel) / 4),
        token_(channel == 0 && params.lse.data != nullptr ? token : -1) {}

  DEVICE void store(const Partial &keys, int lag) const {
    const Partial row = params_.has_options ? complete_row(params_, head_, lag, keys) : keys;
    const float norm = row.sum == 0 ? 0.0f : ptx::reciprocal(row.sum);
    const float4 y = {row.values.x * norm, row.values.y * norm, row.values.z * norm,
                      row.values.w * norm};
    *values_ = params_.out_dtype == KERNEL_FP16
                   ? uint2{format::fp16::pack(y.x, y.y), format::fp16::pack(y.z, y.w)}
                   : uint2{format::bf16::pack(y.x, y.y), format::bf16::pack(y.z, y.w)};
    // An empty row has a sum of zero, whose logarithm is minus infinity.
    if (token_ >= 0)
      *reinterpret_cast<float *>(row_address(params_.lse, token_, head_)) =
          (row.base + ptx::log2(row.sum)) * params_.lse_scale;
  }

private:
  const AttentionParams &params_;
  int head_;
  uint2 *values_;
  int token_; // -1 if it writes no log-sum-exp
};

// Four channels of one head in a workspace slot.
class PartialCell {
public:
  DEVICE PartialCell(const AttentionParams &params, int slot, int head, int channel)
      : leads_row_(channel == 0) {
    const u32 row = u32(slot * params.q_heads + head); // the loader keeps it below 2^31
    values_ = reinterpret_cast<float4 *>(params.partial_values + channel +
                                         u64(row) * u32(params.head_dim_v));
    stats_ = reinterpret_cast<float2 *>(params.partial_stats) + row;
  }

  DEVICE void store(const Partial &partial) const {
    *values_ = partial.values;
    if (leads_row_)
      *stats_ = {partial.base, partial.sum};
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

// Where results go: to the caller's output, or to the workspace until they are combined.
#pragma once

#include "attention/params.h"
#include "common/kv/request.cuh"
#include "common/kv/scales.cuh"

struct ResultRow {
  int token;
  int head;
  int request;
  int lag; // for ALiBi: how far the query stands from its anchor
};

DEVICE bool has_alibi(const AttentionParams &params) {
  return params.has_options && params.alibi_slopes != nullptr;
}

// In base 2.
DEVICE float slope_of(const AttentionParams &params, int request, int head) {
  return kLog2E *
         ptx::load_constant(params.alibi_slopes + i64(request) * params.alibi_stride + head);
}

// The visible key that ALiBi favours most. Distances are taken from there, where they are exact.
DEVICE int alibi_anchor(const AttentionParams &params, const Request &request, int query) {
  const Span keys = visible_keys(&params, &request, query, query);
  return params.alibi_is_symmetric ? clamped(request.position + query, keys.begin, keys.end - 1)
                                   : keys.end - 1;
}

DEVICE ResultRow result_row(const AttentionParams &params, const Request &request, int query,
                            int head) {
  ResultRow row = {request.first_query + query, head, request.index};
  if (has_alibi(params)) {
    const int lag = request.position + query - alibi_anchor(params, request, query);
    row.lag = params.alibi_is_symmetric ? max(lag, -lag) : lag;
  }
  return row;
}

// Adds what belongs to a whole row: the part of ALiBi that all keys share, and the sink. Returns
// the factor from the row's sums to its result.
DEVICE float finish_row(const AttentionParams &params, const ResultRow &row, float base, float sum,
                        bool writes_lse) {
  Partial total = {base, sum, {1, 0, 0, 0}};
  if (has_alibi(params) && sum != 0)
    total.base -= slope_of(params, row.request, row.head) * float(row.lag);
  if (params.has_options && params.sinks != nullptr) {
    const float sink = load_float(params.sinks, params.sink_dtype, row.head) * kLog2E;
    const float top = fmaxf(total.base, sink);
    // exp2 flushes subnormals, which a large sum would bring back into bf16's range.
    const float root = ptx::exp2(0.5f * (total.base - top)), share = root * root;
    total = {top, fmaf(share, sum, ptx::exp2(sink - top)), {share, 0, 0, 0}};
  }
  // An empty row has a sum of zero, whose logarithm is minus infinity.
  if (writes_lse && params.lse.data != nullptr)
    *reinterpret_cast<float *>(row_address(params.lse, row.token, row.head)) =
        (total.base + ptx::log2(total.sum)) * params.lse_scale;
  return total.sum == 0 ? 0.0f : total.values.x * ptx::reciprocal(total.sum);
}

DEVICE bool shapes_output(const AttentionParams &params) {
  return params.has_options && params.shaping.scale != 0;
}

// The factor that a shaped row gets last.
DEVICE float output_scale(const AttentionParams &params, const ResultRow &row) {
  const ShapingParams &shaping = params.shaping;
  if (!shapes_output(params) || shaping.scales.data == nullptr)
    return shaping.scale;
  const int kv_head = int(divide(u32(row.head), params.queries.q_per_kv));
  const float own = head_scale(shaping.scales, row.request, kv_head);
  return shaping.scale * (shaping.divides ? ptx::reciprocal(own) : own);
}

DEVICE float4 shape_channels(const AttentionParams &params, int head, float scale, int channel,
                             float4 y) {
  const ShapingParams &shaping = params.shaping;
  const u32 at = u32(head * params.head_dim_v + channel);
  if (shaping.shift != nullptr)
    y = plus(y, load_four(shaping.shift + at));
  if (shaping.smooth != nullptr)
    y = times(y, load_four(shaping.smooth + at));
  const auto limit = [&](float value) {
    const float scaled = value * scale;
    return scaled < shaping.min ? shaping.min : scaled > shaping.max ? shaping.max : scaled;
  };
  return {limit(y.x), limit(y.y), limit(y.z), limit(y.w)};
}

// Four channels of the output row at `target`, whose output_scale() is `scale`.
DEVICE void store_channels(const AttentionParams &params, char *target, int head, float scale,
                           int channel, float4 y) {
  if (shapes_output(params))
    y = shape_channels(params, head, scale, channel, y);
  if (!params.has_options || params.out_dtype <= CUBINET_BF16) {
    reinterpret_cast<uint2 *>(target)[u32(channel) / 4] =
        params.out_dtype == CUBINET_FP16
            ? uint2{format::fp16::pack(y.x, y.y), format::fp16::pack(y.z, y.w)}
            : uint2{format::bf16::pack(y.x, y.y), format::bf16::pack(y.z, y.w)};
    return;
  }
  reinterpret_cast<u32 *>(target)[u32(channel) / 4] =
      params.out_dtype == CUBINET_INT8 ? format::int8::encode(y, -128) : format::e4m3::encode(y);
}

// Four channels of a finished row. The cell with channel 0 has the log-sum-exp too.
class ResultCell {
public:
  DEVICE ResultCell(const AttentionParams &params, const ResultRow &row, int channel)
      : params_(params), row_(row), channel_(channel),
        target_(row_address(params.out, row.token, row.head)) {}

  DEVICE void store(const Partial &keys) const {
    const float factor = finish_row(params_, row_, keys.base, keys.sum, channel_ == 0);
    store_channels(params_, target_, row_.head, output_scale(params_, row_), channel_,
                   times(keys.values, factor));
  }

private:
  const AttentionParams &params_;
  ResultRow row_;
  int channel_;
  char *target_;
};

// Four channels of a row of the workspace. The loader keeps the rows' count below 2^31.
class PartialCell {
public:
  DEVICE PartialCell(const AttentionParams &params, int row, int channel)
      : leads_row_(channel == 0),
        values_(reinterpret_cast<float4 *>(params.partial_values + channel +
                                           u64(u32(row)) * u32(params.head_dim_v))),
        stats_(reinterpret_cast<float2 *>(params.partial_stats) + u32(row)) {}

  DEVICE void store(const Partial &partial) const {
    store_values(0, partial.values);
    if (leads_row_)
      store_stats(partial.base, partial.sum);
  }

  DEVICE Partial load() const {
    const float2 stats = load_stats();
    return {stats.x, stats.y, load_values(0)};
  }

  // Of the cell that many channels further on.
  DEVICE void store_values(int channels, float4 values) const { values_[channels / 4] = values; }
  DEVICE void store_value(int channels, float value) const {
    reinterpret_cast<float *>(values_)[channels] = value;
  }
  DEVICE float4 load_values(int channels) const { return ptx::load_fresh(values_ + channels / 4); }

  // The row's base and sum.
  DEVICE void store_stats(float base, float sum) const { *stats_ = {base, sum}; }
  DEVICE float2 load_stats() const { return ptx::load_fresh(stats_); }

private:
  bool leads_row_;
  float4 *values_;
  float2 *stats_;
};

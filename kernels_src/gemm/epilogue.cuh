// From sums to the caller's y: scales, bias, activation and the store. A cell is four adjacent
// channels of one token.
#pragma once

#include "common/activation/functions.cuh"
#include "common/formats.cuh"
#include "gemm/dense/epilogue.cuh"
#include "gemm/grouped/epilogue.cuh"
#include "gemm/tiles.cuh"
#include "ptx/memory.cuh"

// y = activation(sum * factor + bias)
struct alignas(8) EpilogueTerms {
  float factor;
  float bias;
};

// What a channel's EpilogueTerms is made from. Kernels load it at their start and use it at their
// end, where it then costs no wait.
class EpilogueInputs {
public:
  DEVICE EpilogueInputs(const GemmParams &params, int channel) {
    const OutputParams &out = params.out;
    const u32 own = u32(row_of_channel(params, min(channel, params.n - 1)));
    if (DENSE != 2 && out.channel_scales != nullptr)
      scale_ = ptx::load_constant(out.channel_scales + own * out.channel_scale_stride);
    if (out.bias != nullptr)
      bias_ = ptx::load_constant(out.bias + own);
    if (!kDense && out.global_scale != nullptr)
      global_ = ptx::load_constant(out.global_scale);
    if (!kDense && params.packed.header != nullptr)
      tag_ = ptx::load_constant(reinterpret_cast<const u64 *>(params.packed.header));
  }

  // A buffer that was not packed as the caller says gives NaN.
  DEVICE EpilogueTerms terms(const GemmParams &params) const {
    const OutputParams &out = params.out;
    const float factor =
        out.alpha * scale_ * (out.global_divides ? ptx::reciprocal(global_) : global_);
    return {tag_ == params.packed.tag ? factor : __uint_as_float(0x7fffffff),
            out.dtype == CUBINET_FP16 ? format::fp16::first(bias_) : format::bf16::first(bias_)};
  }

private:
  float scale_ = 1;
  u32 bias_ = 0;
  float global_ = 1;
  u64 tag_ = 0;
};

template <int kCount>
DEVICE void activate(float (&values)[kCount][4], int activation) {
  if (activation == CUBINET_ACTIVATION_RELU) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i)
      values[i / 4][i % 4] = relu(values[i / 4][i % 4]);
  } else if (activation == CUBINET_ACTIVATION_GELU_TANH) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i)
      values[i / 4][i % 4] = gelu(values[i / 4][i % 4]);
  }
}

DEVICE void add_cell(float4 &sums, float4 more) {
  sums = {sums.x + more.x, sums.y + more.y, sums.z + more.z, sums.w + more.w};
}

// Cells of the same channels, which must start inside y. Their tokens are `step` apart, and those
// from `end` on are dropped.
template <int kCount>
DEVICE void store_cells(const GemmParams &params, int token, int step, int end, int channel,
                        const float4 (&sums)[kCount], const EpilogueTerms *epilogue_terms) {
  const OutputParams &out = params.out;
  float y[kCount][4];
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    const float4 &cell = sums[i / 4];
    y[i / 4][i % 4] = fmaf(i % 4 == 0   ? cell.x
                           : i % 4 == 1 ? cell.y
                           : i % 4 == 2 ? cell.z
                                        : cell.w,
                           epilogue_terms[i % 4].factor, epilogue_terms[i % 4].bias);
  }
  if constexpr (kDense || kGrouped) {
#pragma unroll
    for (int cell = 0; cell < kCount; ++cell)
      if (kGrouped && token + cell * step < end)
        finish_grouped<4>(params, token + cell * step, channel,
                          {{y[cell][0], y[cell][1], y[cell][2], y[cell][3]}});
      else if (token + cell * step < end)
        finish_dense_cell(params, token + cell * step, channel, y[cell]);
    return;
  }
  activate(y, out.activation);
  u32 pairs[kCount][2];
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    const float *pair = &y[i / 2][i % 2 * 2];
    pairs[i / 2][i % 2] = out.dtype == CUBINET_FP16 ? format::fp16::pack(pair[0], pair[1])
                                                    : format::bf16::pack(pair[0], pair[1]);
  }
  const auto target = [&](int cell) {
    return reinterpret_cast<u16 *>(out.y + (token + cell * step) * out.stride) + channel;
  };
  if (out.is_aligned == 0) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i)
      if (token + i / 4 * step < end && channel + i % 4 < params.n)
        target(i / 4)[i % 4] = u16(pairs[i / 4][i % 4 / 2] >> i % 2 * 16);
    return;
  }
#pragma unroll
  for (int cell = 0; cell < kCount; ++cell)
    if (token + cell * step < end)
      *reinterpret_cast<uint2 *>(target(cell)) = {pairs[cell][0], pairs[cell][1]};
}

DEVICE void store_cell(const GemmParams &params, int token, int channel, float4 sums,
                       const EpilogueTerms *epilogue_terms) {
  store_cells<1>(params, token, 0, token + 1, channel, {sums}, epilogue_terms);
}

DEVICE float *partial_sum(const GemmParams &params, u32 part, int token, int channel) {
  const u64 row = part * u32(params.m) + u32(token);
  return params.out.partials + row * u32(params.out.partial_stride) + channel;
}

DEVICE float4 *partial_cell(const GemmParams &params, u32 part, int token, int channel) {
  return reinterpret_cast<float4 *>(partial_sum(params, part, token, channel));
}

// To y or, if the block has only a part of K, to the workspace.
DEVICE void deliver_value(const GemmParams &params, int token, int channel, float sum,
                          EpilogueTerms terms) {
  const OutputParams &out = params.out;
  float y = fmaf(sum, terms.factor, terms.bias);
  if (kGrouped)
    return finish_grouped<1>(params, token, channel, {{y}});
  if (out.activation != CUBINET_ACTIVATION_NONE)
    y = out.activation == CUBINET_ACTIVATION_RELU ? relu(y) : gelu(y);
  if (out.partials != nullptr)
    *partial_sum(params, blockIdx.y, token, channel) = sum;
  else
    reinterpret_cast<u16 *>(out.y + token * out.stride)[channel] =
        u16(out.dtype == CUBINET_FP16 ? format::fp16::pack(y, 0) : format::bf16::pack(y, 0));
}

// The same for a cell. Those outside y are dropped.
DEVICE void deliver_cell(const GemmParams &params, int token, int channel, float4 sums,
                         const EpilogueTerms *epilogue_terms) {
  if (token >= params.m || channel >= params.n)
    return;
  if (params.out.partials != nullptr)
    *partial_cell(params, blockIdx.y, token, channel) = sums;
  else
    store_cell(params, token, channel, sums, epilogue_terms);
}

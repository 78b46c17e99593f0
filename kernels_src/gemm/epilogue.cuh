// From sums to the caller's y: scales, bias, activation and the store. A cell is four adjacent
// channels of one token.
#pragma once

#include "common/activation/functions.cuh"
#include "common/formats.cuh"
#include "gemm/fused.cuh"
#include "gemm/tiles.cuh"
#include "ptx/memory.cuh"

// What a channel's EpilogueTerms is made from. Kernels load it at their start and use it at their
// end, where it then costs no wait.
class EpilogueInputs {
public:
  DEVICE EpilogueInputs(const GemmParams &params, Channel channel) {
    const OutputParams &out = params.out;
    const SideParams &to_ups = params.to_ups;
    const u32 own = u32(min(channel.index, params.n - 1));
    if (DENSE != 2 && out.channel_scales != nullptr)
      scale_ = ptx::load_constant(on_side(out.channel_scales, channel.side, to_ups.scales) +
                                  own * out.channel_scale_stride);
    if (out.bias != nullptr)
      bias_ = ptx::load_constant(on_side(out.bias, channel.side, to_ups.bias) +
                                 u64(own) * u32(out.channel_step));
    if (!kDense && out.global_scale != nullptr)
      global_ = ptx::load_constant(out.global_scale);
    if (!kDense && params.packed.header != nullptr)
      tag_ = ptx::load_constant(reinterpret_cast<const u64 *>(
          on_side(params.packed.header, channel.side, to_ups.header)));
  }

  // A buffer that was not packed as the caller says gives NaN.
  DEVICE EpilogueTerms terms(const GemmParams &params) const {
    const OutputParams &out = params.out;
    const float factor =
        out.alpha * scale_ * (out.global_divides ? ptx::reciprocal(global_) : global_);
    return {tag_ == params.packed.tag ? factor : __uint_as_float(0x7fffffff),
            decode_result(params, bias_)};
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

template <int kCount>
DEVICE SideSums<kCount, 4> sums_of_cells(const float4 (&cells)[kCount],
                                         const EpilogueTerms *terms) {
  SideSums<kCount, 4> sums = {{}, terms};
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    const float4 &cell = cells[i / 4];
    sums.of[i] = i % 4 == 0 ? cell.x : i % 4 == 1 ? cell.y : i % 4 == 2 ? cell.z : cell.w;
  }
  return sums;
}

// Where nothing is fused. The cells have the same channels, which must start inside y.
template <int kCount>
DEVICE void store_cells(const GemmParams &params, Tokens tokens, int channel,
                        const SideSums<kCount, 4> &sums) {
  const OutputParams &out = params.out;
  float y[kCount][4];
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i)
    y[i / 4][i % 4] = fmaf(sums.of[i], sums.terms[i % 4].factor, sums.terms[i % 4].bias);
  activate(y, out.activation);
  u32 pairs[kCount][2];
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    const float *pair = &y[i / 2][i % 2 * 2];
    pairs[i / 2][i % 2] = out.dtype == CUBINET_FP16 ? format::fp16::pack(pair[0], pair[1])
                                                    : format::bf16::pack(pair[0], pair[1]);
  }
  const auto target = [&](int cell) {
    return reinterpret_cast<u16 *>(out.y + tokens[cell] * out.stride) + channel;
  };
  if (out.is_aligned == 0) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i)
      if (tokens.has(i / 4) && channel + i % 4 < params.n)
        target(i / 4)[i % 4] = u16(pairs[i / 4][i % 4 / 2] >> i % 2 * 16);
    return;
  }
#pragma unroll
  for (int cell = 0; cell < kCount; ++cell)
    if (tokens.has(cell))
      *reinterpret_cast<uint2 *>(target(cell)) = {pairs[cell][0], pairs[cell][1]};
}

// A portable grouped kernel has no code for the other case. With just this comparison, the compiler
// lays the plain case first.
DEVICE bool is_fused(const GemmParams &params) {
  return kGrouped || params.out.is_fused == 1;
}

DEVICE void store_cell(const GemmParams &params, int token, int channel, const SideSums<1, 4> &sums,
                       const SideSums<1, 4> &ups) {
  if (is_fused(params))
    finish_fused(params, {token, 0, token + 1}, channel, sums, ups);
  else
    store_cells(params, {token, 0, token + 1}, channel, sums);
}

DEVICE float *partial_sum(const GemmParams &params, u32 part, int token, Channel channel) {
  const u64 row = (u64(part * u32(params.m) + u32(token)) << params.is_gated) + u32(channel.side);
  return params.out.partials + row * u32(params.out.partial_stride) + channel.index;
}

DEVICE float4 *partial_cell(const GemmParams &params, u32 part, int token, Channel channel) {
  return reinterpret_cast<float4 *>(partial_sum(params, part, token, channel));
}

// Whether a narrow kernel has nothing to do with a sum but scale it and store it.
DEVICE bool is_plain_value(const GemmParams &params) {
  return !is_fused(params) && params.out.activation == CUBINET_ACTIVATION_NONE &&
         params.out.partials == nullptr;
}

DEVICE void deliver_plain_value(const GemmParams &params, int token, int channel, float sum,
                                EpilogueTerms terms) {
  const OutputParams &out = params.out;
  const float y = fmaf(sum, terms.factor, terms.bias);
  reinterpret_cast<u16 *>(out.y + token * out.stride)[channel] =
      u16(out.dtype == CUBINET_FP16 ? format::fp16::pack(y, 0) : format::bf16::pack(y, 0));
}

// To y or, if the block has only a part of K, to the workspace.
DEVICE void deliver_fused_value(const GemmParams &params, int token, int channel,
                                const SideSums<1, 1> &sum, const SideSums<1, 1> &up) {
  if (params.out.partials == nullptr)
    return finish_fused(params, {token, 0, token + 1}, channel, sum, up);
  *partial_sum(params, blockIdx.y, token, {0, channel}) = sum.of[0];
  if (params.is_gated)
    *partial_sum(params, blockIdx.y, token, {1, channel}) = up.of[0];
}

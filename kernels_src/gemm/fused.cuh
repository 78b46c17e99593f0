// The end of a fused epilogue: any activation, its gate, the residual, and a store in 16 or 32
// bits. Each result is read from the residual and written by one thread, once, so the two may be
// the same matrix.
#pragma once

#include "common/activation/functions.cuh"
#include "gemm/tiles.cuh"

// y = activation(sum * factor + bias)
struct alignas(8) EpilogueTerms {
  float factor;
  float bias;
};

// Tokens that are `step` apart. Those from `end` on are dropped.
struct Tokens {
  int first;
  int step;
  int end;

  DEVICE int operator[](int i) const { return first + i * step; }
  DEVICE bool has(int i) const { return (*this)[i] < end; }
};

// Adjacent items, which move at once.
template <class Item, int kCount>
struct alignas(kCount * sizeof(Item)) Run {
  Item items[kCount];
};

// Unless the matrix is aligned, only the first `count` of a run may exist.
template <class Item, int kCount>
DEVICE void store_run(char *row, int column, const Run<Item, kCount> &run, int count,
                      bool is_aligned) {
  Item *target = reinterpret_cast<Item *>(row) + column;
  if (is_aligned) {
    *reinterpret_cast<Run<Item, kCount> *>(target) = run;
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    if (i < count)
      target[i] = run.items[i];
}

template <int kCount>
DEVICE Run<u16, kCount> load_run(const char *row, int column, int count, bool is_aligned) {
  const u16 *source = reinterpret_cast<const u16 *>(row) + column;
  if (is_aligned)
    return *reinterpret_cast<const Run<u16, kCount> *>(source);
  Run<u16, kCount> run = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    if (i < count)
      run.items[i] = source[i];
  return run;
}

DEVICE float decode_result(const GemmParams &params, u32 bits) {
  return params.out.dtype == CUBINET_FP16 ? format::fp16::first(bits) : format::bf16::first(bits);
}

template <int kCount>
DEVICE void store_results(const GemmParams &params, int token, int channel,
                          const Run<float, kCount> &y) {
  const OutputParams &out = params.out;
  char *row =
      out.y + row_of_y(params, token) * out.stride + (kDense ? blockIdx.y * params.batch.y : 0);
  if (params.fusion.has_fp32_y)
    return store_run(row, channel, y, params.n - channel, out.is_aligned);
  Run<u16, kCount> rounded;
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    rounded.items[i] = u16(out.dtype == CUBINET_FP16 ? format::fp16::pack(y.items[i], 0)
                                                     : format::bf16::pack(y.items[i], 0));
  store_run(row, channel, rounded, params.n - channel, out.is_aligned);
}

// The sums of one side, for kCount adjacent channels of each of kRows tokens.
template <int kRows, int kCount>
struct SideSums {
  float of[kRows * kCount];
  const EpilogueTerms *terms; // of those channels

  DEVICE void apply_terms(const float (&weights)[kRows]) {
#pragma unroll
    for (int i = 0; i < kRows * kCount; ++i)
      of[i] = fmaf(of[i], terms[i % kCount].factor, terms[i % kCount].bias) * weights[i / kCount];
  }
};

DEVICE float weight_of_token(const GemmParams &params, int token) {
  if (!kGrouped || Product::of(params).group->slot_weights == nullptr)
    return 1;
  const Product &product = Product::of(params);
  return load_float(product.group->slot_weights, product.group->weight_dtype,
                    u32(product.slot_of(token)));
}

// The channels start inside y. `ups` count only with a gate.
template <int kRows, int kCount>
DEVICE void finish_fused(const GemmParams &params, Tokens tokens, int channel,
                         SideSums<kRows, kCount> y, SideSums<kRows, kCount> ups) {
  const MatrixParams &residual = params.fusion.residual;
  Run<u16, kCount> addends[kRows] = {};
  float weights[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    weights[i] = weight_of_token(params, tokens[i]);
    if (residual.data != nullptr && tokens.has(i))
      addends[i] = load_run<kCount>(residual.data + tokens[i] * residual.stride, channel,
                                    params.n - channel, params.out.is_aligned);
  }
  y.apply_terms(weights);
  apply_activation(y.of, params.fusion.function);
  if (params.is_gated) {
    ups.apply_terms(weights);
    multiply_by_ups(y.of, ups.of, params.fusion.function);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    Run<float, kCount> run;
#pragma unroll
    for (int j = 0; j < kCount; ++j)
      run.items[j] =
          y.of[i * kCount + j] +
          (residual.data != nullptr ? decode_result(params, addends[i].items[j]) : -0.0f);
    if (tokens.has(i))
      store_results(params, tokens[i], channel, run);
  }
}

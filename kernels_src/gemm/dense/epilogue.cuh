// The end of the epilogue with dense weights: any activation, its gate, the residual, and a store
// in 16 or 32 bits. Each result is read from the residual and written by one thread, once, so the
// two may be the same matrix.
#pragma once

#include "common/activation/functions.cuh"
#include "gemm/params.h"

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

// From a row of `width` 16-bit columns.
template <int kCount>
DEVICE Run<float, kCount> load_results(const GemmParams &params, const char *row, int column,
                                       int width) {
  const auto stored = load_run<kCount>(row, column, width - column, params.out.is_aligned);
  Run<float, kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    values.items[i] = params.out.dtype == CUBINET_FP16 ? format::fp16::first(stored.items[i])
                                                       : format::bf16::first(stored.items[i]);
  return values;
}

// Of a row of y that has `width` columns.
template <int kCount>
DEVICE void store_results(const GemmParams &params, int token, int column, int width,
                          Run<float, kCount> y) {
  const OutputParams &out = params.out;
  const DenseParams &dense = params.dense;
  const bool is_fp16 = out.dtype == CUBINET_FP16;
  if (dense.residual.data != nullptr) {
    const auto residual = load_results<kCount>(
        params, dense.residual.data + token * dense.residual.stride, column, width);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      y.items[i] += residual.items[i];
  }
  char *row = out.y + token * out.stride + blockIdx.y * dense.y_batch_stride;
  if (dense.has_fp32_y)
    return store_run(row, column, y, width - column, out.is_aligned);
  Run<u16, kCount> rounded;
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    rounded.items[i] =
        u16(is_fp16 ? format::fp16::pack(y.items[i], 0) : format::bf16::pack(y.items[i], 0));
  store_run(row, column, rounded, width - column, out.is_aligned);
}

// The cell starts inside the matrix, and has its factor and bias.
DEVICE void finish_dense_cell(const GemmParams &params, int token, int channel,
                              const float (&cell)[4]) {
  if (params.dense.gating == GATING_NONE) {
    Run<float, 4> y = {{cell[0], cell[1], cell[2], cell[3]}};
    apply_activation(y.items, params.dense.function);
    store_results(params, token, channel, params.n, y);
  } else {
    Run<float, 2> y = {{cell[0], cell[2]}};
    apply_gated(y.items, {cell[1], cell[3]}, params.dense.function);
    store_results(params, token, channel / 2, params.n / 2, y);
  }
}

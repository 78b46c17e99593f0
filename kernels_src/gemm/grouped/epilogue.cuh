// The end of the epilogue in a grouped GEMM (product.cuh).
#pragma once

#include "gemm/dense/epilogue.cuh"
#include "gemm/grouped/product.cuh"

// Adjacent results, which start inside the matrix and have their factor and bias.
template <int kCount>
DEVICE void finish_grouped(const GemmParams &params, int token, int channel, Run<float, kCount> y) {
  const Product &product = Product::of(params);
  const GroupedParams &all = *product.all;
  const int row = row_of_y(product, token);
  if (all.slot_weights != nullptr) {
    const float weight =
        load_float(all.slot_weights, all.weight_dtype, u32(product.slot_of(token)));
    map_values(y.items, [&](float value) { return value * weight; });
  }
  if (product.is_gate)
    apply_gated(
        y.items,
        load_results<kCount>(params, params.out.y + row * params.out.stride, channel, params.n)
            .items,
        params.dense.function);
  else if (!all.is_gated)
    apply_activation(y.items, params.dense.function);
  store_results(params, row, channel, params.n, y);
}

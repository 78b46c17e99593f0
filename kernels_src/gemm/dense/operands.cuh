// The operands of a portable kernel for 16-bit weights. In a batch, block y has its own.
//
// A variant defines FORMAT, that of both.
#pragma once

#include "common/formats.cuh"
#include "gemm/tiles.cuh"

using Format = format::FORMAT;

DEVICE MatrixParams own_x(const GemmParams &params) {
  return {params.x.data + blockIdx.y * params.dense.x_batch_stride, params.x.stride};
}

DEVICE MatrixParams own_weights(const GemmParams &params) {
  return {params.w.data + blockIdx.y * params.dense.w_batch_stride, params.w.stride};
}

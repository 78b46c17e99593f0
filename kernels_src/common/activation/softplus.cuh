#pragma once

#include "common/activation/functions.cuh"

// log(1 + exp x). The series keeps the digits of small results, which the logarithm would lose.
DEVICE float softplus(float x) {
  const float u = ptx::exp2(-kLog2E * fabsf(x));
  const float series = u * (1 - u * (1 / 2.0f - u * (1 / 3.0f - u * (1 / 4.0f - u * 0.2f))));
  return relu(x) + (u < 0.06f ? series : ptx::log2(1 + u) * (1 / kLog2E));
}

// The activation functions, in fp32. NaN passes through each of them and through their limits.
#pragma once

#include "common/activation/params.h"
#include "common/softmax.cuh"

DEVICE float relu(float value) {
  return value < 0 ? 0 : value;
}

// (1 + tanh u) / 2 = 1 / (1 + exp(-2u)), which does not cancel for negative values.
DEVICE float gelu(float value) {
  constexpr float kLinear = -2 * 0.7978845608f * 1.4426950409f, kCubic = kLinear * 0.044715f;
  return value * ptx::reciprocal(1 + ptx::exp2(value * fmaf(value * value, kCubic, kLinear)));
}

DEVICE float sigmoid(float value) {
  return ptx::reciprocal(1 + ptx::exp2(-kLog2E * value));
}

DEVICE float at_most(float value, float limit) {
  return value > limit ? limit : value;
}

template <int kCount, class Function>
DEVICE void map_values(float (&values)[kCount], Function function) {
#pragma unroll
  for (float &value : values)
    value = function(value);
}

// The choice is made once for all the values.
template <int kCount>
DEVICE void apply_activation(float (&values)[kCount], const Nonlinearity &how) {
  if (how.kind == CUBINET_ACTIVATION_SILU || how.kind == CUBINET_ACTIVATION_SWIGLU_OAI) {
    const float slope = how.kind == CUBINET_ACTIVATION_SILU ? 1 : 1.702f;
    map_values(values, [&](float g) {
      const float limited = at_most(g, how.gate_limit);
      return limited * sigmoid(slope * limited);
    });
  } else if (how.kind == CUBINET_ACTIVATION_GELU_TANH) {
    map_values(values, [](float g) { return gelu(g); });
  } else if (how.kind == CUBINET_ACTIVATION_RELU || how.kind == CUBINET_ACTIVATION_RELU_SQUARED) {
    map_values(values, [&](float g) {
      return relu(g) * (how.kind == CUBINET_ACTIVATION_RELU ? 1 : relu(g));
    });
  } else if (how.kind == CUBINET_ACTIVATION_SIGMOID) {
    map_values(values, [](float g) { return sigmoid(g); });
  } else if (how.kind == CUBINET_ACTIVATION_SWIGLU_STEP) {
    map_values(values, [&](float g) { return at_most(g * sigmoid(g), how.gate_limit); });
  } else if (how.kind == CUBINET_ACTIVATION_SITU) {
    map_values(values, [&](float g) { return apply_soft_cap(g, how.gate_limit) * sigmoid(g); });
  }
}

// The gates have had their activation, and the result replaces them.
template <int kCount>
DEVICE void multiply_by_ups(float (&gates)[kCount], const float (&ups)[kCount],
                            const Nonlinearity &how) {
  if (how.kind == CUBINET_ACTIVATION_SITU) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      gates[i] *= apply_soft_cap(ups[i], how.up_limit);
    return;
  }
  const float offset = how.kind == CUBINET_ACTIVATION_SWIGLU_OAI ? 1 : 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    gates[i] *= offset - at_most(-at_most(ups[i], how.up_limit), how.up_limit);
}

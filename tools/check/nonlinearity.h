/* The activations, from their definitions. Shares no code with the kernels. */
#pragma once

#include "check/random.h"
#include "cubinet/enums.h"

typedef struct Curve {
  int kind;
  float gate_limit, up_limit; /* 0 for none */
} Curve;

/* Its limits are low enough to matter for values near 1. */
static inline Curve draw_curve(int turn, bool is_gated, Random *random) {
  const int kind = turn % (1 + (is_gated ? CUBINET_ACTIVATION_SITU : CUBINET_ACTIVATION_SILU));
  const bool has_limits =
      kind == CUBINET_ACTIVATION_SITU || (kind >= CUBINET_ACTIVATION_SILU && !one_in(random, 3));
  return (Curve){kind, has_limits ? 0.9F : 0, has_limits && is_gated ? 1.3F : 0};
}

static inline double logistic(double x) {
  return 1 / (1 + exp(-x));
}

static inline double activated(Curve curve, double g) {
  const double a = curve.gate_limit != 0 ? curve.gate_limit : INFINITY;
  switch (curve.kind) {
  case CUBINET_ACTIVATION_RELU:
    return fmax(g, 0);
  case CUBINET_ACTIVATION_GELU_TANH:
    return g / 2 * (1 + tanh(sqrt(2 / M_PI) * (g + 0.044715 * g * g * g)));
  case CUBINET_ACTIVATION_RELU_SQUARED:
    return g > 0 ? g * g : 0;
  case CUBINET_ACTIVATION_SIGMOID:
    return logistic(g);
  case CUBINET_ACTIVATION_SILU:
    return fmin(g, a) * logistic(fmin(g, a));
  case CUBINET_ACTIVATION_SWIGLU_OAI:
    return fmin(g, a) * logistic(1.702 * fmin(g, a));
  case CUBINET_ACTIVATION_SWIGLU_STEP:
    return fmin(g * logistic(g), a);
  case CUBINET_ACTIVATION_SITU:
    return a * tanh(g / a) * logistic(g);
  default:
    return g;
  }
}

static inline double gated(Curve curve, double g, double u) {
  const double b = curve.up_limit != 0 ? curve.up_limit : INFINITY;
  return activated(curve, g) *
         (curve.kind == CUBINET_ACTIVATION_SITU
              ? b * tanh(u / b)
              : fmax(fmin(u, b), -b) + (curve.kind == CUBINET_ACTIVATION_SWIGLU_OAI));
}

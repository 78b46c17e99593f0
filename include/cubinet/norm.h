/* out = weights * x / sqrt(mean(x * x) + epsilon), over each row or each group of its columns:
 * RMSNorm and its relatives. See docs/layers.md.
 *
 * Matrices are [m][n] of dtype, with rows that are aligned to 16 bytes. A stride of 0 stands for
 * packed rows. `sum` and a 16-bit `out` may each be x or the residual, with the same stride. */
#ifndef CUBINET_NORM_H
#define CUBINET_NORM_H

#include "cubinet/quantize.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The flags CUBINET_QUANTIZE_... are valid too. */
enum {
  CUBINET_NORM_CENTER = 4,          /* LayerNorm: the mean is taken from x first */
  CUBINET_NORM_OFFSET = 8,          /* the factors are 1 + weights */
  CUBINET_NORM_ROUND_FIRST = 16,    /* rounds to dtype before the weights, and before a gate */
  CUBINET_NORM_SHARED_WEIGHTS = 32, /* weights and bias are [group_size], for every group */
  CUBINET_NORM_GATE_FIRST = 64,     /* the gate multiplies x, not the result */
  CUBINET_NORM_SIGMOID_GATE = 128   /* by sigmoid(gate), not by silu(gate) */
};

typedef struct cubinet_norm_args {
  uint32_t size;
  uint32_t flags;             /* CUBINET_NORM_... */
  cubinet_dtype dtype;        /* CUBINET_FP16 or CUBINET_BF16 */
  cubinet_dtype out_dtype;    /* 0 for dtype; or CUBINET_E4M3 or CUBINET_NVFP4 */
  cubinet_dtype weight_dtype; /* of weights and bias: 0 for dtype, or CUBINET_FP32 */
  int32_t m;                  /* 0 does nothing */
  int32_t n;                  /* a multiple of 8 */
  int32_t group_size; /* 0 for n; or a multiple of 16 that divides it, of 128 if out is quantised */

  const void *x;
  int64_t x_stride;
  void *out;
  int64_t out_stride;
  const void *weights; /* [n], aligned to 16 bytes; or null */
  const void *bias;    /* the same; it is added after the weights */

  const void *residual; /* or null. x + residual, rounded to dtype, then takes the place of x */
  int64_t residual_stride;
  void *sum; /* receives that; or null */
  int64_t sum_stride;
  const void *gate; /* or null */
  int64_t gate_stride;

  /* With a quantised out_dtype, these mean what they do in cubinet_quantize_args. */
  cubinet_block_scales scales;
  void *nvfp4_scales;
  const float *global_scale;
  int32_t scale_layout;

  float epsilon; /* taken as it is, even if 0 */
  const char *kernel_name;
} cubinet_norm_args;

/* Says what the call would launch; see core.h. There is no workspace. */
CUBINET_EXPORT cubinet_status cubinet_norm_match(const cubinet_norm_args *args,
                                                 const cubinet_device *device, cubinet_plan *plan);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_norm(const cubinet_norm_args *args, void *stream);

#ifdef __cplusplus
}
#endif

#endif

/* out = activation(x), times `up` if it is gated. See docs/layers.md.
 *
 * Matrices are [m][n] of dtype, with rows that are aligned to 16 bytes. A stride of 0 stands for
 * packed rows. A 16-bit `out` may be x or up, with the same stride, unless x is interleaved. */
#ifndef CUBINET_ACTIVATION_H
#define CUBINET_ACTIVATION_H

#include "cubinet/quantize.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The flags CUBINET_QUANTIZE_... are valid too. No activation function has this one's value. */
enum { CUBINET_ACTIVATION_INTERLEAVED = 256 /* x is [m][n][2], each gate followed by its `up` */ };

typedef struct cubinet_activation_args {
  uint32_t size;
  uint32_t flags;          /* CUBINET_ACTIVATION_INTERLEAVED */
  cubinet_dtype dtype;     /* CUBINET_FP16 or CUBINET_BF16 */
  cubinet_dtype out_dtype; /* 0 for dtype; or CUBINET_E4M3 or CUBINET_NVFP4 */
  int32_t m;               /* 0 does nothing */
  int32_t n;               /* a multiple of 8 */

  const void *x;
  int64_t x_stride;
  const void *up; /* or null. For a fused [m][2 n], it is x + n and both strides are 2 n */
  int64_t up_stride;
  void *out;
  int64_t out_stride;

  /* With a quantised out_dtype, these mean what they do in cubinet_quantize_args. */
  cubinet_block_scales scales;
  void *nvfp4_scales;
  const float *global_scale;
  int32_t scale_layout;

  int32_t activation; /* CUBINET_ACTIVATION_..., in enums.h */
  float gate_limit;   /* its a and b; 0 for none */
  float up_limit;
  const char *kernel_name;
} cubinet_activation_args;

/* Says what the call would launch; see core.h. There is no workspace. */
CUBINET_EXPORT cubinet_status cubinet_activation_match(const cubinet_activation_args *args,
                                                       const cubinet_device *device,
                                                       cubinet_plan *plan);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_activation(const cubinet_activation_args *args, void *stream);

#ifdef __cplusplus
}
#endif

#endif

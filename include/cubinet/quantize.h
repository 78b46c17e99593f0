/* Quantises activations for cubinet_gemm. See docs/gemm.md. A stride of 0 stands for packed rows.
 */
#ifndef CUBINET_QUANTIZE_H
#define CUBINET_QUANTIZE_H

#include "cubinet/gemm.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CUBINET_QUANTIZE_POWERS_OF_TWO = 1, /* e4m3: scales are rounded up to one */
  CUBINET_QUANTIZE_GLOBAL_DIVIDES = 2 /* global_scale holds the reciprocal */
};

typedef struct cubinet_quantize_args {
  uint32_t size;
  uint32_t flags;          /* CUBINET_QUANTIZE_... */
  cubinet_dtype dtype;     /* of x: CUBINET_FP16 or CUBINET_BF16 */
  cubinet_dtype out_dtype; /* CUBINET_E4M3, _INT8 or _NVFP4 */
  int32_t m;               /* 0 does nothing */
  int32_t k;               /* a multiple of 8; of 16 for NVFP4 */
  const void *x;           /* [m][k], aligned to 16 bytes */
  int64_t x_stride;
  void *out; /* the same */
  int64_t out_stride;

  /* Written for e4m3, and one a row for int8. No two may share a place. */
  cubinet_block_scales scales;

  /* For NVFP4. The padding of a tiled layout is written too, with zeros. */
  void *nvfp4_scales;
  const float *global_scale; /* read; or null. For int8 it is a static scale */
  int32_t scale_layout;      /* CUBINET_SCALE_LAYOUT_... */
  int32_t unused;            /* must be 0 */
  const char *kernel_name;

  /* For int8 that is not symmetric; otherwise null. */
  int32_t *zero_points;             /* written, with the row_stride of scales */
  const int32_t *global_zero_point; /* read, with a global_scale: from -128 to 127 */
} cubinet_quantize_args;

/* Says what the call would launch; see core.h. There is no workspace. */
CUBINET_EXPORT cubinet_status cubinet_quantize_match(const cubinet_quantize_args *args,
                                                     const cubinet_device *device,
                                                     cubinet_plan *plan);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_quantize(const cubinet_quantize_args *args, void *stream);

#ifdef __cplusplus
}
#endif

#endif

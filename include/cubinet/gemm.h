/* y[m][n] = activation(alpha * x[m][k] * transposed w[n][k] + bias), with quantised or 16-bit
 * weights. See docs/gemm.md.
 *
 * A matrix's stride goes from one row to the next, and 0 stands for packed rows. */
#ifndef CUBINET_GEMM_H
#define CUBINET_GEMM_H

#include "cubinet/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CUBINET_GEMM_PORTABLE = 1,       /* only kernels that every target has */
  CUBINET_GEMM_ROW_SCALES = 2,     /* w_scales has a scale for each row of w, not for each 128 */
  CUBINET_GEMM_GLOBAL_DIVIDES = 4, /* x_global_scale holds the reciprocal */
  CUBINET_GEMM_FP32_OUT = 8,       /* y is fp32 */

  /* w and bias have n / 2 gates, then their ups; y is [m][n / 2]. With packed weights n / 2 is a
   * multiple of 64, and with scales of blocks one of 128. */
  CUBINET_GEMM_GATED = 16,
  CUBINET_GEMM_INTERLEAVED = 32 /* with that, and dense weights: each gate is followed by its up */
};

/* fp32 scales: of e4m3 one for each 128 columns, of int8 one for all (a k_stride of 0). These
 * strides mean what they say, so 0 shares a scale along its axis, and two zeros make one scale for
 * the whole tensor. */
typedef struct cubinet_block_scales {
  float *data;
  int64_t row_stride;
  int64_t k_stride;
} cubinet_block_scales;

typedef struct cubinet_gemm_args {
  uint32_t size;
  uint32_t flags;        /* CUBINET_GEMM_... */
  cubinet_dtype dtype;   /* of y, bias and input_scales: CUBINET_FP16 or CUBINET_BF16 */
  cubinet_dtype x_dtype; /* 0 for dtype; or CUBINET_E4M3, _INT8 or _NVFP4, if w is the same */
  cubinet_dtype w_dtype; /* CUBINET_INT4, _INT8, _NVFP4, _MXFP4, _MXFP8 or _E4M3; or dtype */
  int32_t m;             /* 0 does nothing */
  int32_t n;
  int32_t k; /* with packed weights any; otherwise a multiple of 8 */

  const void *x; /* aligned to 16 bytes; and so are its rows, if k is a multiple of 8 */
  int64_t x_stride;
  void *y; /* fastest if its rows are made of aligned 16 bytes */
  int64_t y_stride;

  /* e4m3 and dense weights (16 bits, or int8 with int8 x) are used as a checkpoint stores them. All
   * others come from cubinet_pack, and w_packing is what cubinet_pack_query said of them. */
  const void *w;
  int64_t w_stride;
  uint64_t w_packing;

  const void *bias;         /* [n], or null */
  const void *input_scales; /* [k], or null: multiplies x first. With packed weights */
  float alpha;              /* 0 for 1 */
  int32_t activation;       /* CUBINET_ACTIVATION_... */

  cubinet_block_scales w_scales; /* of unpacked 8-bit weights: a row for each 128 rows of e4m3 */
  cubinet_block_scales x_scales; /* of 8-bit activations: a row of scales for each row */

  /* Of NVFP4 activations. */
  const void *x_nvfp4_scales;  /* e4m3, [m][k / 16] */
  const float *x_global_scale; /* or null */
  int32_t x_scale_layout;      /* CUBINET_SCALE_LAYOUT_... */

  int32_t k_parts; /* the blocks that share each sum; 0 leaves it to the library */
  void *workspace; /* aligned to 16 bytes; what it holds never matters */
  uint64_t workspace_bytes;
  const char *kernel_name; /* forces a row of the table; usually null */

  int32_t sm_budget; /* SMs to plan for, under MPS or in a green context; 0 for all */
  int32_t unused;    /* must be 0 */

  const void *residual; /* of dtype and y's shape, added last; or null. It may be y itself */
  int64_t residual_stride;
  float gate_limit; /* the activation's a and b; 0 for none */
  float up_limit;

  /* So many independent products, up to 65,535, which share the bias; 0 for one. The strides go
   * from one product's matrix to the next, and mean what they say: 0 shares x or w. With 16-bit
   * weights, and no residual. */
  int64_t batch;
  int64_t x_batch_stride;
  int64_t w_batch_stride;
  int64_t y_batch_stride;

  /* Of int8 activations, whose values are then (x - zero point) * scale; or both null. */
  const int32_t *x_zero_points; /* from -128 to 127, with the row_stride of x_scales */
  const int32_t *w_sums;        /* [n]: the sum of each row of w, before its scale */
} cubinet_gemm_args;

/* Says what the call would launch; see core.h. A w_packing of 0 stands for any without a group
 * index. */
CUBINET_EXPORT cubinet_status cubinet_gemm_match(const cubinet_gemm_args *args,
                                                 const cubinet_device *device, cubinet_plan *plan);

/* Enough workspace for this call, and for the same with any smaller m or sm_budget. The plan has
 * what this call alone needs, which is often none. */
CUBINET_EXPORT cubinet_status cubinet_gemm_workspace(const cubinet_gemm_args *args,
                                                     const cubinet_device *device, size_t *bytes);

/* Queues the call; see core.h. If w does not hold what w_packing says, y becomes NaN. */
CUBINET_EXPORT cubinet_status cubinet_gemm(const cubinet_gemm_args *args, void *stream);

/* Checks the arguments, waits for `stream`, and checks that w holds what w_packing says. It
 * launches nothing. Needs the driver. */
CUBINET_EXPORT cubinet_status cubinet_gemm_validate(const cubinet_gemm_args *args, void *stream);

#ifdef __cplusplus
}
#endif

#endif

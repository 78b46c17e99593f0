/* y[row] = x[row] * transposed w[the row's expert] + bias[that expert]. See docs/moe.md.
 *
 * Rows that have no expert are neither read nor written. A matrix's stride of 0 stands for packed
 * rows. */
#ifndef CUBINET_GROUPED_GEMM_H
#define CUBINET_GROUPED_GEMM_H

#include "cubinet/gemm.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CUBINET_EXPERTS_ROW_SCALES = 1 /* scales has one for each row of w, not for each 128 */
};

/* A matrix [n][k] for each expert, each as cubinet_gemm takes it. */
typedef struct cubinet_expert_weights {
  cubinet_dtype dtype; /* the call's own, CUBINET_E4M3, _INT4, _INT8, _NVFP4 or _MXFP4 */
  uint32_t flags;      /* CUBINET_EXPERTS_... */
  const void *w;       /* of the first expert */
  int64_t stride;
  uint64_t packing;            /* of every expert's packed buffer; it has no group_index */
  cubinet_block_scales scales; /* of e4m3 */
  const void *bias;            /* [n] of the call's dtype, or null */

  /* From one expert's to the next. They mean what they say. */
  int64_t expert_bytes;         /* of w: a multiple of 16 */
  int64_t scales_expert_stride; /* in floats */
  int64_t bias_expert_stride;   /* in elements */
} cubinet_expert_weights;

/* What `groups` holds. */
enum {
  /* [m]: each row's expert, in any order. One out of range marks padding */
  CUBINET_GROUPING_ROW_EXPERTS = 0,
  /* [experts]: the row after each expert's last. The next starts at a multiple of `alignment` */
  CUBINET_GROUPING_ENDS = 1,
  /* [experts]: the rows that each uses of its own m, with x [experts][m][k] and y likewise */
  CUBINET_GROUPING_MASKED = 2
};

enum {
  CUBINET_GROUPED_GEMM_BATCH_INVARIANT = 1, /* a row's bits depend on it alone */
  CUBINET_GROUPED_GEMM_PORTABLE = 2         /* only kernels that every target has */
};

typedef struct cubinet_grouped_gemm_args {
  uint32_t size;
  uint32_t flags;        /* CUBINET_GROUPED_GEMM_... */
  cubinet_dtype dtype;   /* of y: CUBINET_FP16 or CUBINET_BF16 */
  cubinet_dtype x_dtype; /* 0 for dtype; or CUBINET_E4M3, if w is the same */
  int32_t m;             /* 0 does nothing */
  int32_t n;
  int32_t k;       /* a multiple of 8; of 16 with e4m3 activations */
  int32_t experts; /* up to 4,096 */

  const void *x; /* with rows aligned to 16 bytes */
  int64_t x_stride;
  void *y;
  int64_t y_stride;
  cubinet_block_scales x_scales; /* of e4m3 activations */
  cubinet_expert_weights w;

  const int32_t *groups; /* on the device */
  int32_t grouping;      /* CUBINET_GROUPING_... */
  int32_t alignment;     /* with ends; 0 for 128 */

  /* With the masked layout, from one expert's matrix to the next. The first two may be 0 for m
   * rows. */
  int64_t x_expert_stride;
  int64_t y_expert_stride;
  int64_t x_scales_expert_stride;
  int32_t expected_m; /* the usual count, which only helps to choose a kernel; 0 for m */
  int32_t unused;     /* must be 0 */

  void *workspace; /* aligned to 16 bytes; what it holds never matters */
  uint64_t workspace_bytes;
  const char *kernel_name;
} cubinet_grouped_gemm_args;

/* Says what the call would launch; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_grouped_gemm_match(const cubinet_grouped_gemm_args *args,
                                                         const cubinet_device *device,
                                                         cubinet_plan *plan);

/* Enough workspace for this call, and for the same with any smaller m. */
CUBINET_EXPORT cubinet_status cubinet_grouped_gemm_workspace(const cubinet_grouped_gemm_args *args,
                                                             const cubinet_device *device,
                                                             size_t *bytes);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_grouped_gemm(const cubinet_grouped_gemm_args *args,
                                                   void *stream);

#ifdef __cplusplus
}
#endif

#endif

/* The experts of a mixture, given each token's choices e and their weights:
 *
 *   out = addend + sum of weight * down[e](activation(gate[e](x), up[e](x)))
 *
 * An id that names no local expert adds nothing. See docs/moe.md. Rows of x, out and the addend are
 * aligned to 16 bytes, and a stride of 0 stands for packed rows. */
#ifndef CUBINET_MOE_H
#define CUBINET_MOE_H

#include "cubinet/grouped_gemm.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CUBINET_MOE_BATCH_INVARIANT = 1, /* a token's bits do not depend on the other tokens or on m */
  CUBINET_MOE_INT64_IDS = 2,       /* ids points to int64_t, not to int32_t */
  CUBINET_MOE_WEIGHTS_INPUT = 4,   /* the weights multiply x, as in Llama 4; up has no bias */
  CUBINET_MOE_PORTABLE = 8         /* only kernels that every target has */
};

typedef struct cubinet_moe_args {
  uint32_t size;
  uint32_t flags;       /* CUBINET_MOE_... */
  cubinet_dtype dtype;  /* of x, out, the addend and the biases: CUBINET_FP16 or CUBINET_BF16 */
  int32_t m;            /* 0 does nothing */
  int32_t hidden;       /* a multiple of 8 */
  int32_t intermediate; /* the same */
  int32_t experts;      /* local ones, up to 4,096 */
  int32_t top_k;        /* up to 32 */

  const void *x; /* [m][hidden] */
  int64_t x_stride;
  void *out; /* the same. It may be x or the addend */
  int64_t out_stride;
  const void *addend; /* the same, or null */
  int64_t addend_stride;

  const void *ids;            /* [m][top_k] */
  const void *weights;        /* the same */
  cubinet_dtype weight_dtype; /* CUBINET_FP16, _BF16 or _FP32; 0 for the last */
  int32_t global_experts;     /* the entries of expert_map; 0 without one */
  const int32_t *expert_map;  /* from an id to a local expert or -1; or null */

  cubinet_expert_weights up;   /* [intermediate][hidden] */
  cubinet_expert_weights down; /* [hidden][intermediate] */

  /* The gate is laid out as `up` is, and has scales and a bias if that has. Null for no gate. */
  const void *gate;
  const float *gate_scales;
  const void *gate_bias;

  int32_t activation; /* CUBINET_ACTIVATION_... */
  float gate_limit;   /* its a and b; 0 for none */
  float up_limit;
  int32_t unused; /* must be 0 */

  void *workspace; /* aligned to 16 bytes; what it holds never matters */
  uint64_t workspace_bytes;
  const char *kernel_name; /* forces a kernel of grouped_gemm on both projections; usually null */
} cubinet_moe_args;

/* Says what the call would launch; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_moe_match(const cubinet_moe_args *args,
                                                const cubinet_device *device, cubinet_plan *plan);

/* Enough workspace for this call, and for the same with any smaller m. */
CUBINET_EXPORT cubinet_status cubinet_moe_workspace(const cubinet_moe_args *args,
                                                    const cubinet_device *device, size_t *bytes);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_moe(const cubinet_moe_args *args, void *stream);

#ifdef __cplusplus
}
#endif

#endif

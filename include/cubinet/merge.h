/* Merges the results of attention over disjoint keys into the result over all of them. See
 * docs/merge.md. A tensor whose strides are both zero is packed. Each out starts and has its
 * strides at multiples of 16 bytes. */
#ifndef CUBINET_MERGE_H
#define CUBINET_MERGE_H

#include "cubinet/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { CUBINET_MERGE_LSE_BASE2 = 1 /* every lse is a base-2 logarithm */ };

/* What cubinet_attention wrote. A row whose lse is infinite is empty, whatever its out holds. */
typedef struct cubinet_partial {
  void *out; /* [q_count][q_heads][head_dim] */
  int64_t out_token_stride;
  int64_t out_head_stride;
  float *lse; /* [q_count][q_heads] */
  int64_t lse_token_stride;
  int64_t lse_head_stride;
} cubinet_partial;

typedef struct cubinet_merge_args {
  uint32_t size;
  uint32_t flags;      /* CUBINET_MERGE_... */
  cubinet_dtype dtype; /* CUBINET_FP16 or CUBINET_BF16 */
  int32_t part_count;  /* up to CUBINET_MERGE_MAX_PARTS */
  int32_t q_heads;
  int32_t head_dim;             /* a multiple of 8 */
  int64_t q_count;              /* 0 does nothing */
  const cubinet_partial *parts; /* in host memory; read before the call returns */
  cubinet_partial result;       /* it may be one of the parts, and its lse may be null */
  const char *kernel_name;
} cubinet_merge_args;

/* Says what the call would launch; see core.h. There is no workspace. */
CUBINET_EXPORT cubinet_status cubinet_merge_match(const cubinet_merge_args *args,
                                                  const cubinet_device *device, cubinet_plan *plan);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_merge(const cubinet_merge_args *args, void *stream);

#ifdef __cplusplus
}
#endif

#endif

/* The router of a mixture of experts: from each token's logits to its top k experts and their
 * weights. See docs/moe.md. */
#ifndef CUBINET_ROUTE_H
#define CUBINET_ROUTE_H

#include "cubinet/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CUBINET_ROUTE_NORMALIZE = 1,     /* a token's weights are divided by their sum */
  CUBINET_ROUTE_GROUPS_BY_MAX = 2, /* a group is ranked by its best expert, not by its best two */
  CUBINET_ROUTE_INT64_LOOKUP = 4   /* id_table and tokens are int64_t, not int32_t */
};

enum { CUBINET_SCORE_SOFTMAX = 0, CUBINET_SCORE_SIGMOID = 1, CUBINET_SCORE_SQRT_SOFTPLUS = 2 };

typedef struct cubinet_route_args {
  uint32_t size;
  uint32_t flags;      /* CUBINET_ROUTE_... */
  cubinet_dtype dtype; /* of the logits: CUBINET_FP16, _BF16 or _FP32 */
  int32_t m;           /* 0 does nothing */
  int32_t experts;     /* up to 4,096 */
  int32_t top_k;       /* up to 32 */

  const void *logits;    /* [m][experts] */
  int64_t logits_stride; /* 0 for packed rows */
  int32_t *ids;          /* [m][top_k], written: the best first, and of equals the lowest */
  float *weights;        /* the same */

  int32_t score; /* CUBINET_SCORE_... */
  float scale;   /* multiplies the weights; 0 for 1 */

  /* Only the experts of the best top_groups compete. Both 0 for no groups. */
  int32_t groups; /* of adjacent experts; up to 32 */
  int32_t top_groups;

  const void *bias;           /* [experts], or null: is added to the scores, only to choose */
  const void *expert_scales;  /* [experts], or null: multiply the weights */
  cubinet_dtype vector_dtype; /* of those two; 0 for CUBINET_FP32 */

  /* The ids are looked up, not chosen; or all 0. A token or an id out of range gives the id -1. */
  int32_t table_rows;
  const void *id_table; /* [table_rows][top_k] */
  const void *tokens;   /* [m] */
  const char *kernel_name;
} cubinet_route_args;

/* Says what the call would launch; see core.h. There is no workspace. */
CUBINET_EXPORT cubinet_status cubinet_route_match(const cubinet_route_args *args,
                                                  const cubinet_device *device, cubinet_plan *plan);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_route(const cubinet_route_args *args, void *stream);

#ifdef __cplusplus
}
#endif

#endif

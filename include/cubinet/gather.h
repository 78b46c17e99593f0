/* out[i] = scale * table[ids[i] - first_id]: the embedding lookup. An id outside the table gives
 * zeros, so the results of a vocabulary's shards add up to the whole. See docs/layers.md.
 *
 * Rows are aligned to 16 bytes. A stride of 0 stands for packed rows. */
#ifndef CUBINET_GATHER_H
#define CUBINET_GATHER_H

#include "cubinet/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { CUBINET_GATHER_INT64_IDS = 1 /* ids points to int64_t, not to int32_t */ };

typedef struct cubinet_gather_args {
  uint32_t size;
  uint32_t flags;      /* CUBINET_GATHER_... */
  cubinet_dtype dtype; /* CUBINET_FP16 or CUBINET_BF16 */
  int32_t m;           /* 0 does nothing */
  int32_t n;           /* a multiple of 8 */
  int32_t table_rows;

  const void *ids;   /* [m] */
  const void *table; /* [table_rows][n] */
  int64_t table_stride;
  void *out; /* [m][n] */
  int64_t out_stride;

  int32_t first_id; /* that of the table's first row */
  float scale;      /* 0 for 1. It is rounded to dtype */
  const char *kernel_name;
} cubinet_gather_args;

/* Says what the call would launch; see core.h. There is no workspace. */
CUBINET_EXPORT cubinet_status cubinet_gather_match(const cubinet_gather_args *args,
                                                   const cubinet_device *device,
                                                   cubinet_plan *plan);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_gather(const cubinet_gather_args *args, void *stream);

#ifdef __cplusplus
}
#endif

#endif

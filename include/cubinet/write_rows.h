/* Quantises new keys into a cache whose rows bring their own scales, and scatters them to their
 * slots. They have had their norm and RoPE. See docs/sparse.md. */
#ifndef CUBINET_WRITE_ROWS_H
#define CUBINET_WRITE_ROWS_H

#include "cubinet/core.h"
#include "cubinet/row_formats.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CUBINET_WRITE_ROWS_INT64_SLOTS = 1,
  CUBINET_WRITE_ROWS_POWERS_OF_TWO = 2 /* fp32 scales are rounded up to such, as e8m0 always are */
};

/* The start and the strides of x, x_rope and cache are multiples of 16 bytes. */
typedef struct cubinet_write_rows_args {
  uint32_t size;
  uint32_t flags;      /* CUBINET_WRITE_ROWS_... */
  cubinet_dtype dtype; /* of x: CUBINET_FP16 or CUBINET_BF16 */
  int32_t row_format;  /* CUBINET_ROWS_... */
  int32_t m;           /* 0 does nothing */
  int32_t page_size;

  const void *x;      /* [m][the format's channels] */
  int64_t x_stride;   /* 0 for packed rows */
  const void *x_rope; /* [m][64]: the bf16 channels, if x lacks them; or null */
  int64_t x_rope_stride;
  const void *slots; /* [m] of int32_t: page * page_size + token. One outside stores nothing */

  void *cache;
  int64_t page_stride; /* in bytes; 0 for packed pages */
  int64_t page_count;
  const char *kernel_name;
} cubinet_write_rows_args;

/* Says what the call would launch; see core.h. There is no workspace. */
CUBINET_EXPORT cubinet_status cubinet_write_rows_match(const cubinet_write_rows_args *args,
                                                       const cubinet_device *device,
                                                       cubinet_plan *plan);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_write_rows(const cubinet_write_rows_args *args, void *stream);

#ifdef __cplusplus
}
#endif

#endif

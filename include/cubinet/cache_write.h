/* The cache write: all that a layer does to a step's new tokens between its QKV projection and
 * attention, in one launch. docs/cache-write.md has the formulas.
 *
 * A field with the name of one in cubinet_attention_args means the same, and the same rules hold
 * for pointers and strides. Null or 0 turns each optional step off. */
#ifndef CUBINET_CACHE_WRITE_H
#define CUBINET_CACHE_WRITE_H

#include "cubinet/attention.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CUBINET_CACHE_WRITE_INT32_INPUT = 1,     /* the new Q, K and V are int32, not dtype */
  CUBINET_CACHE_WRITE_NEOX = 2,            /* RoPE pairs (i, i + rope_dim / 2), not (2i, 2i + 1) */
  CUBINET_CACHE_WRITE_NORM_AFTER_ROPE = 4, /* not before it */
  /* The cache is k alone, as for CUBINET_ATTENTION_LATENT. In Q and K, the last rope_dim channels
   * turn, and a norm covers the first head_dim_v. new_k is the whole row or, if new_v.data is set,
   * what follows the head_dim_v channels of new_v; a norm's weights are then those of new_v. */
  CUBINET_CACHE_WRITE_LATENT = 8,
  /* With q_offsets, the rows of q that no request has get zeros. */
  CUBINET_CACHE_WRITE_CLEAR_PADDING = 16,
  CUBINET_CACHE_WRITE_INT64_KV_LENS = 32, /* kv_lens points to int64_t */
  CUBINET_CACHE_WRITE_INT64_ROWS = 64     /* page_table_rows does */
};

/* The new Q, K or V. For a fused buffer, give three pointers into it and its token stride. */
typedef struct cubinet_projection {
  const void *data; /* [q_count][heads][D] */
  int64_t token_stride;
  int64_t head_stride;
  const float *scales;       /* [heads][D]: multiplies the input */
  const float *bias;         /* [heads][D]: is then added */
  const float *norm_weights; /* [D]: of an RMS norm over each head */
} cubinet_projection;

typedef struct cubinet_cache_write_args {
  uint32_t size;
  uint32_t flags; /* CUBINET_CACHE_WRITE_... */

  cubinet_dtype dtype;
  cubinet_dtype kv_dtype;
  int32_t q_heads; /* 0 to write K and V alone */
  int32_t kv_heads;
  int32_t head_dim;
  int32_t head_dim_v;
  int32_t page_size;
  int32_t page_count;
  int64_t q_count; /* new tokens */

  cubinet_projection new_q;
  cubinet_projection new_k;
  cubinet_projection new_v;

  void *q; /* [q_count][q_heads][head_dim]; it may be new_q itself, unless that is int32 */
  int64_t q_token_stride;
  int64_t q_head_stride;
  cubinet_cache k; /* its data is written, and so are scales that are per token */
  cubinet_cache v;

  /* Where the tokens go. Either [q_count] slots, each page * page_size + token; one that is
   * negative or outside the pool is skipped, though its Q is written. */
  const int64_t *slots;
  /* Or to the ends of their requests, whose kv_lens count them already. A token for which its
   * request has no room is skipped too; attention then gives that request NaN. */
  const int32_t *kv_lens;
  const int32_t *q_offsets;
  const int32_t *page_table_rows;
  const int32_t *page_table_offsets;
  const int32_t *kv_offsets;
  int64_t page_table_stride;
  int64_t page_table_size;
  int32_t batch;
  int32_t max_q_len;
  int32_t max_kv_len;

  int32_t rope_dim; /* the first channels of Q and K that turn; even */
  /* [q_count]; null for each token's index in its request, which slots do not tell */
  const int64_t *positions;
  /* The angles. Either from tables of [rope_table_rows][rope_dim / 2], outside which a position
   * turns its channels into NaN. A negative one counts as 0 if its token is not stored. */
  const float *rope_cos;
  const float *rope_sin;
  int64_t rope_table_stride; /* 0 for rope_dim / 2 */
  int32_t rope_table_rows;
  /* Or position * rope_theta^(-2i / rope_dim) / rope_scale. */
  float rope_theta;
  float rope_scale; /* 0 for 1 */

  float norm_epsilon; /* 0 for 1e-6 */
  const char *kernel_name;
  int64_t kv_capacity;

  int32_t slot_count;       /* if not 0, `slots` has only so many, and later tokens are skipped */
  cubinet_dtype rope_dtype; /* of what rope_cos and rope_sin point to: also fp16 or bf16 */
} cubinet_cache_write_args;

/* Says what the call would launch; see core.h. There is no workspace. */
CUBINET_EXPORT cubinet_status cubinet_cache_write_match(const cubinet_cache_write_args *args,
                                                        const cubinet_device *device,
                                                        cubinet_plan *plan);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_cache_write(const cubinet_cache_write_args *args,
                                                  void *stream);

#ifdef __cplusplus
}
#endif

#endif

/* The indexer of sparse attention. Each query scores the keys up to its own position,
 *
 *   score[j] = scale[j] * sum over heads h of weights[h] * relu(q[h] . k[j])
 *
 * and gets the positions of the best ones. See docs/sparse.md. */
#ifndef CUBINET_SELECT_KEYS_H
#define CUBINET_SELECT_KEYS_H

#include "cubinet/attention.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CUBINET_SELECT_KEYS_NO_RELU = 1,
  CUBINET_SELECT_KEYS_EACH_HEAD = 2, /* there is no sum: each of up to 8 heads has its own list */
  /* With tokens_per_key, a list's last entry is the query's own group if that has no key yet. */
  CUBINET_SELECT_KEYS_OPEN_GROUP = 4,
  CUBINET_SELECT_KEYS_PORTABLE = 8 /* only kernels that every target has */
};

/* The requests and the cache are as in cubinet_attention_args, with one KV head. The queries are
 * their request's last tokens. */
typedef struct cubinet_select_keys_args {
  uint32_t size;
  uint32_t flags;      /* CUBINET_SELECT_KEYS_... */
  cubinet_dtype dtype; /* of q and k: CUBINET_E4M3, _FP16 or _BF16 */
  int32_t batch;       /* 0 does nothing */
  int32_t q_heads;     /* up to 64 */
  int32_t head_dim;    /* a multiple of 16, up to 128 */
  int32_t max_q_len;
  int32_t max_kv_len; /* in tokens, up to 2^24. A query that sees more gets CUBINET_SELECTED_LOST */

  const void *q; /* [queries][q_heads][head_dim]; null if `scores` has them already */
  int64_t q_token_stride;
  int64_t q_head_stride;
  const float *weights;   /* [queries][q_heads], or null for ones */
  int64_t weights_stride; /* 0 for packed rows */
  const int32_t *q_offsets;
  int64_t q_count;

  cubinet_cache k; /* its scales are null, or per token */
  /* CUBINET_ROWS_INDEX, with k's data, page_table and page_stride alone; or 0. */
  int32_t row_format;
  int32_t page_size; /* in keys */
  int32_t page_count;
  /* One key stands for so many tokens, and is seen once the last of them is; 0 for 1. */
  int32_t tokens_per_key;
  int64_t page_table_stride;
  const int32_t *kv_lens; /* [batch], in tokens */
  const int32_t *kv_offsets;
  const int32_t *first_keys; /* [batch], in tokens: for left padding; or null */

  int32_t block;     /* blocks of so many keys compete, by their best one: 0, 1 or 16 n */
  int32_t keep_last; /* so many of the query's last keys or blocks always win */

  /* [queries][lists][selected_count], in rising order and padded with -1. Ties go to the lowest
   * position. A NaN among the scores fills the list with CUBINET_SELECTED_LOST. Null for none. */
  int32_t *selected;
  int64_t selected_stride; /* from one list to the next; 0 for packed ones */
  int64_t selected_count;

  /* [queries][lists][keys or blocks up to max_kv_len], or null. Only what a query sees is written,
   * or without q is read. */
  float *scores;
  int64_t scores_stride; /* 0 for packed rows */

  void *workspace; /* it stays under 1 GB */
  uint64_t workspace_bytes;
  const char *kernel_name;
} cubinet_select_keys_args;

/* Says what the call would launch; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_select_keys_match(const cubinet_select_keys_args *args,
                                                        const cubinet_device *device,
                                                        cubinet_plan *plan);

/* Enough for this call, and for any with fewer queries or a smaller max_kv_len. */
CUBINET_EXPORT cubinet_status cubinet_select_keys_workspace(const cubinet_select_keys_args *args,
                                                            const cubinet_device *device,
                                                            size_t *bytes);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_select_keys(const cubinet_select_keys_args *args,
                                                  void *stream);

#ifdef __cplusplus
}
#endif

#endif

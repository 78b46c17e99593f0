/* Attention over a paged or contiguous KV cache. docs/attention.md has the formulas, and
 * docs/caches.md the layouts.
 *
 * A tensor whose strides are all zero is packed in the order that its comment gives. */
#ifndef CUBINET_ATTENTION_H
#define CUBINET_ATTENTION_H

#include "cubinet/core.h"
#include "cubinet/row_formats.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CUBINET_ATTENTION_CAUSAL = 1,          /* no key after the query; see also window and lookahead */
  CUBINET_ATTENTION_LSE_BASE2 = 2,       /* lse is a base-2 logarithm */
  CUBINET_ATTENTION_PORTABLE = 4,        /* choose among portable kernels only */
  CUBINET_ATTENTION_BATCH_INVARIANT = 8, /* a request's bits depend on it alone */
  /* MLA: one KV head, whose V is the first head_dim_v channels of K; see docs/latent.md */
  CUBINET_ATTENTION_LATENT = 16,
  /* With q_offsets, the rows before the first request and after the last get zeros, and an lse of
   * minus infinity. A batch of 0 still does nothing. */
  CUBINET_ATTENTION_CLEAR_PADDING = 32,
  CUBINET_ATTENTION_SYMMETRIC_ALIBI = 64, /* ALiBi adds -slope * |key - position| */
  CUBINET_ATTENTION_INT64_KV_LENS = 128,  /* kv_lens points to int64_t */
  CUBINET_ATTENTION_INT64_ROWS = 256,     /* page_table_rows does */
  /* A stride of 0 in q, k or v repeats the data along that axis, even if all strides are 0. */
  CUBINET_ATTENTION_BROADCAST = 512,
  CUBINET_ATTENTION_OUT_SCALES_DIVIDE = 1024, /* instead of multiplying */
  /* Batch invariance, and a query's bits also do not depend on how its request is cut into calls:
   * decode agrees with prefill. There is no split-KV, so decode is slower. */
  CUBINET_ATTENTION_CHUNK_INVARIANT = 2048,
  CUBINET_ATTENTION_CHUNKS_FROM_FIRST_KEY = 4096, /* they count from first_keys, not from key 0 */
  CUBINET_ATTENTION_SELECTED_SLOTS =
      8192 /* `selected` has page * page_size + token, not positions */
};

/* K or V. Channel d of head h of token t of request r lies at
 *
 *   data + page * page_stride + (t % page_size) * token_stride + h * head_stride + d
 *
 * where page = page_table[r * page_table_stride + t / page_size]. In a contiguous cache, page is r
 * and t % page_size is t. page_table_rows, page_table_offsets and kv_offsets change this. */
typedef struct cubinet_cache {
  const void *data; /* [page_count][page_size][kv_heads][D], or [batch][max_kv_len][kv_heads][D] */
  int64_t page_stride;
  int64_t token_stride;
  int64_t head_stride;
  const int32_t *page_table; /* null in a contiguous cache; V's may be null to share K's */
  const float *scales;       /* quantised caches only; null for a scale of 1 */
  const float *zero_points;  /* int4 only: [kv_heads][D]; null for zeros */
  /* These three find the scales of tokens, as the others find the data. */
  int64_t scale_page_stride;
  int64_t scale_token_stride;
  int64_t scale_head_stride;
  int64_t scale_mode; /* CUBINET_SCALE_... */
} cubinet_cache;

/* A factor for each request and KV head. Here a stride of 0 always repeats it along that axis. */
typedef struct cubinet_head_scales {
  const float *data; /* null for 1 */
  int64_t request_stride;
  int64_t head_stride;
} cubinet_head_scales;

/* The start and the strides of q, out, k.data, v.data and workspace must be multiples of 16 bytes.
 * So must the start of each table with an item for every channel. An 8-bit out needs strides of 8
 * bytes, and other pointers the alignment of their type. */
typedef struct cubinet_attention_args {
  uint32_t size;
  uint32_t flags; /* CUBINET_ATTENTION_... */

  /* The shape. With the flags and the options in use, it decides the kernel. */
  cubinet_dtype dtype;     /* of q: CUBINET_FP16 or CUBINET_BF16 */
  cubinet_dtype kv_dtype;  /* dtype, CUBINET_INT8, CUBINET_E4M3 or CUBINET_INT4; 0 for dtype */
  cubinet_dtype out_dtype; /* dtype, CUBINET_INT8 or CUBINET_E4M3; 0 for dtype */
  int32_t batch;           /* requests; 0 does nothing */
  int32_t q_heads;
  int32_t kv_heads; /* divides q_heads; query head h reads KV head h / (q_heads / kv_heads) */
  int32_t head_dim;
  int32_t head_dim_v; /* 0 for head_dim */
  int32_t max_q_len;  /* queries of each request; 0 for 1. With q_offsets, a bound; 0 for q_count */
  int32_t max_kv_len; /* the longest request to plan for; see kv_capacity for longer ones */
  int32_t page_size;  /* tokens; 0 for a contiguous cache */
  /* Pages in the pool; rows of a contiguous cache with page_table_rows; tokens with kv_offsets.
   * Nothing outside is ever read: a request that points there gets NaN. */
  int32_t page_count;

  const void *q; /* [queries][q_heads][head_dim] */
  int64_t q_token_stride;
  int64_t q_head_stride;
  void *out; /* [queries][q_heads][head_dim_v]; zeros for a query that sees no key */
  int64_t out_token_stride;
  int64_t out_head_stride;
  float *lse; /* optional [queries][q_heads]: log-sum-exp of the scores; -inf if there are none */
  int64_t lse_token_stride;
  int64_t lse_head_stride;

  cubinet_cache k;
  cubinet_cache v;        /* with CUBINET_ATTENTION_LATENT, all zero or a copy of k */
  const int32_t *kv_lens; /* [batch], queries included; a negative one counts as 0 */
  int64_t
      page_table_stride; /* of both tables; 0 for rows that just hold kv_capacity or max_kv_len */

  /* Scratch memory of the size that cubinet_attention_workspace gives. Its contents never matter.
   * Calls that may run at the same time each need their own. */
  void *workspace;
  uint64_t workspace_bytes;

  const char *kernel_name; /* forces this row of the table; null to let the library choose */
  int32_t sm_budget;       /* SMs to plan for, under MPS or in a green context; 0 for all */
  float softmax_scale;     /* 0 for 1 / sqrt(head_dim) */

  /* Other ways to find a request's keys; at most one. */
  const int32_t *page_table_rows; /* [batch]: its row of the page table, or of a contiguous cache */
  const int32_t *page_table_offsets; /* [batch + 1]: where its entries start in a CSR page table */
  /* [batch + 1]: where its tokens start in K and V of [tokens][kv_heads][D]. page_size is 0, and
   * page_stride is unused. kv_lens may be null, for all of those tokens. */
  const int32_t *kv_offsets;
  int64_t page_table_size; /* rows of the table with page_table_rows, entries with CSR; else 0 */

  /* Which keys a query sees, and their scores. Null or 0 turns each off. */
  /* [batch]: of the first query, counted from key 0; else the queries are the last keys */
  const int32_t *first_positions;
  const int32_t *first_keys; /* [batch]: the first visible key, for left padding */
  const float *alibi_slopes; /* [q_heads]: adds slope * (key - position) */
  const float *sinks;        /* [q_heads]: one more score, unscaled, which has no value */
  int32_t window;            /* the `window` keys that end at the query's position; causal */
  int32_t chunk;             /* the query's own chunk of this many keys; causal */
  float soft_cap;            /* score = soft_cap * tanh(score / soft_cap), before ALiBi */

  /* out = clamp((out + out_shift) * out_smooth * out_scale, out_min, out_max), in any out_dtype. */
  float out_scale;         /* 0 for 1 */
  const float *out_shift;  /* [q_heads][head_dim_v], or null */
  const float *out_smooth; /* the same */
  float out_min;           /* both 0 for the type's range, which for int8 is -127 to 127 */
  float out_max;

  /* [batch + 1]: request r has the queries from q_offsets[r] up to q_offsets[r + 1], which may be
   * none. One with more than max_q_len, or with rows outside q, gets NaN. Rows of out and lse that
   * no request has are left alone, but for CUBINET_ATTENTION_CLEAR_PADDING. */
  const int32_t *q_offsets;
  int64_t q_count; /* rows of q; without q_offsets it may be 0, for batch * max_q_len */
  /* [queries][words], or null. A query sees the j-th of its request's last keys, as many as it has
   * queries, only if bit j of its row is set; the lowest bit comes first. */
  const uint32_t *tree_mask;
  int64_t tree_mask_stride; /* in words; 0 for max_q_len / 32, rounded up */

  /* The tokens that a row of the page table, or of a contiguous cache, has room for. A request up
   * to that long is served whole, and a longer one gets NaN. 0 stands for a whole page_table_stride
   * (where K's and V's tables interleave, for one's part of it), for what the offsets give, or in a
   * contiguous cache for max_kv_len. Set it if the table is a slice of a wider array. */
  int64_t kv_capacity;

  /* A query also sees this many keys after its position, and no more: the right side of a window.
   * It is below 2^30, and ends with the query's chunk. Not with a tree. */
  int32_t lookahead;

  /* Spans of positions that attend both ways in a causal request, such as images or a prefix-LM's
   * prompt: a query inside a span also sees all its keys. Spans may overlap. Not with a tree. */
  int32_t span_count;
  const int32_t *spans;        /* [span_count][2]: the first position, and the one after the last */
  const int32_t *span_offsets; /* [batch + 1]: where a request's spans start; NaN if outside */
  int32_t span_window;         /* a window for the keys that spans add; 0 for none */
  int32_t span_lookahead;      /* their limit to the right; 0 for none */

  int32_t alibi_stride;     /* from one request's slopes to the next; 0 if all share them */
  cubinet_dtype sink_dtype; /* of what `sinks` points to: fp32, fp16 or bf16; 0 for fp32 */

  cubinet_head_scales q_scales;   /* multiply the scores, as softmax_scale does */
  cubinet_head_scales out_scales; /* multiply the output, as out_scale does */

  /* MLA with head dims 576 and 512: [queries][q_heads][64], the last channels of the queries, of
   * which q then has only the first 512. It is aligned as q is. Null if q has them all. */
  const void *q_rope;
  int64_t q_rope_token_stride;
  int64_t q_rope_head_stride;

  /* Sparse attention: a query sees only the keys in its list; see docs/sparse.md. An entry that is
   * negative, outside the cache or hidden by a mask is skipped. Slots meet no mask, and need no
   * kv_lens and no page table. Rows of out that no request has get zeros. */
  const int32_t *selected;       /* [queries][selected_count], or null */
  int64_t selected_token_stride; /* 0 for packed lists */
  int64_t selected_head_stride;  /* not 0 if each KV head has a list of its own */
  const int32_t *selected_lens;  /* [queries]: only so many entries count; or null */
  int32_t selected_count;
  int32_t selected_block; /* entry e stands for so many keys, from e times that on; 0 for 1 */

  /* The lists lead into this second cache, which is laid out as K is, and the query also sees the
   * keys of K that its mask shows. For MLA with a V of 512. Null for none. */
  const void *second_cache;
  int64_t second_page_stride;       /* 0 for packed pages */
  const int32_t *second_page_table; /* [batch][second_page_table_stride]; null with slots */
  int32_t second_page_table_stride;
  int32_t second_page_size;
  int32_t second_page_count;

  /* CUBINET_ROWS_MLA, _V4 or _V41, for latent caches under bf16 queries; or 0. Of k, only data,
   * page_table and page_stride then count, which is in bytes. */
  int32_t row_format;
} cubinet_attention_args;

/* Says what the call would launch; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_attention_match(const cubinet_attention_args *args,
                                                      const cubinet_device *device,
                                                      cubinet_plan *plan);

/* The plan's workspace size, which may be 0. It also suffices for every call that differs only by
 * a smaller batch, max_q_len, q_count, max_kv_len or sm_budget. */
CUBINET_EXPORT cubinet_status cubinet_attention_workspace(const cubinet_attention_args *args,
                                                          const cubinet_device *device,
                                                          size_t *bytes);

/* Queues the call; see core.h. Lengths and tables may change between the replays of a graph. */
CUBINET_EXPORT cubinet_status cubinet_attention(const cubinet_attention_args *args, void *stream);

/* For debugging: waits for `stream`, reads back the lengths, offsets and page tables, and names the
 * first request that points outside what the arguments declare. It launches nothing, and cannot be
 * captured. Needs the driver. */
CUBINET_EXPORT cubinet_status cubinet_attention_validate(const cubinet_attention_args *args,
                                                         void *stream);

#ifdef __cplusplus
}
#endif

#endif

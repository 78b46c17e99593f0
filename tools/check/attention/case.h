/* One attention call with random inputs on the GPU, and the check of what it wrote.
 *
 * Pages are shuffled. Outputs start as NaN, and so does all input memory that the call has no
 * right to use: keys that are not visible, the rest of a page, spare pages, gaps between rows. */
#pragma once

#include "check/attention/reference.h"
#include "check/buffer.h"
#include "check/report.h"

enum { SPARE_PAGES = 2, REQUEST_SPANS = 2 };

typedef enum CacheLayout {
  TOKEN_MAJOR, /* [2][pages][P][H][D], the library's default */
  INTERLEAVED, /* [pages][2][P][H][D] */
  HEAD_MAJOR,  /* [pages][2][H][P][D] */
  JOINT_ROWS,  /* [pages][H][P][2 D] */
  ONE_POOL,    /* [pages][H][P][D], K and V on pages of their own; only for paged caches */
  LAYOUT_COUNT
} CacheLayout;

typedef enum Addressing {
  BY_REQUEST,
  BY_ROW,         /* page_table_rows */
  BY_OFFSET,      /* page_table_offsets or, with a page size of 0, kv_offsets */
  BY_OFFSET_ALONE /* the same, but with no kv_lens beside kv_offsets */
} Addressing;

typedef enum Scales {
  PER_TENSOR,
  PER_HEAD,
  NO_SCALES,
  PER_CHANNEL,
  PER_TOKEN,
  SCALES_COUNT
} Scales;
typedef enum LseMode { NATURAL_LSE, BASE2_LSE, NO_LSE } LseMode;

/* A request's first tokens lie on the pages of an earlier one, as far as they fill them. */
typedef struct Prefix {
  int source;
  int tokens;
  int gap; /* unless 0, the page of this token is its own after all, in the last of its tables */
} Prefix;

/* Zero is the plain choice for every field after `lengths`. */
typedef struct AttentionSpec {
  const char *kernel_name;
  cubinet_dtype dtype;
  cubinet_dtype kv_dtype;
  int head_dim;
  int kv_heads;
  int q_per_kv;
  int page_size;
  int batch;
  int head_dim_v; /* 0 for head_dim */
  const int *lengths;

  const int *queries; /* of each request, given as q_offsets; null for q_len each */
  const int *first_keys;
  const int *positions;
  const Prefix *prefixes;
  const int *spans; /* REQUEST_SPANS pairs for each request, of which odd requests use one less */
  const int *page_order;   /* every page id, in the order of use; null to shuffle them */
  const Buffer *workspace; /* of another case; null to have its own */
  int max_kv_len;          /* 0 for the longest request */
  int q_len;               /* 0 for 1 */
  int sm_budget;
  int window;
  int chunk;
  int lookahead;
  int span_window;
  int span_lookahead;
  int query_exponent; /* q is scaled by 2 to this power, and softmax_scale by the inverse */
  int repeats;        /* unless 0, the caller makes the keys come so many times; see long_check.c */
  int selected;       /* entries of a list of keys; 0 for none */
  int selected_block; /* 0 for 1 */
  float soft_cap;
  float softmax_scale;
  cubinet_dtype out_dtype;
  cubinet_dtype sink_dtype;
  CacheLayout layout;
  Addressing addressing;
  Scales scales;
  LseMode lse;
  bool latent; /* V is the start of K, and the room that the layout has for V is unused */
  bool causal;
  bool tree;
  bool portable;
  bool overlaps;   /* with the previous kernel */
  bool shaped;     /* the output has a shift, a smoothing and a clamp */
  bool k_per_head; /* K's scales are per head, whatever those of a V of its own */
  bool symmetric;  /* int4 has no zero points */
  bool invariant;
  bool chunk_invariant;
  bool chunks_from_first_key;
  bool alibi;
  bool two_sided;     /* ALiBi is symmetric, and has slopes for each request */
  bool head_scales;   /* queries and outputs have a scale for each request and KV head */
  bool wide;          /* kv_lens and any page_table_rows are int64 */
  bool split_queries; /* they come as q and q_rope, if the cache is MLA's */
  bool sinks;
  bool own_lists;   /* for each KV head */
  bool slots;       /* in the lists, whose blocks are then single keys or lie within pages */
  bool short_lists; /* selected_lens cuts them */
  bool padded;      /* q, out, lse and the table have gaps between rows */
  bool peaked;      /* a few keys take nearly all the weight, so a wrong K shows */
  bool biased;      /* the mean of V is twice its spread, and int4's zero points lie at that mean */
  bool small_codes; /* an e4m3 cache lies among its subnormals */
  bool timed;       /* the cache repeats a block of noise, and has no spare pages */
} AttentionSpec;

typedef struct AttentionCase {
  AttentionSpec spec;
  cubinet_attention_args args; /* as the call gets them, with defaults left zero */
  cubinet_attention_args laid; /* the same, with every stride spelled out; a latent v is zero */
  cubinet_plan plan;
  int spoilt;      /* the request whose result must be NaN, or -1 */
  size_t v_offset; /* from K, in elements of the pool */
  Buffer q, out, lse, pool, tables, lengths, scales, workspace;
  Buffer places; /* the rows or offsets, if the addressing has any */
  Buffer first_keys, positions, slopes, sinks, q_offsets, tree, zero_points, shift, smooth;
  Buffer spans, span_offsets, head_scales, wide_lengths, wide_rows, q_rope;
  Buffer lists, list_lens;
  Buffer listed; /* the lists as positions */
} AttentionCase;

/* False if the library has no kernel for it. Destroy it either way. */
bool create_attention_case(AttentionCase *test, const AttentionSpec *spec, Random *random,
                           Verdict *verdict);
void destroy_attention_case(AttentionCase *test);

int queries_of(const AttentionSpec *spec, int request);

/* The request's first row of q. */
int first_query_of(const AttentionCase *test, int request);

ReferenceMask query_mask(const AttentionCase *test, int request, int query, int kv_head);

/* By any of the request's queries, a tree mask aside. */
bool key_is_seen(const AttentionSpec *spec, int request, int key);

/* Queues the call on gpu.stream. */
bool launch_attention_case(const AttentionCase *test, Verdict *verdict);

/* cache.c */

/* The spread of the stored codes; scales bring it to about 1. */
double code_spread(const AttentionSpec *spec);

/* Makes the pool, its tables and its scales, and describes them in `laid`. */
void make_attention_cache(AttentionCase *test, Random *random);

/* Where a token's row of K or V starts in the pool, in elements. */
size_t cache_row(const AttentionCase *test, bool values, int request, int token, int kv_head);

/* The token's page times the tokens in a page, plus its place there. */
int64_t cache_slot(const AttentionCase *test, bool values, int request, int token);

/* Where a channel's scale is in `scales`, in floats, and its zero point. */
size_t scale_index(const AttentionCase *test, bool values, int request, int token, int kv_head,
                   int channel);
double zero_point(const AttentionCase *test, bool values, int kv_head, int channel);

/* lists.c */

/* Describes them in `laid`. */
void make_lists(AttentionCase *test, Random *random);
void restrict_to_list(const AttentionCase *test, int row, int kv_head, ReferenceMask *mask);

/* verify.c */

/* Waits for gpu.stream, and gives up if a kernel faulted. */
void await_attention_case(const AttentionCase *test);

/* Compares with the reference every row, or a few of `samples` KV heads if that is not 0. */
bool verify_attention_case(const AttentionCase *test, int samples, Verdict *verdict);

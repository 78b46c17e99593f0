#include "ops/attention_args.h"

#include <math.h>

#include "attention/params.h"
#include "dtype.h"
#include "operands.h"
#include "sized.h"

enum { MOST_KV_HEADS = 65535, MOST_Q_HEADS = 1 << 20, LARGEST_HEAD_DIM = 1 << 16 };

static cubinet_status check_flags(uint32_t flags) {
  const uint32_t known = CUBINET_ATTENTION_CAUSAL | CUBINET_ATTENTION_LSE_BASE2 |
                         CUBINET_ATTENTION_PORTABLE | CUBINET_ATTENTION_BATCH_INVARIANT |
                         CUBINET_ATTENTION_LATENT;
  if ((flags & ~known) != 0)
    return FAIL(CUBINET_UNSUPPORTED, "flags has the bits 0x%x, which cubinet %s does not know",
                flags & ~known, CUBINET_VERSION);
  return CUBINET_OK;
}

static cubinet_status resolve_dtypes(cubinet_attention_args *args) {
  if (args->dtype != CUBINET_FP16 && args->dtype != CUBINET_BF16)
    return FAIL(CUBINET_INVALID_ARGUMENT, "dtype is %d (%s); it must be fp16 or bf16", args->dtype,
                cubinet_dtype_name(args->dtype));
  if (args->kv_dtype == 0)
    args->kv_dtype = args->dtype;
  if (args->out_dtype == 0)
    args->out_dtype = args->dtype;
  if (dtype_bits(args->kv_dtype) == 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "kv_dtype is %d, which is no data type", args->kv_dtype);
  if (dtype_bits(args->out_dtype) == 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "out_dtype is %d, which is no data type",
                args->out_dtype);
  if (args->out_dtype != args->dtype)
    return FAIL(CUBINET_UNSUPPORTED, "no attention kernel serves out_dtype %s; accepted: %s",
                cubinet_dtype_name(args->out_dtype), cubinet_dtype_name(args->dtype));
  return CUBINET_OK;
}

static cubinet_status resolve_shape(cubinet_attention_args *args) {
  if (args->head_dim_v == 0)
    args->head_dim_v = args->head_dim;
  if (args->max_q_len == 0)
    args->max_q_len = 1;
  TRY(check_range("batch", args->batch, 0, ATTENTION_MAX_INDEX));
  TRY(check_range("q_heads", args->q_heads, 1, MOST_Q_HEADS));
  TRY(check_range("kv_heads", args->kv_heads, 1, MOST_KV_HEADS));
  TRY(check_range("head_dim", args->head_dim, 1, LARGEST_HEAD_DIM));
  TRY(check_range("head_dim_v", args->head_dim_v, 1, LARGEST_HEAD_DIM));
  TRY(check_range("max_q_len", args->max_q_len, 1, ATTENTION_MAX_INDEX));
  TRY(check_range("max_kv_len", args->max_kv_len, 1, ATTENTION_MAX_INDEX));
  TRY(check_range("page_size", args->page_size, 0, ATTENTION_MAX_INDEX));
  TRY(check_range("page_count", args->page_count, 0, INT32_MAX));
  TRY(check_range("sm_budget", args->sm_budget, 0, INT32_MAX));
  if (args->q_heads % args->kv_heads != 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "q_heads is %d, which is not a multiple of kv_heads, %d",
                args->q_heads, args->kv_heads);
  return CUBINET_OK;
}

/* The limits leave room for the change to base 2, and for a reciprocal. */
static cubinet_status check_scores(const cubinet_attention_args *args) {
  TRY(check_range("window", args->window, 0, INT32_MAX));
  TRY(check_range("chunk", args->chunk, 0, INT32_MAX));
  if (!(fabsf(args->softmax_scale) <= 1e30F))
    return FAIL(CUBINET_INVALID_ARGUMENT, "softmax_scale is %g; it must be from -1e30 to 1e30",
                (double)args->softmax_scale);
  if (args->soft_cap != 0 && !(args->soft_cap >= 1e-30F && args->soft_cap <= 1e30F))
    return FAIL(CUBINET_INVALID_ARGUMENT, "soft_cap is %g; it must be 0, or from 1e-30 to 1e30",
                (double)args->soft_cap);
  return CUBINET_OK;
}

static cubinet_status check_addressing(const cubinet_attention_args *args) {
  const bool paged = args->page_size != 0, by_row = args->page_table_rows != NULL;
  const bool csr = args->page_table_offsets != NULL, packed = args->kv_offsets != NULL;
  if (by_row + csr + packed > 1)
    return FAIL(CUBINET_UNSUPPORTED, "%s and %s are both set; accepted: one of them",
                by_row ? "page_table_rows" : "page_table_offsets",
                packed ? "kv_offsets" : "page_table_offsets");
  if (paged ? packed : csr)
    return FAIL(CUBINET_INVALID_ARGUMENT, "%s is set, but page_size is %d",
                packed ? "kv_offsets" : "page_table_offsets", args->page_size);
  if (args->page_table_stride != 0 && (csr || !paged))
    return FAIL(CUBINET_INVALID_ARGUMENT, "page_table_stride is set, but %s",
                csr ? "a table with page_table_offsets has no rows" : "page_size is 0");
  if (paged && (by_row || csr))
    return check_range("page_table_size", args->page_table_size, 1, INT32_MAX);
  if (args->page_table_size != 0)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "page_table_size is set, but there is no page table with page_table_rows or "
                "page_table_offsets");
  return CUBINET_OK;
}

static cubinet_status refuse_reserved(const char *prefix, const char *name) {
  return FAIL(CUBINET_UNSUPPORTED, "%s%s is set, but no attention kernel of cubinet %s serves it",
              prefix, name, CUBINET_VERSION);
}

#define REFUSE_IF_SET(prefix, owner, field)                                                        \
  if ((owner)->field != 0)                                                                         \
  return refuse_reserved(prefix, #field)

static cubinet_status check_scales(const char *prefix, const cubinet_cache *cache,
                                   cubinet_dtype kv_dtype) {
  const int64_t mode = cache->scale_mode;
  if (mode < CUBINET_SCALE_PER_TENSOR || mode > CUBINET_SCALE_PER_TOKEN)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "%sscale_mode is %" PRId64 ", which is no CUBINET_SCALE_*", prefix, mode);
  if (dtype_bits(kv_dtype) == 16 && (cache->scales != NULL || mode != CUBINET_SCALE_PER_TENSOR))
    return FAIL(CUBINET_INVALID_ARGUMENT, "%s%s is set, but a cache of %s has no scales", prefix,
                cache->scales != NULL ? "scales" : "scale_mode", cubinet_dtype_name(kv_dtype));
  if (mode > CUBINET_SCALE_PER_HEAD)
    return FAIL(CUBINET_UNSUPPORTED,
                "no attention kernel serves %sscale_mode per %s; accepted: per tensor, per head",
                prefix, mode == CUBINET_SCALE_PER_CHANNEL ? "channel" : "token");
  REFUSE_IF_SET(prefix, cache, zero_points);
  REFUSE_IF_SET(prefix, cache, scale_page_stride);
  REFUSE_IF_SET(prefix, cache, scale_token_stride);
  REFUSE_IF_SET(prefix, cache, scale_head_stride);
  return CUBINET_OK;
}

static cubinet_status check_reserved(const cubinet_attention_args *args) {
  if (args->flags & CUBINET_ATTENTION_LATENT)
    return refuse_reserved("the flag ", "CUBINET_ATTENTION_LATENT");
  REFUSE_IF_SET("", args, q_offsets);
  REFUSE_IF_SET("", args, q_count);
  REFUSE_IF_SET("", args, tree_mask);
  REFUSE_IF_SET("", args, tree_mask_stride);
  REFUSE_IF_SET("", args, out_scale);
  REFUSE_IF_SET("", args, out_shift);
  REFUSE_IF_SET("", args, out_smooth);
  REFUSE_IF_SET("", args, out_min);
  REFUSE_IF_SET("", args, out_max);
  return CUBINET_OK;
}

cubinet_status read_attention_args(const cubinet_attention_args *theirs,
                                   cubinet_attention_args *args) {
  return read_sized(SIZED_TYPE(cubinet_attention_args, out_max), theirs, args);
}

cubinet_status resolve_attention_args(cubinet_attention_args *args) {
  TRY(check_flags(args->flags));
  TRY(resolve_dtypes(args));
  TRY(resolve_shape(args));
  TRY(check_scores(args));
  TRY(check_addressing(args));
  TRY(check_reserved(args));
  TRY(check_scales("k.", &args->k, args->kv_dtype));
  return check_scales("v.", &args->v, args->kv_dtype);
}

static bool declares_pool(const cubinet_attention_args *args) {
  return args->page_size != 0 || args->page_table_rows != NULL || args->kv_offsets != NULL;
}

static cubinet_status check_paging(const cubinet_attention_args *args) {
  TRY(check_range("page_count", args->page_count, declares_pool(args), INT32_MAX));
  if (args->page_size == 0) {
    if (args->k.page_table == NULL && args->v.page_table == NULL)
      return CUBINET_OK;
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "%s.page_table is set, but page_size is 0, which means a contiguous cache",
                args->k.page_table != NULL ? "k" : "v");
  }
  TRY(check_required("k.page_table", args->k.page_table, sizeof(int32_t)));
  return check_aligned("v.page_table", args->v.page_table, sizeof(int32_t));
}

static cubinet_status check_scale_pointer(const char *name, const cubinet_cache *cache) {
  if (cache->scale_mode == CUBINET_SCALE_PER_TENSOR)
    return check_aligned(name, cache->scales, sizeof(float));
  return check_required(name, cache->scales, sizeof(float));
}

cubinet_status check_attention_memory(const cubinet_attention_args *args) {
  TRY(check_required("q", args->q, TENSOR_ALIGNMENT));
  TRY(check_required("out", args->out, TENSOR_ALIGNMENT));
  TRY(check_required("k.data", args->k.data, TENSOR_ALIGNMENT));
  TRY(check_required("v.data", args->v.data, TENSOR_ALIGNMENT));
  TRY((args->kv_offsets != NULL ? check_aligned : check_required)("kv_lens", args->kv_lens,
                                                                  sizeof(int32_t)));
  TRY(check_aligned("page_table_rows", args->page_table_rows, sizeof(int32_t)));
  TRY(check_aligned("page_table_offsets", args->page_table_offsets, sizeof(int32_t)));
  TRY(check_aligned("kv_offsets", args->kv_offsets, sizeof(int32_t)));
  TRY(check_aligned("first_positions", args->first_positions, sizeof(int32_t)));
  TRY(check_aligned("first_keys", args->first_keys, sizeof(int32_t)));
  TRY(check_aligned("alibi_slopes", args->alibi_slopes, sizeof(float)));
  TRY(check_aligned("sinks", args->sinks, sizeof(float)));
  TRY(check_aligned("lse", args->lse, sizeof(float)));
  TRY(check_aligned("workspace", args->workspace, TENSOR_ALIGNMENT));
  TRY(check_scale_pointer("k.scales", &args->k));
  TRY(check_scale_pointer("v.scales", &args->v));
  return check_paging(args);
}

/* The elements in TENSOR_ALIGNMENT bytes. */
static int64_t aligned_elements(cubinet_dtype dtype) {
  return TENSOR_ALIGNMENT * 8 >> __builtin_ctz((unsigned)dtype_bits(dtype));
}

/* A tensor with a row of `width` elements for each query and head. */
static cubinet_status resolve_rows(const cubinet_attention_args *args, const char *const names[2],
                                   int64_t *token_stride, int64_t *head_stride, int64_t width,
                                   int64_t multiple) {
  if (*token_stride == 0 && *head_stride == 0) {
    *head_stride = width;
    *token_stride = width * args->q_heads;
  }
  TRY(check_stride(names[0], (Axis){*token_stride, args->batch, width, multiple}));
  return check_stride(names[1], (Axis){*head_stride, args->q_heads, width, multiple});
}

static cubinet_status resolve_cache(const cubinet_attention_args *args, const char *const names[3],
                                    cubinet_cache *cache, int64_t width) {
  const bool packed = args->kv_offsets != NULL;
  const int64_t pages = packed ? 1 : declares_pool(args) ? args->page_count : args->batch;
  const int64_t tokens = packed                 ? args->page_count
                         : args->page_size != 0 ? args->page_size
                                                : args->max_kv_len;
  if (cache->page_stride == 0 && cache->token_stride == 0 && cache->head_stride == 0) {
    cache->head_stride = width;
    cache->token_stride = width * args->kv_heads;
    cache->page_stride = cache->token_stride * tokens;
  }
  const int64_t multiple = aligned_elements(args->kv_dtype);
  TRY(check_stride(names[0], (Axis){cache->page_stride, pages, width, multiple}));
  TRY(check_stride(names[1], (Axis){cache->token_stride, tokens, width, multiple}));
  return check_stride(names[2], (Axis){cache->head_stride, args->kv_heads, width, multiple});
}

static cubinet_status resolve_page_table(cubinet_attention_args *args) {
  if (args->page_size == 0 || args->page_table_offsets != NULL)
    return CUBINET_OK;
  const int64_t rows = args->page_table_rows != NULL ? args->page_table_size : args->batch;
  const int32_t entries = (args->max_kv_len - 1) / args->page_size + 1;
  if (args->page_table_stride == 0)
    args->page_table_stride = entries;
  if (args->page_table_stride < entries)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "page_table_stride is %" PRId64 ", but max_kv_len %d takes %d pages of %d tokens",
                args->page_table_stride, args->max_kv_len, entries, args->page_size);
  return check_stride("page_table_stride", (Axis){args->page_table_stride, rows, 1, 1});
}

cubinet_status resolve_attention_strides(cubinet_attention_args *args) {
  static const char *const q[] = {"q_token_stride", "q_head_stride"};
  static const char *const out[] = {"out_token_stride", "out_head_stride"};
  static const char *const lse[] = {"lse_token_stride", "lse_head_stride"};
  static const char *const k[] = {"k.page_stride", "k.token_stride", "k.head_stride"};
  static const char *const v[] = {"v.page_stride", "v.token_stride", "v.head_stride"};
  TRY(resolve_rows(args, q, &args->q_token_stride, &args->q_head_stride, args->head_dim,
                   aligned_elements(args->dtype)));
  TRY(resolve_rows(args, out, &args->out_token_stride, &args->out_head_stride, args->head_dim_v,
                   aligned_elements(args->out_dtype)));
  TRY(resolve_rows(args, lse, &args->lse_token_stride, &args->lse_head_stride, 1, 1));
  TRY(resolve_cache(args, k, &args->k, args->head_dim));
  TRY(resolve_cache(args, v, &args->v, args->head_dim_v));
  return resolve_page_table(args);
}

#include "ops/shared/layer_args.h"

#include <string.h>

#include "attention/params.h"
#include "operands.h"

enum { MOST_KV_HEADS = 65535 };

/* The names of a cubinet_cache's members. */
typedef struct CacheNames {
  const char *data, *scales, *zero_points, *scale_mode, *strides[3], *scale_strides[3];
} CacheNames;

#define CACHE_NAMES(c)                                                                             \
  {                                                                                                \
    c ".data", c ".scales", c ".zero_points", c ".scale_mode",                                     \
        {c ".page_stride", c ".token_stride", c ".head_stride"}, {                                 \
      c ".scale_page_stride", c ".scale_token_stride", c ".scale_head_stride"                      \
    }                                                                                              \
  }
static const CacheNames k_names = CACHE_NAMES("k"), v_names = CACHE_NAMES("v");

cubinet_status resolve_latent_cache(cubinet_attention_args *args) {
  static const cubinet_cache unset;
  if (!(args->flags & CUBINET_ATTENTION_LATENT))
    return CUBINET_OK;
  if (memcmp(&args->v, &unset, sizeof unset) != 0 && memcmp(&args->v, &args->k, sizeof unset) != 0)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "v differs from k, but a latent cache has no V of its own; leave v zero");
  args->v = args->k;
  return CUBINET_OK;
}

static cubinet_status check_latent_shape(const cubinet_attention_args *args) {
  if (args->kv_heads != 1)
    return FAIL(CUBINET_UNSUPPORTED,
                "no kernel serves kv_heads %d with a latent cache; accepted: 1", args->kv_heads);
  if (args->head_dim_v > args->head_dim)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "head_dim_v is %d, but in a latent cache V is a part of K, whose head_dim is %d",
                args->head_dim_v, args->head_dim);
  return CUBINET_OK;
}

static cubinet_status resolve_dtypes(cubinet_attention_args *args) {
  TRY(check_16_bits(args->dtype));
  if (args->kv_dtype == 0)
    args->kv_dtype = args->dtype;
  if (dtype_bits(args->kv_dtype) == 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "kv_dtype is %d, which is no data type", args->kv_dtype);
  if (args->kv_dtype > CUBINET_INT4)
    return FAIL(CUBINET_UNSUPPORTED, "kv_dtype is %s; accepted: fp16, bf16, int8, e4m3, int4",
                cubinet_dtype_name(args->kv_dtype));
  return CUBINET_OK;
}

static cubinet_status resolve_shape(cubinet_attention_args *args) {
  if (args->head_dim_v == 0)
    args->head_dim_v = args->head_dim;
  TRY(check_range("batch", args->batch, 0, ATTENTION_MAX_INDEX));
  TRY(check_range("kv_heads", args->kv_heads, 1, MOST_KV_HEADS));
  TRY(check_range("q_heads", args->q_heads, 1, MOST_Q_HEADS));
  TRY(check_range("head_dim", args->head_dim, 1, LARGEST_HEAD_DIM));
  TRY(check_range("head_dim_v", args->head_dim_v, 1, LARGEST_HEAD_DIM));
  TRY(check_range("max_kv_len", args->max_kv_len, 1, ATTENTION_MAX_INDEX));
  if (args->kv_capacity != 0)
    TRY(check_range("kv_capacity", args->kv_capacity, args->max_kv_len, ATTENTION_MAX_INDEX));
  TRY(check_range("page_size", args->page_size, 0, ATTENTION_MAX_INDEX));
  TRY(check_range("page_count", args->page_count, 0, INT32_MAX));
  if (args->q_heads % args->kv_heads != 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "q_heads is %d, which is not a multiple of kv_heads, %d",
                args->q_heads, args->kv_heads);
  return args->flags & CUBINET_ATTENTION_LATENT ? check_latent_shape(args) : CUBINET_OK;
}

static cubinet_status resolve_queries(cubinet_attention_args *args) {
  const bool ragged = args->q_offsets != NULL;
  TRY(check_range("q_count", args->q_count, ragged && args->batch > 0, ATTENTION_MAX_INDEX));
  if (args->max_q_len == 0)
    args->max_q_len = ragged && args->q_count > 0 ? (int32_t)args->q_count : 1;
  TRY(check_range("max_q_len", args->max_q_len, 1, ATTENTION_MAX_INDEX));
  if (ragged)
    return CUBINET_OK;
  const int64_t count = (int64_t)args->batch * args->max_q_len;
  if (args->q_count != 0 && args->q_count != count)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "q_count is %" PRId64
                ", but without q_offsets it is batch times max_q_len, %" PRId64,
                args->q_count, count);
  args->q_count = count;
  return check_range("batch times max_q_len", count, 0, ATTENTION_MAX_INDEX);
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
  if (csr || !paged)
    TRY(CHECK_UNSET(args, page_table_stride,
                    csr ? "a table with page_table_offsets has no rows" : "page_size is 0"));
  if (paged && (by_row || csr))
    return check_range("page_table_size", args->page_table_size, 1, INT32_MAX);
  return CHECK_UNSET(args, page_table_size,
                     "there is no page table with page_table_rows or page_table_offsets");
}

static cubinet_status check_scales(const CacheNames *names, const cubinet_cache *cache,
                                   cubinet_dtype kv_dtype) {
  const int64_t mode = cache->scale_mode;
  if (mode < CUBINET_SCALE_PER_TENSOR || mode > CUBINET_SCALE_PER_TOKEN)
    return FAIL(CUBINET_INVALID_ARGUMENT, "%s is %" PRId64 ", which is no CUBINET_SCALE_*",
                names->scale_mode, mode);
  if (dtype_bits(kv_dtype) == 16 && (cache->scales != NULL || mode != CUBINET_SCALE_PER_TENSOR))
    return FAIL(CUBINET_INVALID_ARGUMENT, "%s is set, but a cache of %s has no scales",
                cache->scales != NULL ? names->scales : names->scale_mode,
                cubinet_dtype_name(kv_dtype));
  if (kv_dtype == CUBINET_INT4 && mode == CUBINET_SCALE_PER_TOKEN)
    return FAIL(CUBINET_UNSUPPORTED,
                "no kernel serves %s per token with int4; accepted: per tensor, head or channel",
                names->scale_mode);
  if (kv_dtype != CUBINET_INT4 && cache->zero_points != NULL)
    return FAIL(CUBINET_UNSUPPORTED, "no kernel serves %s with a cache of %s; accepted: int4",
                names->zero_points, cubinet_dtype_name(kv_dtype));
  const int64_t strides[] = {cache->scale_page_stride, cache->scale_token_stride,
                             cache->scale_head_stride};
  for (int i = 0; i < 3 && mode != CUBINET_SCALE_PER_TOKEN; ++i)
    TRY(check_unset(names->scale_strides[i], strides[i] != 0, "the scales are not per token"));
  return CUBINET_OK;
}

cubinet_status resolve_layer(cubinet_attention_args *args) {
  TRY(resolve_dtypes(args));
  TRY(resolve_shape(args));
  TRY(resolve_queries(args));
  TRY(check_addressing(args));
  TRY(check_scales(&k_names, &args->k, args->kv_dtype));
  return check_scales(&v_names, &args->v, args->kv_dtype);
}

/* The tokens for which default strides leave room. */
static int declared_tokens(const cubinet_attention_args *args) {
  return args->kv_capacity != 0 ? (int)args->kv_capacity : args->max_kv_len;
}

int64_t table_gap(const cubinet_attention_args *args) {
  const uintptr_t k = (uintptr_t)args->k.page_table, v = (uintptr_t)args->v.page_table;
  const int64_t gap = (int64_t)((k < v ? v - k : k - v) / sizeof(int32_t));
  return k != 0 && v != 0 && gap < args->page_table_stride ? gap : 0;
}

int kv_room(const cubinet_attention_args *args) {
  if (args->kv_capacity != 0 || (args->page_size == 0 && !has_key_offsets(args)))
    return declared_tokens(args);
  if (has_key_offsets(args))
    return ATTENTION_MAX_INDEX;
  const int64_t stride = args->page_table_stride, gap = table_gap(args);
  const int64_t entries =
      smaller(gap != 0 ? smaller(gap, stride - gap) : stride, ATTENTION_MAX_INDEX);
  const int needed = divide_up(args->max_kv_len, args->page_size);
  return (int)smaller((entries > needed ? entries : needed) * args->page_size, ATTENTION_MAX_INDEX);
}

static bool declares_pool(const cubinet_attention_args *args) {
  return args->page_size != 0 || args->page_table_rows != NULL || args->kv_offsets != NULL;
}

static cubinet_status check_paging(const cubinet_attention_args *args) {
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

static inline cubinet_status check_pointers(const CacheNames *names, const cubinet_cache *cache) {
  TRY(check_required(names->data, cache->data, TENSOR_ALIGNMENT));
  TRY(check_aligned(names->zero_points, cache->zero_points, TENSOR_ALIGNMENT));
  if (cache->scale_mode == CUBINET_SCALE_PER_TENSOR)
    return check_aligned(names->scales, cache->scales, sizeof(float));
  return check_required(names->scales, cache->scales,
                        cache->scale_mode == CUBINET_SCALE_PER_CHANNEL ? TENSOR_ALIGNMENT
                                                                       : sizeof(float));
}

cubinet_status check_cache_memory(const cubinet_attention_args *args) {
  TRY(check_pointers(&k_names, &args->k));
  TRY(check_pointers(&v_names, &args->v));
  return check_range("page_count", args->page_count, declares_pool(args), INT32_MAX);
}

cubinet_status check_request_memory(const cubinet_attention_args *args) {
  TRY((args->kv_offsets != NULL ? check_aligned : check_required)("kv_lens", args->kv_lens,
                                                                  sizeof(int32_t)));
  TRY(check_aligned("q_offsets", args->q_offsets, sizeof(int32_t)));
  TRY(check_aligned("page_table_rows", args->page_table_rows, sizeof(int32_t)));
  TRY(check_aligned("page_table_offsets", args->page_table_offsets, sizeof(int32_t)));
  TRY(check_aligned("kv_offsets", args->kv_offsets, sizeof(int32_t)));
  return check_paging(args);
}

/* A tensor with a row of `width` elements for each cached token and KV head. */
static cubinet_status resolve_paged(const cubinet_attention_args *args, const char *const names[3],
                                    int64_t *const strides[3], int64_t width, int64_t multiple) {
  const bool packed = args->kv_offsets != NULL;
  const int64_t extents[] = {packed                ? 1
                             : declares_pool(args) ? args->page_count
                                                   : args->batch,
                             packed                 ? args->page_count
                             : args->page_size != 0 ? args->page_size
                                                    : declared_tokens(args),
                             args->kv_heads};
  if (*strides[0] == 0 && *strides[1] == 0 && *strides[2] == 0) {
    *strides[2] = width;
    *strides[1] = width * extents[2];
    *strides[0] = *strides[1] * extents[1];
  }
  for (int i = 0; i < 3; ++i)
    TRY(check_stride(names[i], (Axis){*strides[i], extents[i], width, multiple}));
  return CUBINET_OK;
}

static cubinet_status resolve_cache(const cubinet_attention_args *args, const CacheNames *names,
                                    cubinet_cache *cache, int64_t width) {
  TRY(resolve_paged(args, names->strides,
                    (int64_t *[]){&cache->page_stride, &cache->token_stride, &cache->head_stride},
                    width, aligned_elements(args->kv_dtype)));
  if (cache->scale_mode != CUBINET_SCALE_PER_TOKEN)
    return CUBINET_OK;
  return resolve_paged(args, names->scale_strides,
                       (int64_t *[]){&cache->scale_page_stride, &cache->scale_token_stride,
                                     &cache->scale_head_stride},
                       1, 1);
}

static cubinet_status resolve_page_table(cubinet_attention_args *args) {
  if (args->page_size == 0 || args->page_table_offsets != NULL)
    return CUBINET_OK;
  const int64_t rows = args->page_table_rows != NULL ? args->page_table_size : args->batch;
  const int32_t entries = divide_up(declared_tokens(args), args->page_size);
  if (args->page_table_stride == 0)
    args->page_table_stride = entries;
  if (args->page_table_stride < entries)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "page_table_stride is %" PRId64 ", but %s %d takes %d pages of %d tokens",
                args->page_table_stride, args->kv_capacity != 0 ? "kv_capacity" : "max_kv_len",
                declared_tokens(args), entries, args->page_size);
  return check_stride("page_table_stride", (Axis){args->page_table_stride, rows, 1, 1});
}

cubinet_status resolve_cache_strides(cubinet_attention_args *args) {
  TRY(resolve_cache(args, &k_names, &args->k, args->head_dim));
  if (args->flags & CUBINET_ATTENTION_LATENT)
    args->v = args->k;
  else
    TRY(resolve_cache(args, &v_names, &args->v, args->head_dim_v));
  return resolve_page_table(args);
}

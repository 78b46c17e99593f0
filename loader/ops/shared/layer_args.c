#include <string.h>

#include "ops/shared/layer.h"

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

static bool has_own_v(const cubinet_cache *k, const cubinet_cache *v) {
  static const cubinet_cache unset;
  return memcmp(v, &unset, sizeof unset) != 0 && memcmp(v, k, sizeof unset) != 0;
}

static cubinet_status resolve_latent_cache(cubinet_attention_args *args) {
  if (has_own_v(&args->k, &args->v))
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

/* The tokens for which default strides leave room. */
static int declared_tokens(const cubinet_attention_args *args) {
  return args->kv_capacity != 0 ? (int)args->kv_capacity : args->max_kv_len;
}

/* The entries from the first of K's and V's page tables to the other; 0 unless their rows
 * interleave. */
static int64_t table_gap(const cubinet_cache *k, const cubinet_cache *v, int64_t stride) {
  const uintptr_t a = (uintptr_t)k->page_table, b = (uintptr_t)v->page_table;
  const int64_t gap = (int64_t)((a < b ? b - a : a - b) / sizeof(int32_t));
  return a != 0 && b != 0 && gap < stride ? gap : 0;
}

int64_t relate_caches(const cubinet_cache *k, const cubinet_cache *v, int64_t page_table_stride,
                      bool is_latent) {
  return is_latent ? has_own_v(k, v) : table_gap(k, v, page_table_stride);
}

static int room_in(const cubinet_attention_args *args, int64_t entries) {
  const int needed = divide_up(args->max_kv_len, args->page_size);
  return (int)smaller(smaller(entries > needed ? entries : needed, ATTENTION_MAX_INDEX) *
                          args->page_size,
                      ATTENTION_MAX_INDEX);
}

int kv_room(const cubinet_attention_args *args) {
  if (args->kv_capacity != 0 || (args->page_size == 0 && !has_key_offsets(args)))
    return declared_tokens(args);
  return has_key_offsets(args) ? ATTENTION_MAX_INDEX : room_in(args, args->page_table_stride);
}

cubinet_status resolve_layer(cubinet_attention_args *args) {
  if (args->flags & CUBINET_ATTENTION_LATENT)
    TRY(resolve_latent_cache(args));
  TRY(resolve_dtypes(args));
  TRY(resolve_shape(args));
  TRY(resolve_queries(args));
  TRY(check_addressing(args));
  const int64_t gap = table_gap(&args->k, &args->v, args->page_table_stride);
  if (gap != 0 && args->kv_capacity == 0)
    args->kv_capacity = room_in(args, smaller(gap, args->page_table_stride - gap));
  TRY(check_scales(&k_names, &args->k, args->kv_dtype));
  return check_scales(&v_names, &args->v, args->kv_dtype);
}

static bool declares_pool(const cubinet_attention_args *args) {
  return args->page_size != 0 || args->page_table_rows != NULL || args->kv_offsets != NULL;
}

static cubinet_status check_pointers(const CacheNames *names, const cubinet_cache *cache) {
  TRY(check_required(names->data, cache->data, 1));
  if (cache->scale_mode == CUBINET_SCALE_PER_TENSOR)
    return CUBINET_OK;
  return check_required(names->scales, cache->scales,
                        cache->scale_mode == CUBINET_SCALE_PER_CHANNEL ? TENSOR_ALIGNMENT : 1);
}

cubinet_status check_cache_memory(const cubinet_attention_args *args) {
  TRY(check_pointers(&k_names, &args->k));
  TRY(check_pointers(&v_names, &args->v));
  return check_range("page_count", args->page_count, declares_pool(args), INT32_MAX);
}

cubinet_status check_request_memory(const cubinet_attention_args *args) {
  static const char contiguous[] = "page_size is 0, which means a contiguous cache";
  if (args->kv_offsets == NULL)
    TRY(check_required("kv_lens", args->kv_lens, 1));
  if (args->flags & CUBINET_ATTENTION_INT64_KV_LENS)
    TRY(check_required("kv_lens", args->kv_lens, sizeof(int64_t)));
  if (args->flags & CUBINET_ATTENTION_INT64_ROWS)
    TRY(check_required("page_table_rows", args->page_table_rows, sizeof(int64_t)));
  if (args->page_size != 0)
    return check_required("k.page_table", args->k.page_table, 1);
  TRY(CHECK_UNSET(args, k.page_table, contiguous));
  return CHECK_UNSET(args, v.page_table, contiguous);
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
  const bool may_repeat = (args->flags & CUBINET_ATTENTION_BROADCAST) != 0;
  if (!may_repeat && *strides[0] == 0 && *strides[1] == 0 && *strides[2] == 0) {
    *strides[2] = width;
    *strides[1] = width * extents[2];
    *strides[0] = *strides[1] * extents[1];
  }
  for (int i = 0; i < 3; ++i)
    TRY(check_stride(names[i], (Axis){*strides[i], extents[i], width, multiple, may_repeat}));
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

cubinet_status resolve_page_table(cubinet_attention_args *args) {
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

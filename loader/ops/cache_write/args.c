/* Checks a cache write, and makes its defaults explicit. */
#include "ops/cache_write/cache_write.h"

enum { WIDE_FLAGS = CUBINET_CACHE_WRITE_INT64_KV_LENS | CUBINET_CACHE_WRITE_INT64_ROWS };

static cubinet_status check_slots(const cubinet_cache_write_args *args) {
  static const char reason[] = "slots say where the tokens go";
  TRY(check_range("q_count", args->q_count, 0, ATTENTION_MAX_INDEX));
  TRY(check_unset("slots", args->page_size == 0, "page_size is 0; give a row as one page"));
  TRY(check_range("slot_count", args->slot_count, 0, args->q_count));
  TRY(check_unset("a flag for int64 lengths or rows", (args->flags & WIDE_FLAGS) != 0, reason));
  TRY(CHECK_UNSET(args, kv_lens, reason));
  TRY(CHECK_UNSET(args, q_offsets, reason));
  TRY(CHECK_UNSET(args, page_table_rows, reason));
  TRY(CHECK_UNSET(args, page_table_offsets, reason));
  TRY(CHECK_UNSET(args, kv_offsets, reason));
  TRY(CHECK_UNSET(args, kv_capacity, reason));
  return check_unset("v.page_table",
                     args->v.page_table != NULL && args->v.page_table != args->k.page_table,
                     "K and V share their slots");
}

/* With slots, each token stands as a request. */
cubinet_attention_args describe_layer(const cubinet_cache_write_args *args) {
  const bool by_slot = args->slots != NULL;
  return (cubinet_attention_args){
      .flags =
          (is_latent(args) ? CUBINET_ATTENTION_LATENT : 0U) |
          (args->flags & CUBINET_CACHE_WRITE_INT64_KV_LENS ? CUBINET_ATTENTION_INT64_KV_LENS : 0U) |
          (args->flags & CUBINET_CACHE_WRITE_INT64_ROWS ? CUBINET_ATTENTION_INT64_ROWS : 0U) |
          (args->flags & CUBINET_CACHE_WRITE_CLEAR_PADDING ? CUBINET_ATTENTION_CLEAR_PADDING : 0U),
      .dtype = args->dtype,
      .kv_dtype = args->kv_dtype,
      .batch = by_slot ? (int32_t)args->q_count : args->batch,
      .q_heads = args->kv_heads,
      .kv_heads = args->kv_heads,
      .head_dim = args->head_dim,
      .head_dim_v = args->head_dim_v,
      .max_q_len = by_slot ? 1 : args->max_q_len,
      .max_kv_len = by_slot ? 1 : args->max_kv_len,
      .page_size = args->page_size,
      .page_count = args->page_count,
      .k = args->k,
      .v = args->v,
      .kv_lens = args->kv_lens,
      .page_table_stride = args->page_table_stride,
      .page_table_rows = args->page_table_rows,
      .page_table_offsets = args->page_table_offsets,
      .kv_offsets = args->kv_offsets,
      .page_table_size = args->page_table_size,
      .q_offsets = args->q_offsets,
      .q_count = args->q_count,
      .kv_capacity = args->kv_capacity,
  };
}

cubinet_status resolve_layer_of(const cubinet_cache_write_args *args,
                                cubinet_attention_args *layer) {
  *layer = describe_layer(args);
  return resolve_layer(layer);
}

static cubinet_status check_cache_format(const cubinet_attention_args *layer) {
  if (dtype_bits(layer->kv_dtype) == 16 && layer->kv_dtype != layer->dtype)
    return FAIL(CUBINET_UNSUPPORTED,
                "no cache_write kernel serves kv_dtype %s; accepted: %s, int8, e4m3, int4",
                cubinet_dtype_name(layer->kv_dtype), cubinet_dtype_name(layer->dtype));
  const int step = aligned_elements(layer->kv_dtype);
  const bool key = layer->head_dim % step != 0;
  if (key || layer->head_dim_v % step != 0)
    return FAIL(CUBINET_UNSUPPORTED,
                "no cache_write kernel serves %s %d with kv_dtype %s; accepted: multiples of %d",
                key ? "head_dim" : "head_dim_v", key ? layer->head_dim : layer->head_dim_v,
                cubinet_dtype_name(layer->kv_dtype), step);
  return CUBINET_OK;
}

static cubinet_status resolve_positive(const char *name, float *value, float usual) {
  if (*value == 0)
    *value = usual;
  if (*value >= 1e-30F && *value <= 1e30F)
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT, "%s is %g; it must be from 1e-30 to 1e30", name,
              (double)*value);
}

static cubinet_status check_no_tables(const cubinet_cache_write_args *args, const char *reason) {
  TRY(CHECK_UNSET(args, rope_cos, reason));
  TRY(CHECK_UNSET(args, rope_sin, reason));
  TRY(CHECK_UNSET(args, rope_dtype, reason));
  TRY(CHECK_UNSET(args, rope_table_stride, reason));
  return CHECK_UNSET(args, rope_table_rows, reason);
}

static cubinet_status check_no_theta(const cubinet_cache_write_args *args, const char *reason) {
  TRY(CHECK_UNSET(args, rope_theta, reason));
  return CHECK_UNSET(args, rope_scale, reason);
}

static cubinet_status resolve_rope(cubinet_cache_write_args *args) {
  TRY(check_range("rope_dim", args->rope_dim, 0, args->head_dim));
  if (args->rope_dim == 0) {
    TRY(check_no_tables(args, "rope_dim is 0"));
    TRY(check_unset("CUBINET_CACHE_WRITE_NEOX", (args->flags & CUBINET_CACHE_WRITE_NEOX) != 0,
                    "rope_dim is 0"));
    return check_no_theta(args, "rope_dim is 0");
  }
  if (args->rope_dim % 2 != 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "rope_dim is %d; it must be even", args->rope_dim);
  if (args->rope_cos == NULL && args->rope_sin == NULL) {
    TRY(check_no_tables(args, "rope_cos is null"));
    TRY(resolve_positive("rope_theta", &args->rope_theta, 0));
    return resolve_positive("rope_scale", &args->rope_scale, 1);
  }
  TRY(check_no_theta(args, "rope_cos and rope_sin give the angles"));
  TRY(resolve_float_dtype("rope_dtype", &args->rope_dtype));
  TRY(check_range("rope_table_rows", args->rope_table_rows, 1, INT32_MAX));
  if (args->rope_table_stride == 0)
    args->rope_table_stride = args->rope_dim / 2;
  return check_stride("rope_table_stride", (Axis){args->rope_table_stride, args->rope_table_rows,
                                                  args->rope_dim / 2, 1});
}

static cubinet_status check_latent_inputs(const cubinet_cache_write_args *args) {
  if (joins_inputs(args)) {
    TRY(check_unset("new_v.data", args->head_dim_v == args->head_dim,
                    "head_dim_v is head_dim, which leaves new_k no channels"));
    return CHECK_UNSET(args, new_k.norm_weights,
                       "the latent channels, and so their norm, are new_v's");
  }
  const cubinet_projection *v = &args->new_v;
  return check_unset("new_v",
                     v->token_stride || v->head_stride || v->scales || v->bias || v->norm_weights,
                     "its data is null");
}

cubinet_status resolve_write(void *given, bool *is_empty) {
  cubinet_cache_write_args *args = given;
  cubinet_attention_args layer;
  TRY(check_flags(args->flags, CUBINET_CACHE_WRITE_INT32_INPUT | CUBINET_CACHE_WRITE_NEOX |
                                   CUBINET_CACHE_WRITE_NORM_AFTER_ROPE |
                                   CUBINET_CACHE_WRITE_LATENT | CUBINET_CACHE_WRITE_CLEAR_PADDING |
                                   WIDE_FLAGS));
  TRY(args->slots != NULL ? check_slots(args) : CHECK_UNSET(args, slot_count, "slots is null"));
  TRY(resolve_layer_of(args, &layer));
  *is_empty = layer.batch == 0;
  args->kv_capacity = layer.kv_capacity;
  args->head_dim_v = layer.head_dim_v;
  if (is_latent(args))
    TRY(check_latent_inputs(args));
  TRY(check_cache_format(&layer));
  TRY(check_range("q_heads", args->q_heads, 0, 1 << 16));
  if (args->q_heads == 0) {
    TRY(CHECK_UNSET(args, q, "q_heads is 0"));
    TRY(CHECK_UNSET(args, new_q.data, "q_heads is 0"));
  }
  TRY(resolve_positive("norm_epsilon", &args->norm_epsilon, 1e-6F));
  return resolve_rope(args);
}

cubinet_status check_write_memory(const void *resolved) {
  const cubinet_cache_write_args *args = resolved;
  cubinet_attention_args layer;
  if (args->q_heads != 0) {
    TRY(check_required("new_q.data", args->new_q.data, 1));
    TRY(check_required("q", args->q, 1));
    if (args->q == args->new_q.data && (args->flags & CUBINET_CACHE_WRITE_INT32_INPUT))
      return FAIL(CUBINET_INVALID_ARGUMENT,
                  "q is new_q.data, but int32 cannot be converted in place");
  }
  if (!is_latent(args))
    TRY(check_required("new_v.data", args->new_v.data, 1));
  TRY(resolve_layer_of(args, &layer));
  TRY(check_cache_memory(&layer));
  if (args->rope_table_rows != 0) {
    const uintptr_t item_bytes = (uintptr_t)dtype_bits(args->rope_dtype) / 8;
    TRY(check_required("rope_cos", args->rope_cos, item_bytes));
    TRY(check_required("rope_sin", args->rope_sin, item_bytes));
  }
  if (args->slots == NULL)
    return check_request_memory(&layer);
  return args->rope_dim != 0 ? check_required("positions", args->positions, 1) : CUBINET_OK;
}

#define RESOLVE_INPUT(name, heads, width)                                                          \
  resolve_rows(#name ".token_stride", &args->name.token_stride, #name ".head_stride",              \
               &args->name.head_stride, (RowShape){layer->q_count, heads, width, multiple})

cubinet_status resolve_write_strides(cubinet_cache_write_args *args,
                                     cubinet_attention_args *layer) {
  const int multiple = TENSOR_ALIGNMENT / (args->flags & CUBINET_CACHE_WRITE_INT32_INPUT ? 4 : 2);
  if (args->q_heads != 0) {
    TRY(RESOLVE_INPUT(new_q, args->q_heads, layer->head_dim));
    TRY(RESOLVE_ROWS(args, q_, layer->q_count, args->q_heads, layer->head_dim,
                     aligned_elements(args->dtype)));
  }
  TRY(RESOLVE_INPUT(new_k, layer->kv_heads,
                    layer->head_dim - (joins_inputs(args) ? layer->head_dim_v : 0)));
  TRY(RESOLVE_INPUT(new_v, layer->kv_heads, layer->head_dim_v));
  return resolve_cache_strides(layer);
}

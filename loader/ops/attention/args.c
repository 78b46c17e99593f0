/* Checks an attention call, and makes its defaults explicit. */
#include <math.h>

#include "ops/attention/attention.h"

static cubinet_status check_no_tree(const cubinet_attention_args *args, const char *name,
                                    bool is_set) {
  if (is_set && args->tree_mask != NULL)
    return FAIL(CUBINET_UNSUPPORTED, "%s and tree_mask are both set; accepted: one of them", name);
  return CUBINET_OK;
}

static cubinet_status check_spans(const cubinet_attention_args *args) {
  static const char reason[] = "span_offsets is null";
  TRY(check_range("span_count", args->span_count, 0, ATTENTION_MAX_INDEX - 1));
  TRY(check_range("span_window", args->span_window, 0, INT32_MAX));
  TRY(check_range("span_lookahead", args->span_lookahead, 0, ATTENTION_MAX_INDEX - 1));
  if (args->span_offsets != NULL)
    return CUBINET_OK;
  TRY(CHECK_UNSET(args, spans, reason));
  TRY(CHECK_UNSET(args, span_count, reason));
  TRY(CHECK_UNSET(args, span_window, reason));
  return CHECK_UNSET(args, span_lookahead, reason);
}

static cubinet_status check_masks(const cubinet_attention_args *args) {
  TRY(check_range("window", args->window, 0, INT32_MAX));
  TRY(check_range("chunk", args->chunk, 0, INT32_MAX));
  TRY(check_range("lookahead", args->lookahead, 0, ATTENTION_MAX_INDEX - 1));
  if (args->flags & CUBINET_ATTENTION_CHUNKS_FROM_FIRST_KEY) {
    static const char name[] = "CUBINET_ATTENTION_CHUNKS_FROM_FIRST_KEY";
    TRY(check_unset(name, args->chunk == 0, "chunk is 0"));
    TRY(check_no_tree(args, name, true));
  }
  TRY(check_no_tree(args, "lookahead", args->lookahead != 0));
  TRY(check_no_tree(args, "span_offsets", args->span_offsets != NULL));
  TRY(check_no_tree(args, "CUBINET_ATTENTION_SYMMETRIC_ALIBI",
                    (args->flags & CUBINET_ATTENTION_SYMMETRIC_ALIBI) != 0));
  return check_spans(args);
}

static cubinet_status resolve_biases(cubinet_attention_args *args) {
  if (args->alibi_slopes == NULL) {
    TRY(CHECK_UNSET(args, alibi_stride, "alibi_slopes is null"));
    TRY(check_unset("CUBINET_ATTENTION_SYMMETRIC_ALIBI",
                    (args->flags & CUBINET_ATTENTION_SYMMETRIC_ALIBI) != 0,
                    "alibi_slopes is null"));
  }
  TRY(check_range("alibi_stride", args->alibi_stride, 0, INT32_MAX));
  if (args->sinks == NULL)
    TRY(CHECK_UNSET(args, sink_dtype, "sinks is null"));
  return resolve_float_dtype("sink_dtype", &args->sink_dtype);
}

#define CHECK_HEAD_SCALES(args, name)                                                              \
  check_head_scales(&(args)->name, #name ".request_stride", #name ".head_stride")

static cubinet_status check_head_scales(const cubinet_head_scales *scales, const char *request_name,
                                        const char *head_name) {
  const int64_t most = scales->data != NULL ? INT32_MAX : 0;
  TRY(check_range(request_name, scales->request_stride, 0, most));
  return check_range(head_name, scales->head_stride, 0, most);
}

static cubinet_status check_q_rope(const cubinet_attention_args *args) {
  if (args->q_rope == NULL) {
    TRY(CHECK_UNSET(args, q_rope_token_stride, "q_rope is null"));
    return CHECK_UNSET(args, q_rope_head_stride, "q_rope is null");
  }
  if (!(args->flags & CUBINET_ATTENTION_LATENT) || args->head_dim != LATENT_HEAD_DIM ||
      args->head_dim_v != LATENT_HEAD_DIM_V)
    return FAIL(CUBINET_UNSUPPORTED,
                "no attention kernel serves q_rope with this cache, whose head dims are %d and %d; "
                "accepted: a latent one of %d and %d",
                args->head_dim, args->head_dim_v, LATENT_HEAD_DIM, LATENT_HEAD_DIM_V);
  return CUBINET_OK;
}

/* The limits leave room for the change to base 2, and for a reciprocal. */
static cubinet_status check_scores(const cubinet_attention_args *args) {
  TRY(CHECK_HEAD_SCALES(args, q_scales));
  if (!(fabsf(args->softmax_scale) <= 1e30F))
    return FAIL(CUBINET_INVALID_ARGUMENT, "softmax_scale is %g; it must be from -1e30 to 1e30",
                (double)args->softmax_scale);
  if (args->soft_cap != 0 && !(args->soft_cap >= 1e-30F && args->soft_cap <= 1e30F))
    return FAIL(CUBINET_INVALID_ARGUMENT, "soft_cap is %g; it must be 0, or from 1e-30 to 1e30",
                (double)args->soft_cap);
  return CUBINET_OK;
}

static cubinet_status resolve_output(cubinet_attention_args *args) {
  if (args->out_dtype == 0)
    args->out_dtype = args->dtype;
  if (dtype_bits(args->out_dtype) == 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "out_dtype is %d, which is no data type",
                args->out_dtype);
  if (args->out_dtype != args->dtype && args->out_dtype != CUBINET_INT8 &&
      args->out_dtype != CUBINET_E4M3)
    return FAIL(CUBINET_UNSUPPORTED,
                "no attention kernel serves out_dtype %s; accepted: %s, int8, e4m3",
                cubinet_dtype_name(args->out_dtype), cubinet_dtype_name(args->dtype));
  TRY(CHECK_HEAD_SCALES(args, out_scales));
  if (args->out_scales.data == NULL)
    TRY(check_unset("CUBINET_ATTENTION_OUT_SCALES_DIVIDE",
                    (args->flags & CUBINET_ATTENTION_OUT_SCALES_DIVIDE) != 0,
                    "out_scales.data is null"));
  if (!isfinite(args->out_scale))
    return FAIL(CUBINET_INVALID_ARGUMENT, "out_scale is %g; it must be finite",
                (double)args->out_scale);
  if (!(args->out_min <= args->out_max))
    return FAIL(CUBINET_INVALID_ARGUMENT, "out_min is %g; it must not be above out_max, %g",
                (double)args->out_min, (double)args->out_max);
  return CUBINET_OK;
}

static cubinet_status resolve_tree(cubinet_attention_args *args) {
  if (args->tree_mask == NULL)
    return CHECK_UNSET(args, tree_mask_stride, "tree_mask is null");
  const int32_t words = (args->max_q_len - 1) / 32 + 1;
  if (args->tree_mask_stride == 0)
    args->tree_mask_stride = words;
  return check_range("tree_mask_stride", args->tree_mask_stride, words, 1 << 28);
}

cubinet_status resolve_attention(void *given, bool *is_empty) {
  cubinet_attention_args *args = given;
  *is_empty = args->batch == 0;
  TRY(check_flags(args->flags, 2 * CUBINET_ATTENTION_SELECTED_SLOTS - 1));
  if (args->flags & CUBINET_ATTENTION_CHUNK_INVARIANT)
    args->flags |= CUBINET_ATTENTION_BATCH_INVARIANT;
  TRY(resolve_layer(args));
  TRY(check_range("sm_budget", args->sm_budget, 0, INT32_MAX));
  TRY(check_masks(args));
  TRY(check_scores(args));
  TRY(resolve_biases(args));
  TRY(check_q_rope(args));
  TRY(resolve_tree(args));
  TRY(resolve_output(args));
  return resolve_lists(args);
}

cubinet_status resolve_attention_strides(cubinet_attention_args *args) {
  const int multiple = aligned_elements(args->dtype);
  const bool may_repeat = (args->flags & CUBINET_ATTENTION_BROADCAST) != 0;
  const int tail = args->q_rope != NULL ? args->head_dim - args->head_dim_v : 0;
  TRY(RESOLVE_ROWS(args, q_, args->q_count, args->q_heads, args->head_dim - tail, multiple,
                   may_repeat));
  TRY(RESOLVE_ROWS(args, q_rope_, args->q_count, args->q_heads, tail, multiple, may_repeat));
  TRY(RESOLVE_ROWS(args, out_, args->q_count, args->q_heads, args->head_dim_v, multiple));
  TRY(RESOLVE_ROWS(args, lse_, args->q_count, args->q_heads, 1, 1));
  return args->row_format != 0 ? resolve_page_table(args) : resolve_cache_strides(args);
}

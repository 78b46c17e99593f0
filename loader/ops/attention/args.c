/* Checks an attention call, and makes its defaults explicit. */
#include <math.h>

#include "ops/attention/attention.h"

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
  TRY(check_flags(args->flags, CUBINET_ATTENTION_CAUSAL | CUBINET_ATTENTION_LSE_BASE2 |
                                   CUBINET_ATTENTION_PORTABLE | CUBINET_ATTENTION_BATCH_INVARIANT |
                                   CUBINET_ATTENTION_LATENT | CUBINET_ATTENTION_CLEAR_PADDING));
  TRY(resolve_layer(args));
  TRY(check_range("sm_budget", args->sm_budget, 0, INT32_MAX));
  TRY(check_scores(args));
  TRY(resolve_tree(args));
  return resolve_output(args);
}

cubinet_status resolve_attention_strides(cubinet_attention_args *args) {
  const int multiple = aligned_elements(args->dtype);
  TRY(RESOLVE_ROWS(args, q_, args->q_count, args->q_heads, args->head_dim, multiple));
  TRY(RESOLVE_ROWS(args, out_, args->q_count, args->q_heads, args->head_dim_v, multiple));
  TRY(RESOLVE_ROWS(args, lse_, args->q_count, args->q_heads, 1, 1));
  return resolve_cache_strides(args);
}

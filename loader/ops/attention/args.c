#include "ops/attention/args.h"

#include <math.h>

#include "operands.h"
#include "ops/shared/layer_args.h"
#include "sized.h"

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
  if (args->out_dtype != args->dtype && dtype_bits(args->out_dtype) != 8)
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

cubinet_status read_attention_args(const cubinet_attention_args *theirs,
                                   cubinet_attention_args *args) {
  TRY(read_sized(SIZED_TYPE(cubinet_attention_args, tree_mask_stride), theirs, args));
  return resolve_latent_cache(args);
}

cubinet_status resolve_attention_args(cubinet_attention_args *args) {
  TRY(check_flags(args->flags, CUBINET_ATTENTION_CAUSAL | CUBINET_ATTENTION_LSE_BASE2 |
                                   CUBINET_ATTENTION_PORTABLE | CUBINET_ATTENTION_BATCH_INVARIANT |
                                   CUBINET_ATTENTION_LATENT | CUBINET_ATTENTION_CLEAR_PADDING));
  TRY(resolve_layer(args));
  TRY(check_range("sm_budget", args->sm_budget, 0, INT32_MAX));
  TRY(check_scores(args));
  TRY(resolve_tree(args));
  return resolve_output(args);
}

cubinet_status check_attention_memory(const cubinet_attention_args *args) {
  TRY(check_required("q", args->q, TENSOR_ALIGNMENT));
  TRY(check_required("out", args->out, TENSOR_ALIGNMENT));
  TRY(check_cache_memory(args));
  TRY(check_request_memory(args));
  TRY(check_aligned("first_positions", args->first_positions, sizeof(int32_t)));
  TRY(check_aligned("first_keys", args->first_keys, sizeof(int32_t)));
  TRY(check_aligned("tree_mask", args->tree_mask, sizeof(uint32_t)));
  TRY(check_aligned("alibi_slopes", args->alibi_slopes, sizeof(float)));
  TRY(check_aligned("sinks", args->sinks, sizeof(float)));
  TRY(check_aligned("out_shift", args->out_shift, TENSOR_ALIGNMENT));
  TRY(check_aligned("out_smooth", args->out_smooth, TENSOR_ALIGNMENT));
  TRY(check_aligned("lse", args->lse, sizeof(float)));
  return check_aligned("workspace", args->workspace, TENSOR_ALIGNMENT);
}

cubinet_status resolve_attention_strides(cubinet_attention_args *args) {
  const int multiple = aligned_elements(args->dtype);
  TRY(RESOLVE_ROWS(args, q_, args->q_count, args->q_heads, args->head_dim, multiple));
  TRY(RESOLVE_ROWS(args, out_, args->q_count, args->q_heads, args->head_dim_v, multiple));
  TRY(RESOLVE_ROWS(args, lse_, args->q_count, args->q_heads, 1, 1));
  return resolve_cache_strides(args);
}

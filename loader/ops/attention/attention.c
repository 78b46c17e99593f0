/* The attention operator. */
#include "ops/attention/attention.h"

#include <math.h>

typedef cubinet_attention_args Args;
_Static_assert(sizeof(AttentionCall) <= PLAN_STORAGE_BYTES, "a plan has room");

static const float kLog2E = 1.44269504F, kLn2 = 0.693147181F;

static int64_t relate_operands(const void *given) {
  const Args *args = given;
  return relate_caches(&args->k, &args->v, args->page_table_stride,
                       args->flags & CUBINET_ATTENTION_LATENT);
}

static cubinet_status check_launch(const void *resolved) {
  const Args *args = resolved;
  if (args->span_count != 0)
    TRY(check_required("spans", args->spans, 1));
  TRY(check_aligned("sinks", args->sinks, (uintptr_t)dtype_bits(args->sink_dtype) / 8));
  TRY(check_cache_memory(args));
  return check_request_memory(args);
}

static HeadScaleParams head_scale_params(const cubinet_head_scales *scales) {
  return (HeadScaleParams){NULL, (int)scales->request_stride, (int)scales->head_stride};
}

static ShapingParams shaping_params(const Args *args) {
  const bool clamps = args->out_min != 0 || args->out_max != 0;
  if (!clamps && args->out_dtype == args->dtype && args->out_scale == 0 && !args->out_shift &&
      !args->out_smooth && !args->out_scales.data)
    return (ShapingParams){0};
  const float limit = args->out_dtype == CUBINET_INT8 ? 127 : INFINITY;
  return (ShapingParams){.scale = args->out_scale != 0 ? args->out_scale : 1,
                         .min = clamps ? args->out_min : -limit,
                         .max = clamps ? args->out_max : limit,
                         .divides = (args->flags & CUBINET_ATTENTION_OUT_SCALES_DIVIDE) != 0,
                         .scales = head_scale_params(&args->out_scales)};
}

static cubinet_status plan_attention(void *resolved, Plan *plan) {
  Args *args = resolved;
  AttentionChoice choice;
  TRY(choose_attention_kernels(args, plan->device, &choice));
  TRY(resolve_attention_strides(args));

  AttentionCall *call = store(plan, sizeof *call);
  AttentionParams *params = &call->params;
  const float scale =
      args->softmax_scale != 0 ? args->softmax_scale : 1 / __builtin_sqrtf((float)args->head_dim);
  fill_layer_params(args, params);
  params->q = row_strides(args->q_token_stride, args->q_head_stride, 2);
  params->q_tail = args->q_rope != NULL
                       ? row_strides(args->q_rope_token_stride, args->q_rope_head_stride, 2)
                       : params->q;
  params->out =
      row_strides(args->out_token_stride, args->out_head_stride, dtype_bits(args->out_dtype) / 8);
  params->lse = row_strides(args->lse_token_stride, args->lse_head_stride, sizeof(float));
  params->score_scale = scale * kLog2E;
  params->soft_cap = args->soft_cap * kLog2E;
  params->q_scales = head_scale_params(&args->q_scales);
  params->alibi_stride = args->alibi_stride;
  params->alibi_is_symmetric = (args->flags & CUBINET_ATTENTION_SYMMETRIC_ALIBI) != 0;
  params->sink_dtype = args->sink_dtype;
  params->lse_scale = args->flags & CUBINET_ATTENTION_LSE_BASE2 ? 1 : kLn2;
  params->out_dtype = args->out_dtype;
  params->shaping = shaping_params(args);
  return plan_attention_launches(args, choice, call, plan);
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  AttentionCall *call = (AttentionCall *)plan->storage;
  AttentionParams *params = &call->params;
  bind_layer(args, params);
  params->q.data = (char *)args->q;
  params->q_tail.data = args->q_rope != NULL ? (char *)args->q_rope
                                             : params->q.data + sizeof(int16_t) * LATENT_HEAD_DIM_V;
  params->q_scales.data = args->q_scales.data;
  params->out.data = args->out;
  params->lse.data = (char *)args->lse;
  params->alibi_slopes = args->alibi_slopes;
  params->sinks = args->sinks;
  params->shaping.shift = args->out_shift;
  params->shaping.smooth = args->out_smooth;
  params->shaping.scales.data = args->out_scales.data;
  if (plan->workspace_bytes != 0) {
    params->partial_values = (float *)((char *)args->workspace + call->values_offset);
    params->partial_stats = (float *)((char *)args->workspace + call->stats_offset);
    params->append.schedule = (Schedule *)((char *)args->workspace + call->schedule_offset);
    params->sharing.prefixes = (SharedPrefix *)((char *)args->workspace + call->prefixes_offset);
  }
  return CUBINET_OK;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  static const char *const cuts[] = {
      [CUT_AT_SHARES] = "the batch's tokens are split into equal shares",
      [CUT_SPARINGLY] =
          "the batch's tokens are split into equal shares, half as many if they are few",
      [CUT_NOWHERE] = "requests are short, so each gets its own blocks",
      [CUT_BY_LENGTH] = "batch-invariant, so each request is split by its own length",
  };
  const Args *args = resolved;
  const AttentionParams *params = plan->launches->params;
  phrase_add(&said->request,
             "%s with a cache of %s, %d/%d heads of %d, pages of %d, %dx%d, max_q_len %d",
             cubinet_dtype_name(args->dtype), cubinet_dtype_name(args->kv_dtype), args->q_heads,
             args->kv_heads, args->head_dim, args->page_size, args->batch, args->max_kv_len,
             args->max_q_len);
  phrase_add(&said->reason, "the tile with the fewest blocks and the least padding");
  if (params->queries.decode_limit != 0)
    phrase_add(&said->reason, "; decode takes the requests of up to %d queries; %s",
               params->queries.decode_limit, cuts[params->cut]);
  if (params->sharers != 0)
    phrase_add(&said->reason, "; it looks for shared pages");
}

const Operator attention_operator = {
    .name = "attention",
    OPERATOR_ARGS(cubinet_attention_args, tree_mask_stride),
    .workspace = offsetof(Args, workspace),
    .operands = (const Operand[]){REQUIRED(q, 16),
                                  REQUIRED(out, 16),
                                  LAYER_OPERANDS,
                                  OPTIONAL(first_positions, 4),
                                  OPTIONAL(first_keys, 4),
                                  OPTIONAL(tree_mask, 4),
                                  OPTIONAL(alibi_slopes, 4),
                                  OPTIONAL(sinks, 2),
                                  OPTIONAL(spans, 4),
                                  OPTIONAL(span_offsets, 4),
                                  OPTIONAL(q_scales.data, 4),
                                  OPTIONAL(out_scales.data, 4),
                                  OPTIONAL(q_rope, 16),
                                  OPTIONAL(out_shift, 16),
                                  OPTIONAL(out_smooth, 16),
                                  OPTIONAL(lse, 4),
                                  OPTIONAL(workspace, 16),
                                  {0}},
    .resolve = resolve_attention,
    .plan = plan_attention,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
    .relate_operands = relate_operands,
    .validate = validate_requests,
};

cubinet_status cubinet_attention_workspace(const Args *args, const cubinet_device *device,
                                           size_t *bytes) {
  return workspace_call(&attention_operator, args, device, bytes);
}

cubinet_status cubinet_attention_validate(const Args *args, void *stream) {
  return validate_call(&attention_operator, args, stream);
}

/* The attention operator. */
#include "ops/attention/attention.h"

typedef cubinet_attention_args Args;
_Static_assert(sizeof(AttentionCall) <= PLAN_STORAGE_BYTES, "a plan has room");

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
  return has_requests(args) ? check_request_memory(args) : CUBINET_OK;
}

static cubinet_status plan_attention(void *resolved, Plan *plan) {
  Args *args = resolved;
  if (is_sparse(args))
    return plan_sparse(args, plan);
  AttentionChoice choice;
  TRY(choose_attention_kernels(args, plan->device, &choice));
  TRY(resolve_attention_strides(args));

  AttentionCall *call = store(plan, sizeof *call);
  fill_attention_params(args, &call->params);
  return plan_attention_launches(args, choice, call, plan);
}

static cubinet_status bind(const void *given, Plan *plan) {
  bind_attention(given, plan);
  if (is_sparse(given))
    bind_sparse(given, (AttentionCall *)plan->storage);
  return CUBINET_OK;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  static const char *const cuts[] = {
      [CUT_AT_SHARES] = "the batch's tokens are split into equal shares",
      [CUT_SPARINGLY] =
          "the batch's tokens are split into equal shares, half as many if they are few",
      [CUT_NOWHERE] = "requests are short or very many, so each gets its own blocks",
      [CUT_BY_LENGTH] = "batch-invariant, so each request is split by its own length",
  };
  const Args *args = resolved;
  const AttentionParams *params = &((const AttentionCall *)plan->storage)->params;
  phrase_add(&said->request,
             "%s with a cache of %s, %d/%d heads of %d, pages of %d, %dx%d, max_q_len %d",
             cubinet_dtype_name(args->dtype), cubinet_dtype_name(args->kv_dtype), args->q_heads,
             args->kv_heads, args->head_dim, args->page_size, args->batch, args->max_kv_len,
             args->max_q_len);
  if (args->selected != NULL)
    phrase_add(&said->request, ", lists of %d", args->selected_count);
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
                                  OPTIONAL(selected, 4),
                                  OPTIONAL(selected_lens, 4),
                                  OPTIONAL(second_cache, 16),
                                  OPTIONAL(second_page_table, 4),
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

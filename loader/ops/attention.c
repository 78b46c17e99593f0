/* The attention call: validate (attention_args.c), choose (attention_plan.c), fill the kernels'
 * parameters, launch. */
#include "device.h"
#include "dtype.h"
#include "environment.h"
#include "ops/attention_args.h"
#include "ops/attention_plan.h"

static const float kLog2E = 1.44269504F, kLn2 = 0.693147181F;

static CacheParams cache_params(const cubinet_cache *cache, int64_t element_bytes) {
  return (CacheParams){
      .data = cache->data,
      .page_table = cache->page_table,
      .scales = cache->scales,
      .page_stride = cache->page_stride * element_bytes,
      .token_stride = cache->token_stride * element_bytes,
      .head_stride = cache->head_stride * element_bytes,
      .scale_head_stride = cache->scale_mode == CUBINET_SCALE_PER_HEAD,
  };
}

static RowParams row_params(const void *data, int64_t token_stride, int64_t head_stride,
                            int64_t element_bytes) {
  return (RowParams){(char *)data, token_stride * element_bytes, head_stride * element_bytes};
}

/* With s = ceil(log2(page_size)), multiplying by ceil(2^(31 + s) / page_size) and shifting divides
 * every token below 2^31 exactly. A reciprocal of zero puts all tokens on a request's first page.
 */
static void fill_paging(const cubinet_attention_args *args, AttentionParams *params) {
  if (args->page_size == 0) {
    params->page_count = (unsigned)args->batch;
    return;
  }
  const unsigned size = (unsigned)args->page_size;
  params->page_size = size;
  params->page_shift = 31 + (size == 1 ? 0 : 32 - (unsigned)__builtin_clz(size - 1));
  params->page_reciprocal = (unsigned)(((1ULL << params->page_shift) + size - 1) / size);
  params->page_count = (unsigned)args->page_count;
  params->page_table_stride = args->page_table_stride;
}

static AttentionParams fill_params(const cubinet_attention_args *args, const AttentionPlan *plan) {
  const float scale =
      args->softmax_scale != 0 ? args->softmax_scale : 1 / __builtin_sqrtf((float)args->head_dim);
  const int cache_bytes = dtype_bits(args->kv_dtype) / 8;
  AttentionParams params = {
      .kv_lens = args->kv_lens,
      .batch = args->batch,
      .max_kv_len = args->max_kv_len,
      .step_shift = __builtin_ctz((unsigned)plan->step_tokens),
      .whole_requests = plan->whole_requests,
      .q_heads = args->q_heads,
      .q_per_kv = args->q_heads / args->kv_heads,
      .heads_per_block = plan->heads_per_block,
      .head_dim_v = args->head_dim_v,
      .k = cache_params(&args->k, cache_bytes),
      .v = cache_params(&args->v, cache_bytes),
      .q = row_params(args->q, args->q_token_stride, args->q_head_stride, 2),
      .out = row_params(args->out, args->out_token_stride, args->out_head_stride, 2),
      .lse = row_params(args->lse, args->lse_token_stride, args->lse_head_stride, sizeof(float)),
      .score_scale = scale * kLog2E,
      .lse_scale = args->flags & CUBINET_ATTENTION_LSE_BASE2 ? 1 : kLn2,
      .out_dtype = args->out_dtype,
  };
  fill_paging(args, &params);
  if (plan->plan.workspace_bytes != 0) {
    params.partial_values = args->workspace;
    params.partial_stats = params.partial_values + plan->stats_offset / sizeof(float);
  }
  return params;
}

static cubinet_status launch(cubinet_attention_args *args, const ContextScope *scope) {
  AttentionPlan plan;
  TRY(plan_attention(args, context_device(scope->state), &plan));
  TRY(resolve_attention_strides(args));
  TRY(check_workspace(&plan.plan, args->workspace, args->workspace_bytes));
  if (environment()->log)
    log_attention(args, &plan);
  AttentionParams params = fill_params(args, &plan);
  return run_plan(&plan.plan, scope, &params, sizeof params);
}

cubinet_status cubinet_attention(const cubinet_attention_args *theirs, void *stream) {
  cubinet_attention_args args;
  TRY(read_attention_args(theirs, &args));
  if (args.batch == 0)
    return CUBINET_OK;
  TRY(check_attention_memory(&args));
  ContextScope scope;
  TRY(enter_context(stream, args.q, &scope));
  return leave_context(&scope, launch(&args, &scope));
}

cubinet_status cubinet_attention_match(const cubinet_attention_args *theirs,
                                       const cubinet_device *their_device, cubinet_plan *result) {
  cubinet_attention_args args;
  cubinet_device device;
  AttentionPlan plan;
  TRY(read_attention_args(theirs, &args));
  TRY(read_device(their_device, &device));
  TRY(plan_attention(&args, &device, &plan));
  TRY(resolve_attention_strides(&args));
  return report_plan(&plan.plan, result);
}

cubinet_status cubinet_attention_workspace(const cubinet_attention_args *args,
                                           const cubinet_device *device, size_t *bytes) {
  if (bytes == NULL)
    return FAIL(CUBINET_INVALID_ARGUMENT, "bytes is null");
  cubinet_plan plan = {.size = sizeof plan};
  TRY(cubinet_attention_match(args, device, &plan));
  *bytes = plan.workspace_bytes;
  return CUBINET_OK;
}

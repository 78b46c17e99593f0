/* The attention call: check (attention_args.c), choose (attention_choice.c), size the grids and the
 * workspace (attention_plan.c), fill the kernels' parameters (attention_params.c), launch. */
#include "device.h"
#include "environment.h"
#include "ops/attention/args.h"
#include "ops/attention/memo.h"
#include "ops/attention/params.h"
#include "ops/attention/validate.h"

static cubinet_status prepare(cubinet_attention_args *args, const ContextScope *scope,
                              AttentionPlan *plan, AttentionParams *params) {
  TRY(plan_attention(args, context_device(scope->state), plan));
  TRY(resolve_attention_strides(args));
  TRY(check_workspace(&plan->plan, args->workspace, args->workspace_bytes));
  fill_attention_params(args, plan, params);
  return CUBINET_OK;
}

/* A forced name may change behind its pointer, and the log wants every call. */
static cubinet_status launch_anew(cubinet_attention_args *args, const AttentionKey *key,
                                  AttentionMemo *memo, const ContextScope *scope) {
  AttentionMemo call = {*key, context_id(scope->state)};
  if (memo != NULL)
    TRY(resolve_attention_args(args));
  TRY(prepare(args, scope, &call.plan, &call.params));
  if (environment()->log)
    log_attention(args, &call.plan);
  else if (args->kernel_name == NULL)
    *(memo != NULL ? memo : new_attention_memo()) = call;
  return run_plan(&call.plan.plan, scope, &call.params, sizeof call.params);
}

static cubinet_status launch_again(const cubinet_attention_args *args, AttentionMemo *memo,
                                   const ContextScope *scope) {
  bind_attention_memory(args, &memo->plan, &memo->params);
  return run_plan(&memo->plan.plan, scope, &memo->params, sizeof memo->params);
}

cubinet_status cubinet_attention(const cubinet_attention_args *theirs, void *stream) {
  cubinet_attention_args args;
  AttentionKey key;
  TRY(read_attention_args(theirs, &args));
  make_attention_key(&args, &key);
  AttentionMemo *memo = recall_attention(&key);
  if (memo == NULL)
    TRY(resolve_attention_args(&args));
  if (args.batch == 0)
    return CUBINET_OK;
  TRY(check_attention_memory(&args));

  ContextScope scope;
  TRY(enter_context(stream, args.q, &scope));
  const bool repeats = memo != NULL && memo->context_id == context_id(scope.state);
  return leave_context(&scope, repeats ? launch_again(&args, memo, &scope)
                                       : launch_anew(&args, &key, memo, &scope));
}

static cubinet_status validate(cubinet_attention_args *args, const ContextScope *scope) {
  AttentionPlan plan;
  AttentionParams params;
  TRY(prepare(args, scope, &plan, &params));
  TRY(DRIVER_CALL(cuStreamSynchronize, scope->stream));
  return validate_requests(params);
}

cubinet_status cubinet_attention_validate(const cubinet_attention_args *theirs, void *stream) {
  cubinet_attention_args args;
  TRY(read_attention_args(theirs, &args));
  TRY(resolve_attention_args(&args));
  if (args.batch == 0)
    return CUBINET_OK;
  TRY(check_attention_memory(&args));
  ContextScope scope;
  TRY(enter_context(stream, args.q, &scope));
  return leave_context(&scope, validate(&args, &scope));
}

cubinet_status cubinet_attention_match(const cubinet_attention_args *theirs,
                                       const cubinet_device *their_device, cubinet_plan *result) {
  cubinet_attention_args args;
  cubinet_device device;
  AttentionPlan plan;
  TRY(read_attention_args(theirs, &args));
  TRY(resolve_attention_args(&args));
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

/* The attention call: check (attention_args.c), choose (attention_plan.c), fill the kernels'
 * parameters (attention_params.c), launch. */
#include "device.h"
#include "environment.h"
#include "ops/attention_args.h"
#include "ops/attention_call.h"
#include "ops/attention_params.h"

cubinet_status with_attention_call(const cubinet_attention_args *theirs, void *stream,
                                   AttentionAction action) {
  cubinet_attention_args args;
  TRY(read_attention_args(theirs, &args));
  if (args.batch == 0)
    return CUBINET_OK;
  TRY(check_attention_memory(&args));
  ContextScope scope;
  TRY(enter_context(stream, args.q, &scope));
  return leave_context(&scope, action(&args, &scope));
}

cubinet_status prepare_attention(cubinet_attention_args *args, const cubinet_device *device,
                                 AttentionPlan *plan, AttentionParams *params) {
  TRY(plan_attention(args, device, plan));
  TRY(resolve_attention_strides(args));
  TRY(check_workspace(&plan->plan, args->workspace, args->workspace_bytes));
  fill_attention_params(args, plan, params);
  return CUBINET_OK;
}

static cubinet_status launch(cubinet_attention_args *args, const ContextScope *scope) {
  AttentionPlan plan;
  AttentionParams params;
  TRY(prepare_attention(args, context_device(scope->state), &plan, &params));
  if (environment()->log)
    log_attention(args, &plan);
  return run_plan(&plan.plan, scope, &params, sizeof params);
}

cubinet_status cubinet_attention(const cubinet_attention_args *args, void *stream) {
  return with_attention_call(args, stream, launch);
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

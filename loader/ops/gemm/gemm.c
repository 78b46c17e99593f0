/* The GEMM operator. */
#include "ops/gemm/gemm.h"

typedef cubinet_gemm_args Args;

void bind_gemm_weights(const Args *args, GemmParams *params) {
  if (is_packed(args)) {
    params->packed = packed_params(args->w_packing, args->w);
    params->out.channel_scales = (const float *)(params->packed.header + PACKED_HEADER_BYTES);
    return;
  }
  params->w.data = args->w;
  if (is_dense(args))
    params->zero_points = (ZeroPointParams){args->x_zero_points, args->w_sums};
  *(args->flags & CUBINET_GEMM_ROW_SCALES || is_dense(args) ? &params->out.channel_scales
                                                            : &params->w_scales.data) =
      args->w_scales.data;
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  const GemmCall *call = (const GemmCall *)plan->storage;
  GemmParams *params = call->params;
  bind_gemm_weights(args, params);
  params->x_scales.data = args->x_scales.data;
  params->out.y = args->y;
  params->out.bias = args->bias;
  params->out.global_scale = args->x_global_scale;
  params->fusion.residual.data = args->residual;
  params->prepare.nvfp4_scales = args->x_nvfp4_scales;
  if (call->prepares) {
    params->prepare.x.data = args->x;
    params->prepare.input_scales = args->input_scales;
    params->x.data = (char *)args->workspace + call->prepared_offset;
  } else {
    params->x.data = args->x;
    params->input_scales = args->input_scales;
  }
  if (call->combines)
    params->out.partials = (float *)((char *)args->workspace + call->partials_offset);
  return call->backend->bind != NULL ? call->backend->bind(call->row, params) : CUBINET_OK;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const Args *args = resolved;
  phrase_add(&said->request, "%d rows of %s times %d x %d of %s", args->m,
             cubinet_dtype_name(args->x_dtype), args->n, args->k,
             cubinet_dtype_name(args->w_dtype));
  phrase_add(&said->reason, "the fastest, at a modelled %.0f ns",
             (double)((const GemmCall *)plan->storage)->nanoseconds);
}

const Operator gemm_operator = {
    .name = "gemm",
    OPERATOR_ARGS(cubinet_gemm_args, kernel_name),
    .workspace = offsetof(Args, workspace),
    .operands = (const Operand[]){REQUIRED(y, 2),
                                  REQUIRED(x, 16),
                                  REQUIRED(w, 16),
                                  OPTIONAL(bias, 2),
                                  OPTIONAL(residual, 2),
                                  OPTIONAL(input_scales, 16),
                                  OPTIONAL(w_scales.data, 4),
                                  OPTIONAL(x_scales.data, 4),
                                  OPTIONAL(x_zero_points, 4),
                                  OPTIONAL(w_sums, 4),
                                  OPTIONAL(x_nvfp4_scales, 1),
                                  OPTIONAL(x_global_scale, 4),
                                  OPTIONAL(workspace, 16),
                                  {0}},
    .resolve = resolve_gemm,
    .plan = plan_gemm,
    .bind = bind,
    .describe = describe,
    .check_launch = check_gemm_memory,
    .workspace_bound = most_gemm_workspace,
};

cubinet_status cubinet_gemm_workspace(const Args *args, const cubinet_device *device,
                                      size_t *bytes) {
  return workspace_call(&gemm_operator, args, device, bytes);
}

/* It needs no workspace, and serves an m of 0 too. */
cubinet_status cubinet_gemm_validate(const Args *theirs, void *stream) {
  Args args;
  ContextScope scope;
  TRY(read_call(&gemm_operator, theirs, &args, true));
  TRY(check_required("w", args.w, TENSOR_ALIGNMENT));
  TRY(enter_context(stream, args.w, &scope));
  return leave_context(&scope, check_packed_header(&args, stream));
}

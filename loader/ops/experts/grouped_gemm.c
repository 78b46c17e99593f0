/* The grouped GEMM. */
#include "ops/experts/projection.h"

typedef cubinet_grouped_gemm_args Args;

enum { USUAL_ALIGNMENT = 128 };

static bool is_masked(const Args *args) {
  return args->grouping == CUBINET_GROUPING_MASKED;
}

static int64_t rows_of(const Args *args) {
  return (int64_t)args->m * (is_masked(args) ? args->experts : 1);
}

static cubinet_status read_projection(const Args *args, Projection *projection) {
  *projection = (Projection){"w",
                             &args->w,
                             {.dtype = args->dtype,
                              .x_dtype = args->x_dtype,
                              .m = args->m,
                              .n = args->n,
                              .k = args->k,
                              .x_stride = args->x_stride,
                              .y = args->y,
                              .y_stride = args->y_stride,
                              .x_scales = args->x_scales}};
  return resolve_projection(projection, args->experts);
}

static int x_bytes(const Args *args) {
  return args->x_dtype == CUBINET_E4M3 ? 1 : 2;
}

static cubinet_status resolve_masks(Args *args) {
  if (!is_masked(args))
    return check_unset("an expert stride of x or y, or expected_m",
                       (args->x_expert_stride | args->y_expert_stride |
                        args->x_scales_expert_stride | args->expected_m) != 0,
                       "the grouping is not masked");
  const int64_t x_rows = args->m * (args->x_stride != 0 ? args->x_stride : args->k),
                y_row = args->y_stride != 0 ? args->y_stride : args->n;
  args->x_expert_stride = args->x_expert_stride != 0 ? args->x_expert_stride : x_rows;
  args->y_expert_stride = args->y_expert_stride != 0 ? args->y_expert_stride : args->m * y_row;
  TRY(check_stride("x_expert_stride", (Axis){args->x_expert_stride, args->experts, 0,
                                             TENSOR_ALIGNMENT / x_bytes(args)}));
  TRY(check_stride("y_expert_stride", (Axis){args->y_expert_stride, args->experts,
                                             (args->m - 1) * y_row + args->n, 1}));
  if (args->x_dtype != CUBINET_E4M3)
    TRY(CHECK_UNSET(args, x_scales_expert_stride, "x_dtype is not e4m3"));
  TRY(check_stride("x_scales_expert_stride",
                   (Axis){args->x_scales_expert_stride, args->experts, 0, 1}));
  return check_range("expected_m", args->expected_m, 0, INT32_MAX);
}

static cubinet_status resolve(void *given, bool *is_empty) {
  Args *args = given;
  Projection projection;
  *is_empty = args->m == 0;
  TRY(check_flags(args->flags,
                  CUBINET_GROUPED_GEMM_BATCH_INVARIANT | CUBINET_GROUPED_GEMM_PORTABLE));
  TRY(CHECK_UNSET(args, unused, "it has no meaning yet"));
  TRY(check_range("grouping", args->grouping, 0, CUBINET_GROUPING_MASKED));
  TRY(check_range("experts", args->experts, 1, MOST_EXPERTS));
  TRY(check_range(is_masked(args) ? "m times experts" : "m", rows_of(args), 0, MOST_SLOTS));
  if (args->x_dtype != 0 && args->x_dtype != args->dtype && args->x_dtype != CUBINET_E4M3)
    return FAIL(CUBINET_UNSUPPORTED, "x_dtype is %d (%s); accepted: dtype, e4m3", args->x_dtype,
                cubinet_dtype_name(args->x_dtype));
  TRY(read_projection(args, &projection));
  const int multiple = TENSOR_ALIGNMENT / x_bytes(args);
  if ((args->k | projection.gemm.x_stride) % multiple != 0)
    return FAIL(CUBINET_UNSUPPORTED, "k is %d and x_stride %" PRId64 "; accepted: multiples of %d",
                args->k, args->x_stride, multiple);
  if (args->grouping != CUBINET_GROUPING_ENDS)
    TRY(CHECK_UNSET(args, alignment, "the grouping is not by ends"));
  TRY(check_range("alignment", args->alignment, 0, MOST_SLOTS));
  return resolve_masks(args);
}

static cubinet_status check_launch(const void *resolved) {
  Projection projection;
  TRY(read_projection(resolved, &projection));
  return check_projection_memory(&projection);
}

static cubinet_status plan_grouped_gemm(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const int rows = (int)rows_of(args);
  const Load load = {.experts = args->experts,
                     .most_rows = rows,
                     .usual_rows = args->expected_m != 0
                                       ? (float)(smaller(args->expected_m, args->m) * args->experts)
                                       : (float)rows,
                     .is_invariant = (args->flags & CUBINET_GROUPED_GEMM_BATCH_INVARIANT) != 0,
                     .is_portable = (args->flags & CUBINET_GROUPED_GEMM_PORTABLE) != 0,
                     .kernel_name = args->kernel_name,
                     .sorts = !is_masked(args) && args->grouping != CUBINET_GROUPING_ENDS};
  Projection projection;
  ScheduleParams *schedule = NULL;
  GroupedParams *params = NULL;
  TRY(read_projection(args, &projection));
  TRY(plan_projections(&projection, 1, &load, plan, &schedule, &params));
  schedule->rows = args->m;
  schedule->grouping = load.sorts ? ROWS_BY_ID : is_masked(args) ? ROWS_BY_COUNT : ROWS_BY_END;
  schedule->alignment = args->alignment != 0 ? args->alignment : USUAL_ALIGNMENT;
  params->group.gathers = params->group.scatters = params->gemm.out.is_fused = load.sorts;
  params->group.strides.x = x_bytes(args) * args->x_expert_stride;
  params->group.strides.x_scales = 4 * args->x_scales_expert_stride;
  params->group.strides.y = 2 * args->y_expert_stride;
  params->gemm.out.is_aligned &= params->group.strides.y % TENSOR_ALIGNMENT == 0;
  return CUBINET_OK;
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  ScheduleParams *schedule = plan->launches[0].params;
  GroupedParams *params = plan->launches[1].params;
  schedule->ids.ids = schedule->numbers = args->groups;
  bind_schedule(schedule, args->workspace);
  params->gemm.x.data = args->x;
  params->gemm.x_scales.data = args->x_scales.data;
  params->gemm.out.y = args->y;
  return bind_projection(&args->w, NULL, args->dtype, schedule, &plan->launches[1]);
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const Args *args = resolved;
  (void)plan;
  phrase_add(&said->request, "%" PRId64 " rows times %d experts of %d x %d of %s", rows_of(args),
             args->experts, args->n, args->k, cubinet_dtype_name(args->w.dtype));
  phrase_add(&said->reason, "the fastest for an expert's likely rows");
}

static size_t workspace_bound(const void *resolved, const cubinet_device *device) {
  const Args *args = resolved;
  (void)device;
  return most_schedule_bytes(args->experts, (int)rows_of(args));
}

const Operator grouped_gemm_operator = {
    .name = "grouped_gemm",
    OPERATOR_ARGS(cubinet_grouped_gemm_args, kernel_name),
    .workspace = offsetof(Args, workspace),
    .operands = (const Operand[]){REQUIRED(y, 2),
                                  REQUIRED(x, 16),
                                  REQUIRED(groups, 4),
                                  EXPERT_OPERANDS(w),
                                  OPTIONAL(x_scales.data, 4),
                                  OPTIONAL(workspace, 16),
                                  {0}},
    .resolve = resolve,
    .plan = plan_grouped_gemm,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
    .workspace_bound = workspace_bound,
};

cubinet_status cubinet_grouped_gemm_workspace(const Args *args, const cubinet_device *device,
                                              size_t *bytes) {
  return workspace_call(&grouped_gemm_operator, args, device, bytes);
}

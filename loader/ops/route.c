/* The router of a mixture of experts. */
#include "cubinet/route.h"

#include <math.h>

#include "match.h"
#include "operator.h"
#include "ops/shared/matrix.h"
#include "route/params.h"

typedef cubinet_route_args Args;

_Static_assert((int)SCORE_SIGMOID == CUBINET_SCORE_SIGMOID &&
                   (int)SCORE_SQRT_SOFTPLUS == CUBINET_SCORE_SQRT_SOFTPLUS,
               "the kernel takes the caller's score as it is");

static cubinet_status check_groups(const Args *args) {
  if (args->groups == 0)
    return check_unset("top_groups or CUBINET_ROUTE_GROUPS_BY_MAX",
                       args->top_groups != 0 || args->flags & CUBINET_ROUTE_GROUPS_BY_MAX,
                       "groups is 0");
  TRY(check_range("groups", args->groups, 1, MOST_EXPERT_GROUPS));
  if (args->experts % args->groups != 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "groups is %d, which does not divide the %d experts",
                args->groups, args->experts);
  return check_range("top_groups", args->top_groups,
                     divide_up(args->top_k, args->experts / args->groups), args->groups);
}

static cubinet_status check_lookup(const Args *args) {
  static const char reason[] = "the ids are looked up";
  if (args->table_rows == 0)
    return check_unset("id_table, tokens or CUBINET_ROUTE_INT64_LOOKUP",
                       args->id_table != NULL || args->tokens != NULL ||
                           args->flags & CUBINET_ROUTE_INT64_LOOKUP,
                       "table_rows is 0");
  TRY(check_range("table_rows", args->table_rows, 1, INT32_MAX));
  TRY(CHECK_UNSET(args, bias, reason));
  return CHECK_UNSET(args, groups, reason);
}

static cubinet_status resolve(void *given, bool *is_empty) {
  Args *args = given;
  *is_empty = args->m == 0;
  TRY(check_flags(args->flags, CUBINET_ROUTE_NORMALIZE | CUBINET_ROUTE_GROUPS_BY_MAX |
                                   CUBINET_ROUTE_INT64_LOOKUP));
  TRY(check_float_dtype("dtype", args->dtype));
  TRY(resolve_float_dtype("vector_dtype", &args->vector_dtype));
  TRY(check_range("m", args->m, 0, GEMM_MOST_M));
  TRY(check_range("experts", args->experts, 1, MOST_EXPERTS));
  TRY(check_range("top_k", args->top_k, 1, smaller(args->experts, MOST_TOP_K)));
  TRY(check_range("score", args->score, 0, CUBINET_SCORE_SQRT_SOFTPLUS));
  if (!isfinite(args->scale))
    return FAIL(CUBINET_INVALID_ARGUMENT, "scale is %g; it must be finite", (double)args->scale);
  TRY(check_groups(args));
  TRY(check_lookup(args));
  return resolve_stride("logits_stride", &args->logits_stride, args->m, args->experts, 1);
}

static cubinet_status check_launch(const void *resolved) {
  const Args *args = resolved;
  const uintptr_t number = (uintptr_t)dtype_bits(args->vector_dtype) / 8;
  const uintptr_t integer = args->flags & CUBINET_ROUTE_INT64_LOOKUP ? 8 : 4;
  TRY(check_aligned("logits", args->logits, (uintptr_t)dtype_bits(args->dtype) / 8));
  TRY(check_aligned("bias", args->bias, number));
  TRY(check_aligned("expert_scales", args->expert_scales, number));
  if (args->table_rows == 0)
    return CUBINET_OK;
  TRY(check_required("id_table", args->id_table, integer));
  return check_required("tokens", args->tokens, integer);
}

static cubinet_status plan_route(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const RouteRequest request = {.experts = args->experts, .top_k = args->top_k};
  const KernelRow *row = NULL;
  TRY(match_kernel(&(KernelQuery){"route", "route", &request, args->kernel_name}, plan->device,
                   &row));
  RouteParams *params = store(plan, sizeof *params);
  *params = (RouteParams){.logits_stride = args->logits_stride,
                          .dtype = args->dtype,
                          .vector_dtype = args->vector_dtype,
                          .experts = args->experts,
                          .top_k = args->top_k,
                          .score = args->score,
                          .groups = args->top_groups < args->groups ? args->groups : 0,
                          .top_groups = args->top_groups,
                          .ranks_groups_by_max = (args->flags & CUBINET_ROUTE_GROUPS_BY_MAX) != 0,
                          .normalises = (args->flags & CUBINET_ROUTE_NORMALIZE) != 0,
                          .scale = args->scale != 0 ? args->scale : 1,
                          .table_rows = args->table_rows,
                          .has_int64_lookup = (args->flags & CUBINET_ROUTE_INT64_LOOKUP) != 0};
  add_launch(plan, row, params, args->m, 1, 1);
  return CUBINET_OK;
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  RouteParams *params = (RouteParams *)plan->storage;
  params->logits = args->logits;
  params->bias = args->bias;
  params->expert_scales = args->expert_scales;
  params->id_table = args->id_table;
  params->tokens = args->tokens;
  params->ids = args->ids;
  params->weights = args->weights;
  return CUBINET_OK;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const Args *args = resolved;
  (void)plan;
  phrase_add(&said->request, "%d of %d experts for %d tokens", args->top_k, args->experts, args->m);
}

const Operator route_operator = {
    .name = "route",
    OPERATOR_ARGS(cubinet_route_args, kernel_name),
    .operands = (const Operand[]){REQUIRED(ids, 4),
                                  REQUIRED(weights, 4),
                                  REQUIRED(logits, 2),
                                  OPTIONAL(bias, 2),
                                  OPTIONAL(expert_scales, 2),
                                  OPTIONAL(id_table, 4),
                                  OPTIONAL(tokens, 4),
                                  {0}},
    .resolve = resolve,
    .plan = plan_route,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
};

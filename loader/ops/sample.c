/* The sampler. */
#include "cubinet/sample.h"

#include "match.h"
#include "operator.h"
#include "ops/shared/matrix.h"
#include "sample/params.h"

typedef cubinet_sample_args Args;

static cubinet_status check_greedy(const Args *args) {
  static const char reason[] = "temperatures is null, so all rows are greedy";
  TRY(CHECK_UNSET(args, top_k, reason));
  TRY(CHECK_UNSET(args, top_p, reason));
  TRY(CHECK_UNSET(args, min_p, reason));
  TRY(CHECK_UNSET(args, seeds, reason));
  return CHECK_UNSET(args, positions, reason);
}

static cubinet_status resolve(void *given, bool *is_empty) {
  Args *args = given;
  *is_empty = args->m == 0;
  TRY(check_flags(args->flags, CUBINET_SAMPLE_INT64_TOKENS | CUBINET_SAMPLE_INT64_POSITIONS));
  TRY(CHECK_UNSET(args, unused, "it has no meaning yet"));
  TRY(check_float_dtype("dtype", args->dtype));
  TRY(check_range("m", args->m, 0, GEMM_MOST_M));
  TRY(check_range("n", args->n, 1, 1 << 24));
  if (args->temperatures == NULL)
    TRY(check_greedy(args));
  return resolve_stride("logits_stride", &args->logits_stride, args->m, args->n, 1);
}

static cubinet_status check_launch(const void *resolved) {
  const Args *args = resolved;
  if (args->temperatures != NULL)
    TRY(check_required("seeds", args->seeds, 8));
  TRY(check_aligned("logits", args->logits, (uintptr_t)dtype_bits(args->dtype) / 8));
  TRY(check_aligned("tokens", args->tokens, args->flags & CUBINET_SAMPLE_INT64_TOKENS ? 8 : 4));
  return check_aligned("positions", args->positions,
                       args->flags & CUBINET_SAMPLE_INT64_POSITIONS ? 8 : 4);
}

static cubinet_status match_role(const Args *args, const char *role, const Plan *plan,
                                 const KernelRow **row) {
  const SampleRequest request = {.dtype = args->dtype};
  return match_kernel(
      &(KernelQuery){"sample", role, &request, forced_in_role(args->kernel_name, "sample", role)},
      plan->device, row);
}

static cubinet_status plan_sample(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const KernelRow *summarise = NULL, *choose = NULL;
  TRY(match_role(args, "summarise", plan, &summarise));
  TRY(match_role(args, "choose", plan, &choose));
  SampleParams *params = store(plan, sizeof *params);
  *params =
      (SampleParams){.stride = args->logits_stride * dtype_bits(args->dtype) / 8,
                     .n = args->n,
                     .segment_count = divide_up(args->n, SEGMENT_LOGITS),
                     .has_int64_positions = (args->flags & CUBINET_SAMPLE_INT64_POSITIONS) != 0,
                     .has_int64_tokens = (args->flags & CUBINET_SAMPLE_INT64_TOKENS) != 0};
  reserve(plan, sizeof(Segment) * (size_t)args->m * (size_t)params->segment_count);
  add_launch(plan, summarise, params, args->m,
             divide_up(params->segment_count, summarise->threads / 32), 1);
  add_launch(plan, choose, params, args->m, 1, 1);
  return CUBINET_OK;
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  SampleParams *params = (SampleParams *)plan->storage;
  params->logits = args->logits;
  params->temperatures = args->temperatures;
  params->top_k = args->top_k;
  params->top_p = args->top_p;
  params->min_p = args->min_p;
  params->seeds = (const unsigned long long *)args->seeds;
  params->positions = args->positions;
  params->tokens = args->tokens;
  params->logprobs = args->logprobs;
  params->segments = args->workspace;
  return CUBINET_OK;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const Args *args = resolved;
  (void)plan;
  phrase_add(&said->request, "%d x %d of %s%s", args->m, args->n, cubinet_dtype_name(args->dtype),
             args->temperatures == NULL ? ", greedy" : "");
}

const Operator sample_operator = {
    .name = "sample",
    OPERATOR_ARGS(cubinet_sample_args, kernel_name),
    .workspace = offsetof(Args, workspace),
    .operands = (const Operand[]){REQUIRED(tokens, 4),
                                  REQUIRED(logits, 2),
                                  OPTIONAL(logprobs, 4),
                                  OPTIONAL(temperatures, 4),
                                  OPTIONAL(top_k, 4),
                                  OPTIONAL(top_p, 4),
                                  OPTIONAL(min_p, 4),
                                  OPTIONAL(seeds, 8),
                                  OPTIONAL(positions, 4),
                                  OPTIONAL(workspace, 16),
                                  {0}},
    .resolve = resolve,
    .plan = plan_sample,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
};

cubinet_status cubinet_sample_workspace(const Args *args, const cubinet_device *device,
                                        size_t *bytes) {
  return workspace_call(&sample_operator, args, device, bytes);
}

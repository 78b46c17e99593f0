/* Activations, gated or not. */
#include "cubinet/activation.h"

#include "activation/params.h"
#include "match.h"
#include "operator.h"
#include "ops/shared/nonlinearity.h"
#include "ops/shared/rowwise.h"

typedef cubinet_activation_args Args;

static bool is_interleaved(const Args *args) {
  return (args->flags & CUBINET_ACTIVATION_INTERLEAVED) != 0;
}

static cubinet_status resolve(void *given, bool *is_empty) {
  Args *args = given;
  *is_empty = args->m == 0;
  TRY(check_flags(args->flags, QUANTIZE_FLAGS | CUBINET_ACTIVATION_INTERLEAVED));
  TRY(resolve_rows(ROWS_OF(args), "n", &args->out_stride));
  if (is_interleaved(args))
    TRY(CHECK_UNSET(args, up, "x is interleaved"));
  TRY(check_nonlinearity(NONLINEARITY_OF(args), is_interleaved(args) || args->up != NULL));
  TRY(RESOLVE_OPTIONAL_STRIDE(args, up));
  return resolve_stride("x_stride", &args->x_stride, args->m, args->n << is_interleaved(args), 8);
}

static int64_t overwrites_x(const void *given) {
  const Args *args = given;
  return args->out == args->x;
}

static cubinet_status check_launch(const void *resolved) {
  const Args *args = resolved;
  if (is_interleaved(args) && overwrites_x(args))
    return FAIL(CUBINET_INVALID_ARGUMENT, "out is x, which it may not be if x is interleaved");
  return check_rows_memory(ROWS_OF(args));
}

static cubinet_status plan_activation(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const ActivationRequest request = {.dtype = args->dtype};
  const KernelRow *row = NULL;
  TRY(match_kernel(&(KernelQuery){"activation", "activation", &request, args->kernel_name},
                   plan->device, &row));
  ActivationParams *params = store(plan, sizeof *params);
  *params = (ActivationParams){.rows = rows_params(ROWS_OF(args)),
                               .up_stride = 2 * args->up_stride,
                               .function = with_limits(NONLINEARITY_OF(args)),
                               .is_interleaved = is_interleaved(args)};
  add_launch(plan, row, params,
             divide_up((int64_t)params->rows.rows * params->rows.pieces.value, row->threads), 1, 1);
  return CUBINET_OK;
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  ActivationParams *params = (ActivationParams *)plan->storage;
  bind_rows(ROWS_OF(args), &params->rows);
  params->up = args->up;
  return CUBINET_OK;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const Args *args = resolved;
  (void)plan;
  phrase_add(&said->request, "%d x %d of %s", args->m, args->n, cubinet_dtype_name(args->dtype));
}

const Operator activation_operator = {
    .name = "activation",
    OPERATOR_ARGS(cubinet_activation_args, kernel_name),
    .operands = (const Operand[]){ROWS_OPERANDS, OPTIONAL(up, 16), {0}},
    .resolve = resolve,
    .plan = plan_activation,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
    .relate_operands = overwrites_x,
};

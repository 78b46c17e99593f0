/* The quantisation of activations. */
#include "match.h"
#include "operator.h"
#include "ops/shared/rowwise.h"
#include "quantize/params.h"

typedef cubinet_quantize_args Args;

static cubinet_status resolve(void *given, bool *is_empty) {
  Args *args = given;
  *is_empty = args->m == 0;
  TRY(check_flags(args->flags, QUANTIZE_FLAGS));
  TRY(CHECK_UNSET(args, unused, "it has no meaning yet"));
  TRY(check_16_bits(args->dtype));
  if (args->out_dtype != CUBINET_E4M3 && args->out_dtype != CUBINET_NVFP4)
    return FAIL(CUBINET_UNSUPPORTED, "out_dtype is %d (%s); accepted: e4m3, nvfp4", args->out_dtype,
                cubinet_dtype_name(args->out_dtype));
  TRY(resolve_rows(args, "k", &args->out_stride));
  return resolve_stride("x_stride", &args->x_stride, args->m, args->k, 8);
}

static cubinet_status check_launch(const void *resolved) {
  return check_rows_memory(resolved);
}

static cubinet_status plan_quantize(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const QuantizeRequest request = {.act_dtype = args->out_dtype, .dtype = args->dtype};
  const KernelRow *row = NULL;
  TRY(match_kernel(&(KernelQuery){"quantize", "quantize", &request, args->kernel_name},
                   plan->device, &row));
  RowsParams *params = store(plan, sizeof *params);
  *params = rows_params(args);
  add_launch(plan, row, params,
             divide_up((int64_t)params->rows * params->pieces.value,
                       (int64_t)row->threads * QUANTIZE_PIECES),
             1, 1);
  return CUBINET_OK;
}

static cubinet_status bind(const void *given, Plan *plan) {
  bind_rows(given, (RowsParams *)plan->storage);
  return CUBINET_OK;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const Args *args = resolved;
  (void)plan;
  phrase_add(&said->request, "%d x %d to %s", args->m, args->k,
             cubinet_dtype_name(args->out_dtype));
}

const Operator quantize_operator = {
    .name = "quantize",
    OPERATOR_ARGS(cubinet_quantize_args, kernel_name),
    .operands = (const Operand[]){ROWS_OPERANDS, {0}},
    .resolve = resolve,
    .plan = plan_quantize,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
};

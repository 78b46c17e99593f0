/* The quantisation of activations. */
#include "match.h"
#include "operator.h"
#include "ops/shared/rowwise.h"
#include "quantize/params.h"

typedef cubinet_quantize_args Args;

static cubinet_status check_int8_fields(const Args *args) {
  if (args->out_dtype != CUBINET_INT8)
    return check_unset("zero_points or global_zero_point",
                       args->zero_points != NULL || args->global_zero_point != NULL,
                       "out_dtype is not int8");
  return CHECK_UNSET(args, scales.k_stride, "int8 has one scale for each row");
}

static cubinet_status resolve(void *given, bool *is_empty) {
  Args *args = given;
  *is_empty = args->m == 0;
  TRY(check_flags(args->flags, QUANTIZE_FLAGS));
  TRY(CHECK_UNSET(args, unused, "it has no meaning yet"));
  TRY(check_16_bits(args->dtype));
  if (args->out_dtype != CUBINET_E4M3 && args->out_dtype != CUBINET_INT8 &&
      args->out_dtype != CUBINET_NVFP4)
    return FAIL(CUBINET_UNSUPPORTED, "out_dtype is %d (%s); accepted: e4m3, int8, nvfp4",
                args->out_dtype, cubinet_dtype_name(args->out_dtype));
  TRY(check_int8_fields(args));
  TRY(resolve_any_rows(args, "k", &args->out_stride));
  return resolve_stride("x_stride", &args->x_stride, args->m, args->k, 8);
}

static cubinet_status check_launch(const void *resolved) {
  const Args *args = resolved;
  TRY(args->global_scale != NULL && args->zero_points != NULL
          ? check_required("global_zero_point", args->global_zero_point, 1)
          : CHECK_UNSET(args, global_zero_point, "global_scale or zero_points is null"));
  return check_rows_memory(args);
}

/* A block for each row, with a thread for each piece if the rows are too few to fill the GPU. */
static void plan_int8(const Args *args, const KernelRow *row, Plan *plan) {
  const int most_warps = args->m > plan->device->sm_count ? 8 : row->threads / 32;
  Int8RowsParams *params = store(plan, sizeof *params);
  *params = (Int8RowsParams){
      rows_params(args),
      .threads = 32 * (int)smaller(divide_up(args->k, 32 * (int64_t)PIECE_COLUMNS), most_warps)};
  add_launch(plan, row, params, args->m, 1, 1);
  plan->launches[0].threads = (uint32_t)params->threads;
}

static cubinet_status plan_quantize(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const QuantizeRequest request = {.act_dtype = args->out_dtype, .dtype = args->dtype};
  const KernelRow *row = NULL;
  TRY(match_kernel(&(KernelQuery){"quantize", "quantize", &request, args->kernel_name},
                   plan->device, &row));
  if (args->out_dtype == CUBINET_INT8) {
    plan_int8(args, row, plan);
    return CUBINET_OK;
  }
  RowsParams *params = store(plan, sizeof *params);
  *params = rows_params(args);
  add_launch(plan, row, params,
             divide_up((int64_t)params->rows * params->pieces.value,
                       (int64_t)row->threads * QUANTIZE_PIECES),
             1, 1);
  return CUBINET_OK;
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  bind_rows(args, (RowsParams *)plan->storage);
  if (args->out_dtype == CUBINET_INT8) {
    Int8RowsParams *params = (Int8RowsParams *)plan->storage;
    params->zero_points = (char *)args->zero_points;
    params->global_zero_point = args->global_zero_point;
  }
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
    .operands =
        (const Operand[]){
            ROWS_OPERANDS, OPTIONAL(zero_points, 4), OPTIONAL(global_zero_point, 4), {0}},
    .resolve = resolve,
    .plan = plan_quantize,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
};

/* The embedding lookup. */
#include "cubinet/gather.h"

#include <math.h>

#include "gather/params.h"
#include "match.h"
#include "operator.h"
#include "ops/shared/matrix.h"

typedef cubinet_gather_args Args;

static cubinet_status resolve(void *given, bool *is_empty) {
  Args *args = given;
  *is_empty = args->m == 0;
  TRY(check_flags(args->flags, CUBINET_GATHER_INT64_IDS));
  TRY(check_16_bits(args->dtype));
  TRY(check_range("m", args->m, 0, GEMM_MOST_M));
  TRY(check_width("n", args->n, args->dtype));
  TRY(check_range("m times n", (int64_t)args->m * args->n, 0, INT64_C(1) << 33));
  TRY(check_range("table_rows", args->table_rows, 1, INT32_MAX));
  TRY(check_range("first_id", args->first_id, 0, INT32_MAX));
  if (!isfinite(args->scale))
    return FAIL(CUBINET_INVALID_ARGUMENT, "scale is %g; it must be finite", (double)args->scale);
  TRY(resolve_stride("table_stride", &args->table_stride, args->table_rows, args->n, 8));
  return resolve_stride("out_stride", &args->out_stride, args->m, args->n, 8);
}

static cubinet_status check_launch(const void *resolved) {
  const Args *args = resolved;
  return check_aligned("ids", args->ids, args->flags & CUBINET_GATHER_INT64_IDS ? 8 : 4);
}

static cubinet_status plan_gather(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const GatherRequest request = {.dtype = args->dtype};
  const KernelRow *row = NULL;
  TRY(match_kernel(&(KernelQuery){"gather", "gather", &request, args->kernel_name}, plan->device,
                   &row));
  GatherParams *params = store(plan, sizeof *params);
  *params = (GatherParams){.table_stride = 2 * args->table_stride,
                           .out_stride = 2 * args->out_stride,
                           .first_id = args->first_id,
                           .table_rows = args->table_rows,
                           .m = args->m,
                           .chunks = divisor(args->n / 8),
                           .has_int64_ids = (args->flags & CUBINET_GATHER_INT64_IDS) != 0,
                           .scale = args->scale != 0 ? args->scale : 1};
  add_launch(plan, row, params, divide_up((int64_t)args->m * (args->n / 8), row->threads), 1, 1);
  return CUBINET_OK;
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  GatherParams *params = (GatherParams *)plan->storage;
  params->ids = args->ids;
  params->table = args->table;
  params->out = args->out;
  return CUBINET_OK;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const Args *args = resolved;
  (void)plan;
  phrase_add(&said->request, "%d rows from %d x %d of %s", args->m, args->table_rows, args->n,
             cubinet_dtype_name(args->dtype));
}

const Operator gather_operator = {
    .name = "gather",
    OPERATOR_ARGS(cubinet_gather_args, kernel_name),
    .operands = (const Operand[]){REQUIRED(out, 16), REQUIRED(table, 16), REQUIRED(ids, 4), {0}},
    .resolve = resolve,
    .plan = plan_gather,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
};

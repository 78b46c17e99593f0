/* RMSNorm and LayerNorm. */
#include "cubinet/norm.h"

#include <math.h>

#include "match.h"
#include "norm/params.h"
#include "operator.h"
#include "ops/shared/rowwise.h"

typedef cubinet_norm_args Args;

enum {
  WEIGHT_FLAGS = CUBINET_NORM_OFFSET | CUBINET_NORM_SHARED_WEIGHTS,
  GATE_FLAGS = CUBINET_NORM_GATE_FIRST | CUBINET_NORM_SIGMOID_GATE
};

/* Of a block whose groups are narrower than a warp. */
enum { SHARED_BLOCK_THREADS = 128 };

static cubinet_status resolve_groups(Args *args) {
  const bool is_quantised = args->out_dtype != 0 && args->out_dtype != args->dtype;
  const int multiple = is_quantised ? FP8_BLOCK : PIECE_COLUMNS;
  TRY(check_range("group_size", args->group_size, 0, args->n));
  args->group_size = args->group_size != 0 ? args->group_size : args->n;
  if (args->n % args->group_size != 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "group_size is %d; it must divide n, which is %d",
                args->group_size, args->n);
  if (args->group_size == args->n || args->group_size % multiple == 0)
    return CUBINET_OK;
  return FAIL(CUBINET_UNSUPPORTED, "group_size is %d; accepted: n, or multiples of %d%s",
              args->group_size, multiple, is_quantised ? ", with a quantised output" : "");
}

static cubinet_status check_options(const Args *args) {
  if (args->weight_dtype != 0 && args->weight_dtype != args->dtype &&
      args->weight_dtype != CUBINET_FP32)
    return FAIL(CUBINET_UNSUPPORTED, "weight_dtype is %d (%s); accepted: %s, fp32",
                args->weight_dtype, cubinet_dtype_name(args->weight_dtype),
                cubinet_dtype_name(args->dtype));
  if (!isfinite(args->epsilon) || args->epsilon < 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "epsilon is %g; it must be finite and not negative",
                (double)args->epsilon);
  if (args->weights == NULL)
    TRY(check_unset("bias, CUBINET_NORM_OFFSET or CUBINET_NORM_SHARED_WEIGHTS",
                    args->bias != NULL || args->flags & WEIGHT_FLAGS, "weights is null"));
  if (args->gate == NULL)
    TRY(check_unset("CUBINET_NORM_GATE_FIRST or CUBINET_NORM_SIGMOID_GATE",
                    args->flags & GATE_FLAGS, "gate is null"));
  return args->residual == NULL ? CHECK_UNSET(args, sum, "residual is null") : CUBINET_OK;
}

static cubinet_status resolve(void *given, bool *is_empty) {
  Args *args = given;
  *is_empty = args->m == 0;
  TRY(check_flags(args->flags, QUANTIZE_FLAGS | WEIGHT_FLAGS | GATE_FLAGS | CUBINET_NORM_CENTER |
                                   CUBINET_NORM_ROUND_FIRST));
  TRY(resolve_rows(ROWS_OF(args), "n", &args->out_stride));
  TRY(resolve_groups(args));
  TRY(check_options(args));
  TRY(RESOLVE_OPTIONAL_STRIDE(args, residual));
  TRY(RESOLVE_OPTIONAL_STRIDE(args, sum));
  TRY(RESOLVE_OPTIONAL_STRIDE(args, gate));
  return resolve_stride("x_stride", &args->x_stride, args->m, args->n, 8);
}

static int64_t writes_twice(const void *given) {
  const Args *args = given;
  return args->out == args->sum;
}

static cubinet_status check_launch(const void *resolved) {
  const Args *args = resolved;
  if (writes_twice(args))
    return FAIL(CUBINET_INVALID_ARGUMENT, "sum is out; they must be apart");
  return check_rows_memory(ROWS_OF(args));
}

static float fewest_pieces(const KernelRow *row, const void *work) {
  (void)work;
  return (float)PROPERTIES(Norm, row)->pieces.max;
}

/* A power of two within a warp, or else whole warps. The lanes of a block of e4m3 stay together. */
static int lanes_for(int pieces, int pieces_per_thread) {
  const int least = divide_up(pieces, pieces_per_thread);
  int lanes = (int)smaller(pieces & -pieces, FP8_BLOCK / PIECE_COLUMNS);
  while (lanes < least)
    lanes += lanes < 32 ? lanes : 32;
  return lanes;
}

static cubinet_status plan_norm(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const NormRequest request = {.dtype = args->dtype, .n = args->group_size};
  const KernelRow *row = NULL;
  TRY(match_kernel(
      &(KernelQuery){"norm", "norm", &request, args->kernel_name, .cost = fewest_pieces},
      plan->device, &row));
  const RowsParams rows = rows_params(ROWS_OF(args));
  const int groups = args->n / args->group_size, pieces = (int)rows.pieces.value / groups;
  const int lanes = lanes_for(pieces, PROPERTIES(Norm, row)->pieces.max);
  const int threads = lanes <= 32 ? SHARED_BLOCK_THREADS : lanes;
  NormParams *params = store(plan, sizeof *params);
  *params = (NormParams){.rows = rows,
                         .residual_stride = 2 * args->residual_stride,
                         .sum_stride = 2 * args->sum_stride,
                         .gate_stride = 2 * args->gate_stride,
                         .groups = divisor(groups),
                         .lanes = divisor(lanes),
                         .block_groups = threads / lanes,
                         .group_pieces = pieces,
                         .shares_weights = (args->flags & CUBINET_NORM_SHARED_WEIGHTS) != 0,
                         .has_fp32_weights = args->weight_dtype == CUBINET_FP32,
                         .centres = (args->flags & CUBINET_NORM_CENTER) != 0,
                         .rounds_first = (args->flags & CUBINET_NORM_ROUND_FIRST) != 0,
                         .gates_first = (args->flags & CUBINET_NORM_GATE_FIRST) != 0,
                         .gate_is_sigmoid = (args->flags & CUBINET_NORM_SIGMOID_GATE) != 0,
                         .weight_offset = args->flags & CUBINET_NORM_OFFSET ? 1.0F : 0.0F,
                         .epsilon = args->epsilon,
                         .share = 1 / (float)args->group_size};
  add_launch(plan, row, params, divide_up((int64_t)rows.rows * groups, params->block_groups), 1, 1);
  plan->launches[0].threads = (uint32_t)threads;
  return CUBINET_OK;
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  NormParams *params = (NormParams *)plan->storage;
  bind_rows(ROWS_OF(args), &params->rows);
  params->residual = args->residual;
  params->sum = args->sum;
  params->gate = args->gate;
  params->weights = args->weights;
  params->bias = args->bias;
  params->is_plain = args->gate == NULL && args->bias == NULL && !params->has_fp32_weights &&
                     !params->centres && params->rows.out_dtype == args->dtype;
  return CUBINET_OK;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const Args *args = resolved;
  (void)plan;
  phrase_add(&said->request, "%d x %d of %s in groups of %d", args->m, args->n,
             cubinet_dtype_name(args->dtype), args->group_size);
  phrase_add(&said->reason, "the fewest columns for each thread");
}

const Operator norm_operator = {
    .name = "norm",
    OPERATOR_ARGS(cubinet_norm_args, kernel_name),
    .operands = (const Operand[]){ROWS_OPERANDS,
                                  OPTIONAL(weights, 16),
                                  OPTIONAL(bias, 16),
                                  OPTIONAL(residual, 16),
                                  OPTIONAL(sum, 16),
                                  OPTIONAL(gate, 16),
                                  {0}},
    .resolve = resolve,
    .plan = plan_norm,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
    .relate_operands = writes_twice,
};

/* The quantisation of activations. */
#include "cubinet/quantize.h"

#include "match.h"
#include "operator.h"
#include "ops/shared/matrix.h"
#include "quantize/params.h"

typedef cubinet_quantize_args Args;

static cubinet_status check_e4m3(const Args *args) {
  static const char reason[] = "out_dtype is not nvfp4";
  TRY(CHECK_UNSET(args, nvfp4_scales, reason));
  TRY(CHECK_UNSET(args, global_scale, reason));
  TRY(CHECK_UNSET(args, scale_layout, reason));
  TRY(check_unset("CUBINET_QUANTIZE_GLOBAL_DIVIDES", args->flags & CUBINET_QUANTIZE_GLOBAL_DIVIDES,
                  reason));
  return CHECK_SCALE_STRIDES(args, scales);
}

static cubinet_status check_nvfp4(const Args *args) {
  static const char reason[] = "out_dtype is not e4m3";
  TRY(check_unset("scales", has_scales(&args->scales), reason));
  TRY(check_unset("CUBINET_QUANTIZE_POWERS_OF_TWO", args->flags & CUBINET_QUANTIZE_POWERS_OF_TWO,
                  reason));
  return check_range("scale_layout", args->scale_layout, 0, CUBINET_SCALE_LAYOUT_128X4);
}

static int padded_rows(const Args *args) {
  const int tile = args->scale_layout == CUBINET_SCALE_LAYOUT_128X4 ? 128
                   : args->scale_layout == CUBINET_SCALE_LAYOUT_8X4 ? 8
                                                                    : 1;
  return divide_up(args->m, tile) * tile;
}

static int padded_pieces(const Args *args) {
  const int tile = args->out_dtype == CUBINET_E4M3 ? FP8_BLOCK / PIECE_COLUMNS
                   : args->scale_layout != 0       ? 4
                                                   : 1;
  return divide_up(args->k, (int64_t)PIECE_COLUMNS * tile) * tile;
}

static cubinet_status resolve(void *given, bool *is_empty) {
  Args *args = given;
  *is_empty = args->m == 0;
  TRY(check_flags(args->flags, CUBINET_QUANTIZE_POWERS_OF_TWO | CUBINET_QUANTIZE_GLOBAL_DIVIDES));
  TRY(CHECK_UNSET(args, unused, "it has no meaning yet"));
  TRY(check_16_bits(args->dtype));
  if (args->out_dtype != CUBINET_E4M3 && args->out_dtype != CUBINET_NVFP4)
    return FAIL(CUBINET_UNSUPPORTED, "out_dtype is %d (%s); accepted: e4m3, nvfp4", args->out_dtype,
                cubinet_dtype_name(args->out_dtype));
  TRY(check_range("m", args->m, 0, GEMM_MOST_M));
  TRY(check_depth(args->k, args->out_dtype));
  TRY(args->out_dtype == CUBINET_E4M3 ? check_e4m3(args) : check_nvfp4(args));
  TRY(check_range("m times k / 16, both padded,", (int64_t)padded_rows(args) * padded_pieces(args),
                  0, 1 << 30));
  TRY(resolve_stride("x_stride", &args->x_stride, args->m, args->k, 8));
  return resolve_stride("out_stride", &args->out_stride, args->m, args->k,
                        aligned_elements(args->out_dtype) / 2);
}

/* One axis must run inside the other, or scales would overwrite each other. */
static cubinet_status check_apart(const Args *args) {
  const int64_t blocks = divide_up(args->k, FP8_BLOCK), row = args->scales.row_stride,
                block = args->scales.k_stride;
  if (((blocks == 1 || block > 0) && (args->m == 1 || row > (blocks - 1) * block)) ||
      (row > 0 && block > (args->m - 1) * row))
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT,
              "scales.row_stride is %" PRId64 " and scales.k_stride %" PRId64
              ", so scales overlap; "
              "packed rows have %" PRId64 " and 1",
              row, block, blocks);
}

static cubinet_status check_launch(const void *resolved) {
  const Args *args = resolved;
  if (args->out_dtype == CUBINET_NVFP4)
    return check_required("nvfp4_scales", args->nvfp4_scales, 1);
  TRY(check_required("scales.data", args->scales.data, 1));
  return check_apart(args);
}

static cubinet_status plan_quantize(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const QuantizeRequest request = {.act_dtype = args->out_dtype, .dtype = args->dtype};
  const KernelRow *row = NULL;
  TRY(match_kernel(&(KernelQuery){"quantize", "quantize", &request, args->kernel_name},
                   plan->device, &row));
  QuantizeParams *params = store(plan, sizeof *params);
  *params = (QuantizeParams){.x_stride = 2 * args->x_stride,
                             .code_stride = args->out_stride * dtype_bits(args->out_dtype) / 8,
                             .scale_row_stride = 4 * args->scales.row_stride,
                             .scale_k_stride = 4 * args->scales.k_stride,
                             .m = args->m,
                             .k = args->k,
                             .rows = padded_rows(args),
                             .pieces = divisor(padded_pieces(args)),
                             .scale_layout = args->scale_layout,
                             .global_divides = (args->flags & CUBINET_QUANTIZE_GLOBAL_DIVIDES) != 0,
                             .powers_of_two = (args->flags & CUBINET_QUANTIZE_POWERS_OF_TWO) != 0};
  add_launch(plan, row, params,
             divide_up((int64_t)params->rows * padded_pieces(args),
                       (int64_t)row->threads * QUANTIZE_PIECES),
             1, 1);
  return CUBINET_OK;
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  QuantizeParams *params = (QuantizeParams *)plan->storage;
  params->x = args->x;
  params->codes = args->out;
  params->scales = args->out_dtype == CUBINET_NVFP4 ? args->nvfp4_scales : args->scales.data;
  params->global_scale = args->global_scale;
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
    .operands = (const Operand[]){REQUIRED(out, 16),
                                  REQUIRED(x, 16),
                                  OPTIONAL(global_scale, 4),
                                  OPTIONAL(scales.data, 4),
                                  OPTIONAL(nvfp4_scales, 1),
                                  {0}},
    .resolve = resolve,
    .plan = plan_quantize,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
};

/* The quantising of activations: check, choose, fill the kernel's parameters, launch. */
#include "cubinet/quantize.h"

#include "device.h"
#include "environment.h"
#include "match.h"
#include "ops/shared/matrix.h"
#include "plan.h"
#include "quantize/params.h"
#include "sized.h"

static cubinet_status check_e4m3(const cubinet_quantize_args *args) {
  static const char reason[] = "out_dtype is not nvfp4";
  TRY(CHECK_UNSET(args, nvfp4_scales, reason));
  TRY(CHECK_UNSET(args, global_scale, reason));
  TRY(CHECK_UNSET(args, scale_layout, reason));
  TRY(check_unset("CUBINET_QUANTIZE_GLOBAL_DIVIDES", args->flags & CUBINET_QUANTIZE_GLOBAL_DIVIDES,
                  reason));
  return CHECK_SCALE_STRIDES(args, scales);
}

static cubinet_status check_nvfp4(const cubinet_quantize_args *args) {
  static const char reason[] = "out_dtype is not e4m3";
  TRY(check_unset("scales", has_scales(&args->scales), reason));
  TRY(check_unset("CUBINET_QUANTIZE_POWERS_OF_TWO", args->flags & CUBINET_QUANTIZE_POWERS_OF_TWO,
                  reason));
  return check_range("scale_layout", args->scale_layout, 0, CUBINET_SCALE_LAYOUT_128X4);
}

static int padded_rows(const cubinet_quantize_args *args) {
  const int tile = args->scale_layout == CUBINET_SCALE_LAYOUT_128X4 ? 128
                   : args->scale_layout == CUBINET_SCALE_LAYOUT_8X4 ? 8
                                                                    : 1;
  return divide_up(args->m, tile) * tile;
}

static int padded_pieces(const cubinet_quantize_args *args) {
  const int tile = args->out_dtype == CUBINET_E4M3 ? FP8_BLOCK / PIECE_COLUMNS
                   : args->scale_layout != 0       ? 4
                                                   : 1;
  return divide_up(args->k, (int64_t)PIECE_COLUMNS * tile) * tile;
}

static cubinet_status read_quantize_args(const cubinet_quantize_args *theirs,
                                         cubinet_quantize_args *args) {
  TRY(read_sized(SIZED_TYPE(cubinet_quantize_args, kernel_name), theirs, args));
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
static cubinet_status check_apart(const cubinet_quantize_args *args) {
  const int64_t units = divide_up(args->k, FP8_BLOCK), row = args->scales.row_stride,
                unit = args->scales.k_stride;
  if (((units == 1 || unit > 0) && (args->m == 1 || row > (units - 1) * unit)) ||
      (row > 0 && unit > (args->m - 1) * row))
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT,
              "scales.row_stride is %" PRId64 " and scales.k_stride %" PRId64
              ", so scales overlap; "
              "packed rows have %" PRId64 " and 1",
              row, unit, units);
}

static cubinet_status check_memory(const cubinet_quantize_args *args) {
  TRY(check_required("x", args->x, TENSOR_ALIGNMENT));
  TRY(check_required("out", args->out, TENSOR_ALIGNMENT));
  TRY(check_aligned("global_scale", args->global_scale, sizeof(float)));
  if (args->out_dtype == CUBINET_NVFP4)
    return check_required("nvfp4_scales", args->nvfp4_scales, 1);
  TRY(check_required("scales.data", args->scales.data, sizeof(float)));
  return check_apart(args);
}

static cubinet_status plan_quantize(const cubinet_quantize_args *args, const cubinet_device *device,
                                    Plan *plan) {
  const int demands[] = {[QUANTIZE_ACT_DTYPE] = args->out_dtype, [QUANTIZE_DTYPE] = args->dtype};
  const KernelQuery query = {.op = "quantize",
                             .role = "quantize",
                             .demands = demands,
                             .demand_count = sizeof demands / sizeof *demands,
                             .forced_name = args->kernel_name};
  const KernelRow *row = NULL;
  TRY(match_kernel(&query, device, &row));
  *plan = (Plan){0};
  if (args->m > 0)
    add_launch(plan, row,
               divide_up((int64_t)padded_rows(args) * padded_pieces(args),
                         (int64_t)row->threads * QUANTIZE_PIECES),
               1, 1);
  return CUBINET_OK;
}

static cubinet_status launch(const cubinet_quantize_args *args, const ContextScope *scope) {
  Plan plan;
  TRY(plan_quantize(args, context_device(scope->state), &plan));
  QuantizeParams params = {.x = args->x,
                           .x_stride = 2 * args->x_stride,
                           .codes = args->out,
                           .code_stride = args->out_stride * dtype_bits(args->out_dtype) / 8,
                           .scales = args->out_dtype == CUBINET_NVFP4 ? args->nvfp4_scales
                                                                      : args->scales.data,
                           .scale_row_stride = 4 * args->scales.row_stride,
                           .scale_unit_stride = 4 * args->scales.k_stride,
                           .global_scale = args->global_scale,
                           .m = args->m,
                           .k = args->k,
                           .rows = padded_rows(args),
                           .pieces = divisor(padded_pieces(args)),
                           .scale_layout = args->scale_layout,
                           .global_divides = (args->flags & CUBINET_QUANTIZE_GLOBAL_DIVIDES) != 0,
                           .powers_of_two = (args->flags & CUBINET_QUANTIZE_POWERS_OF_TWO) != 0};
  if (environment()->log) {
    Phrase request = {0};
    phrase_add(&request, "quantize, %d x %d to %s", args->m, args->k,
               cubinet_dtype_name(args->out_dtype));
    log_plan(&plan, &request, &(Phrase){"the one kernel for these types"});
  }
  return run_plan(&plan, scope, &params, sizeof params);
}

cubinet_status cubinet_quantize(const cubinet_quantize_args *theirs, void *stream) {
  cubinet_quantize_args args;
  TRY(read_quantize_args(theirs, &args));
  if (args.m == 0)
    return CUBINET_OK;
  TRY(check_memory(&args));
  ContextScope scope;
  TRY(enter_context(stream, args.out, &scope));
  return leave_context(&scope, launch(&args, &scope));
}

cubinet_status cubinet_quantize_match(const cubinet_quantize_args *theirs,
                                      const cubinet_device *their_device, cubinet_plan *result) {
  cubinet_quantize_args args;
  cubinet_device device;
  Plan plan;
  TRY(read_quantize_args(theirs, &args));
  TRY(read_device(their_device, &device));
  TRY(plan_quantize(&args, &device, &plan));
  return report_plan(&plan, result);
}

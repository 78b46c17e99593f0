#include "ops/shared/rowwise.h"

typedef cubinet_quantize_args Args;

static cubinet_status check_scales(const Args *args) {
  static const char no_nvfp4[] = "out_dtype is not nvfp4", no_e4m3[] = "out_dtype is not e4m3";
  if (args->out_dtype != CUBINET_NVFP4) {
    TRY(CHECK_UNSET(args, nvfp4_scales, no_nvfp4));
    if (args->out_dtype != CUBINET_INT8)
      TRY(CHECK_UNSET(args, global_scale, no_nvfp4));
    TRY(CHECK_UNSET(args, scale_layout, no_nvfp4));
    TRY(check_unset("CUBINET_QUANTIZE_GLOBAL_DIVIDES",
                    args->flags & CUBINET_QUANTIZE_GLOBAL_DIVIDES, no_nvfp4));
  }
  if (args->out_dtype != CUBINET_E4M3) {
    if (args->out_dtype != CUBINET_INT8)
      TRY(check_unset("scales", has_scales(&args->scales), no_e4m3));
    TRY(check_unset("CUBINET_QUANTIZE_POWERS_OF_TWO", args->flags & CUBINET_QUANTIZE_POWERS_OF_TWO,
                    no_e4m3));
  }
  TRY(CHECK_SCALE_STRIDES(args, scales));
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

cubinet_status resolve_any_rows(const Args *args, const char *width, int64_t *out_stride) {
  TRY(check_range("m", args->m, 0, GEMM_MOST_M));
  TRY(check_width(width, args->k, args->out_dtype));
  TRY(check_scales(args));
  TRY(check_range("m times a row's pieces of 16 columns, both padded,",
                  (int64_t)padded_rows(args) * padded_pieces(args), 0, 1 << 30));
  return resolve_stride("out_stride", out_stride, args->m, args->k,
                        args->out_dtype == CUBINET_NVFP4 ? 16 : 8);
}

cubinet_status resolve_rows(const Args *args, const char *width, int64_t *out_stride) {
  TRY(check_16_bits(args->dtype));
  if (args->out_dtype != args->dtype && args->out_dtype != CUBINET_E4M3 &&
      args->out_dtype != CUBINET_NVFP4)
    return FAIL(CUBINET_UNSUPPORTED, "out_dtype is %d (%s); accepted: %s, e4m3, nvfp4",
                args->out_dtype, cubinet_dtype_name(args->out_dtype),
                cubinet_dtype_name(args->dtype));
  return resolve_any_rows(args, width, out_stride);
}

/* One axis must run inside the other, or scales would overwrite each other. */
static cubinet_status check_apart(const Args *args) {
  const int64_t blocks = args->out_dtype == CUBINET_INT8 ? 1 : divide_up(args->k, FP8_BLOCK),
                row = args->scales.row_stride, block = args->scales.k_stride;
  if (((blocks == 1 || block > 0) && (args->m == 1 || row > (blocks - 1) * block)) ||
      (row > 0 && block > (args->m - 1) * row))
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT,
              "scales.row_stride is %" PRId64 " and scales.k_stride %" PRId64
              ", so scales overlap; "
              "packed rows have %" PRId64 " and 1",
              row, block, blocks);
}

cubinet_status check_rows_memory(const Args *args) {
  if (args->out_dtype == CUBINET_NVFP4)
    return check_required("nvfp4_scales", args->nvfp4_scales, 1);
  if (args->out_dtype == args->dtype)
    return CUBINET_OK;
  TRY(check_required("scales.data", args->scales.data, 1));
  return check_apart(args);
}

RowsParams rows_params(const Args *args) {
  return (RowsParams){.x_stride = 2 * args->x_stride,
                      .out_stride = args->out_stride * dtype_bits(args->out_dtype) / 8,
                      .scale_row_stride = 4 * args->scales.row_stride,
                      .scale_k_stride = 4 * args->scales.k_stride,
                      .m = args->m,
                      .k = args->k,
                      .rows = padded_rows(args),
                      .pieces = divisor(padded_pieces(args)),
                      .scale_layout = args->scale_layout,
                      .global_divides = (args->flags & CUBINET_QUANTIZE_GLOBAL_DIVIDES) != 0,
                      .powers_of_two = (args->flags & CUBINET_QUANTIZE_POWERS_OF_TWO) != 0,
                      .out_dtype = args->out_dtype};
}

void bind_rows(const Args *args, RowsParams *params) {
  params->x = args->x;
  params->out = args->out;
  params->scales = args->out_dtype == CUBINET_NVFP4 ? args->nvfp4_scales : args->scales.data;
  params->global_scale = args->global_scale;
}

cubinet_status resolve_optional_stride(const char *name, int64_t *stride, bool is_given, int m,
                                       int n) {
  return is_given ? resolve_stride(name, stride, m, n, 8)
                  : check_unset(name, *stride != 0, "its matrix is null");
}

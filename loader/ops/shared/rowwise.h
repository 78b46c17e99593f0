/* What quantize, norm and activation share: rows of x, and an output that may be quantised. All
 * three describe those as a cubinet_quantize_args. */
#pragma once

#include "common/rowwise/params.h"
#include "cubinet/quantize.h"
#include "ops/shared/matrix.h"

enum { QUANTIZE_FLAGS = CUBINET_QUANTIZE_POWERS_OF_TWO | CUBINET_QUANTIZE_GLOBAL_DIVIDES };

/* Of arguments whose fields have the same names, but for n. */
#define ROWS_OF(args)                                                                              \
  (&(cubinet_quantize_args){.flags = (args)->flags & QUANTIZE_FLAGS,                               \
                            .dtype = (args)->dtype,                                                \
                            .out_dtype =                                                           \
                                (args)->out_dtype != 0 ? (args)->out_dtype : (args)->dtype,        \
                            .m = (args)->m,                                                        \
                            .k = (args)->n,                                                        \
                            .x = (args)->x,                                                        \
                            .x_stride = (args)->x_stride,                                          \
                            .out = (args)->out,                                                    \
                            .out_stride = (args)->out_stride,                                      \
                            .scales = (args)->scales,                                              \
                            .nvfp4_scales = (args)->nvfp4_scales,                                  \
                            .global_scale = (args)->global_scale,                                  \
                            .scale_layout = (args)->scale_layout})

#define ROWS_OPERANDS                                                                              \
  REQUIRED(out, 16), REQUIRED(x, 16), OPTIONAL(global_scale, 4), OPTIONAL(scales.data, 4),         \
      OPTIONAL(nvfp4_scales, 1)

/* Checks all but x_stride, and resolves the caller's `out_stride`. `width` is the name of k. */
cubinet_status resolve_rows(const cubinet_quantize_args *rows, const char *width,
                            int64_t *out_stride);

/* The same, for a caller that has checked both types. */
cubinet_status resolve_any_rows(const cubinet_quantize_args *rows, const char *width,
                                int64_t *out_stride);

cubinet_status check_rows_memory(const cubinet_quantize_args *rows);

/* Without addresses. */
RowsParams rows_params(const cubinet_quantize_args *rows);

void bind_rows(const cubinet_quantize_args *rows, RowsParams *params);

/* Of another 16-bit matrix, which may be absent. */
cubinet_status resolve_optional_stride(const char *name, int64_t *stride, bool is_given, int m,
                                       int n);

#define RESOLVE_OPTIONAL_STRIDE(args, field)                                                       \
  resolve_optional_stride(#field "_stride", &(args)->field##_stride, (args)->field != NULL,        \
                          (args)->m, (args)->n)

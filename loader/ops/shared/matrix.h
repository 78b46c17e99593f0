/* Checks that the operators on matrices share. */
#pragma once

#include "common/integers.h"
#include "common/weights/blocks.h"
#include "cubinet/gemm.h"
#include "operands.h"

/* The columns that share a scale of one byte, in the formats that have such; otherwise 0. */
static inline int scaled_block(cubinet_dtype dtype) {
  return dtype == CUBINET_NVFP4                             ? NVFP4_BLOCK
         : dtype == CUBINET_MXFP4 || dtype == CUBINET_MXFP8 ? MX_BLOCK
                                                            : 0;
}

static inline bool is_block_scaled(cubinet_dtype dtype) {
  return scaled_block(dtype) != 0;
}

static inline bool needs_packing(cubinet_dtype dtype) {
  return dtype == CUBINET_INT4 || dtype == CUBINET_INT8 || is_block_scaled(dtype);
}

/* Of activations of the type `x_dtype`. */
static inline cubinet_status check_width(const char *name, int32_t k, cubinet_dtype x_dtype) {
  const int multiple = x_dtype == CUBINET_NVFP4 ? NVFP4_BLOCK : 8;
  TRY(check_range(name, k, 1, GEMM_MOST_K));
  if (k % multiple == 0)
    return CUBINET_OK;
  return FAIL(CUBINET_UNSUPPORTED, "%s is %d; accepted: multiples of %d%s", name, k, multiple,
              multiple > 8 ? ", with nvfp4 activations" : "");
}

/* A stride of zero becomes that of packed rows. A single row has no use for one, so it gets that
 * too, rounded up to aligned chunks. */
static inline cubinet_status resolve_stride(const char *name, int64_t *stride, int64_t rows,
                                            int64_t width, int64_t multiple) {
  *stride = *stride == 0 ? width : *stride;
  TRY(check_stride(name, (Axis){*stride, rows, width, multiple}));
  TRY(check_range(name, *stride, 0, INT64_C(1) << 36));
  if (rows <= 1)
    *stride = (width + 31) & -32;
  return CUBINET_OK;
}

static inline cubinet_status check_scale_strides(const char *row_name, const char *k_name,
                                                 const cubinet_block_scales *scales) {
  TRY(check_range(row_name, scales->row_stride, 0, INT32_MAX));
  return check_range(k_name, scales->k_stride, 0, INT32_MAX);
}

#define CHECK_SCALE_STRIDES(owner, field)                                                          \
  check_scale_strides(#field ".row_stride", #field ".k_stride", &(owner)->field)

static inline bool has_scales(const cubinet_block_scales *scales) {
  return scales->data != NULL || scales->row_stride != 0 || scales->k_stride != 0;
}

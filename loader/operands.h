/* Checks that every operator makes of its arguments. Each refusal names the field. They are inline
 * because a call makes dozens, and almost always passes them. */
#pragma once

#include <inttypes.h>
#include <stdbool.h>

#include "dtype.h"
#include "status.h"

/* Kernels move tensors in pieces of this many bytes. */
enum { TENSOR_ALIGNMENT = 16 };

static inline cubinet_status check_range(const char *name, int64_t value, int64_t min,
                                         int64_t max) {
  if (value >= min && value <= max)
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT,
              "%s is %" PRId64 "; it must be from %" PRId64 " to %" PRId64, name, value, min, max);
}

static inline cubinet_status check_aligned(const char *name, const void *pointer,
                                           uintptr_t alignment) {
  if ((uintptr_t)pointer % alignment == 0)
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT, "%s is %p, which is not aligned to %d bytes", name, pointer,
              (int)alignment);
}

static inline cubinet_status check_required(const char *name, const void *pointer,
                                            uintptr_t alignment) {
  if (pointer == NULL)
    return FAIL(CUBINET_INVALID_ARGUMENT, "%s is null", name);
  return check_aligned(name, pointer, alignment);
}

/* One dimension of a tensor: `extent` rows of `row_elements`, which must not overlap. Its span is
 * kept under 2^58 elements, so that no sum of offsets in bytes can overflow. */
typedef struct Axis {
  int64_t stride;
  int64_t extent;
  int64_t row_elements;
  int64_t multiple; /* of elements; a power of two */
  bool may_repeat;  /* with a stride of 0 */
} Axis;

static inline cubinet_status check_stride(const char *name, Axis axis) {
  int64_t span = 0;
  if (axis.stride < 0 || __builtin_mul_overflow(axis.stride, axis.extent + 1, &span) ||
      span >> 58 != 0)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "%s is %" PRId64 "; it must not be negative, nor span 2^58 elements", name,
                axis.stride);
  if (axis.extent <= 1 || (axis.may_repeat && axis.stride == 0))
    return CUBINET_OK;
  if (axis.stride < axis.row_elements)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "%s is %" PRId64 ", less than a row of %" PRId64 " elements; set all of a "
                "tensor's strides, or none",
                name, axis.stride, axis.row_elements);
  if ((axis.stride & (axis.multiple - 1)) != 0)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "%s is %" PRId64 "; it must be a multiple of %" PRId64 " elements, for alignment",
                name, axis.stride, axis.multiple);
  return CUBINET_OK;
}

/* The elements in TENSOR_ALIGNMENT bytes. */
static inline int aligned_elements(cubinet_dtype dtype) {
  return TENSOR_ALIGNMENT * 8 >> __builtin_ctz((unsigned)dtype_bits(dtype));
}

static inline cubinet_status check_flags(uint32_t flags, uint32_t known) {
  known |= CUBINET_DEPENDENT_LAUNCH;
  if ((flags & ~known) == 0)
    return CUBINET_OK;
  return FAIL(CUBINET_UNSUPPORTED, "flags has the bits 0x%x, which cubinet %s does not know",
              flags & ~known, CUBINET_VERSION);
}

static inline cubinet_status check_16_bits(cubinet_dtype dtype) {
  if (dtype == CUBINET_FP16 || dtype == CUBINET_BF16)
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT, "dtype is %d (%s); it must be fp16 or bf16", dtype,
              cubinet_dtype_name(dtype));
}

/* Of a table that kernels read item by item. 0 becomes fp32. */
static inline cubinet_status check_float_dtype(const char *name, cubinet_dtype dtype) {
  if (dtype == CUBINET_FP32 || dtype == CUBINET_FP16 || dtype == CUBINET_BF16)
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT, "%s is %d (%s); it must be fp32, fp16 or bf16", name, dtype,
              cubinet_dtype_name(dtype));
}

/* 0 stands for fp32. */
static inline cubinet_status resolve_float_dtype(const char *name, cubinet_dtype *dtype) {
  if (*dtype == 0)
    *dtype = CUBINET_FP32;
  return check_float_dtype(name, *dtype);
}

/* Refuses a field that the rest of the call leaves without a meaning. */
static inline cubinet_status check_unset(const char *name, bool is_set, const char *reason) {
  return is_set ? FAIL(CUBINET_INVALID_ARGUMENT, "%s is set, but %s", name, reason) : CUBINET_OK;
}

#define CHECK_UNSET(owner, field, reason) check_unset(#field, (owner)->field != 0, reason)

/* Tensors with a row for each token and head. */
#pragma once

#include "common/rows.h"
#include "operands.h"

enum { MOST_Q_HEADS = 1 << 20, LARGEST_HEAD_DIM = 1 << 16 };

/* A tensor with a row of `width` elements for each token and head. */
typedef struct RowShape {
  int64_t tokens;
  int64_t heads;
  int64_t width;
  int64_t multiple;
  bool may_repeat; /* then strides of 0 are meant */
} RowShape;

/* Strides that are both zero become those of a packed tensor. */
static inline cubinet_status resolve_rows(const char *token_name, int64_t *token_stride,
                                          const char *head_name, int64_t *head_stride,
                                          RowShape shape) {
  if (!shape.may_repeat && *token_stride == 0 && *head_stride == 0) {
    *head_stride = shape.width;
    *token_stride = shape.width * shape.heads;
  }
  TRY(check_stride(token_name, (Axis){*token_stride, shape.tokens, shape.width, shape.multiple,
                                      shape.may_repeat}));
  return check_stride(
      head_name, (Axis){*head_stride, shape.heads, shape.width, shape.multiple, shape.may_repeat});
}

/* For the members `prefix`token_stride and `prefix`head_stride of `owner`. */
#define RESOLVE_ROWS(owner, prefix, ...)                                                           \
  resolve_rows(#prefix "token_stride", &(owner)->prefix##token_stride, #prefix "head_stride",      \
               &(owner)->prefix##head_stride, (RowShape){__VA_ARGS__})

/* Without the address. */
static inline RowParams row_strides(int64_t token_stride, int64_t head_stride,
                                    int64_t element_bytes) {
  return (RowParams){NULL, token_stride * element_bytes, head_stride * element_bytes};
}

/* log2 of the lanes that share a row: enough for its chunks, and at most a warp. */
static inline int lane_shift_for(int chunks) {
  return chunks > 16 ? 5 : chunks > 1 ? 32 - __builtin_clz((unsigned)chunks - 1) : 0;
}

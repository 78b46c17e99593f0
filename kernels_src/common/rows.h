/* A tensor with one row for each token and head. Valid as C11 and under NVRTC. */
#pragma once

#include "common/integers.h"

typedef struct RowParams {
  char *data;
  long long token_stride; /* both in bytes */
  long long head_stride;
} RowParams;

#ifdef __cplusplus
DEVICE char *row_address(const RowParams &rows, int token, int head) {
  return rows.data + u32(token) * u64(rows.token_stride) + u32(head) * u64(rows.head_stride);
}
#endif

/* The layouts of CUBINET_ROWS_... */
#pragma once

#include "common/kv/row_formats.h"
#include "operands.h"

static inline RowFormat row_format(int format) {
  static const RowFormat formats[] = {
      [CUBINET_ROWS_MLA] = {576, .codes = 512, .group_shift = 7, .tail = 528, .scale_bytes = 16},
      [CUBINET_ROWS_V4] = {512, .codes = 448, .group_shift = 6, .has_e8m0 = true, .tail = 448,
                           .scale_bytes = 8},
      [CUBINET_ROWS_V41] = {512, .codes = 512, .group_shift = 5, .has_e8m0 = true,
                            .scale_bytes = 16},
      [CUBINET_ROWS_INDEX] = {128, .codes = 128, .group_shift = 7, .scale_bytes = 4}};
  return formats[format];
}

/* Of a token, with its scales. */
static inline int row_bytes(int format) {
  const RowFormat own = row_format(format);
  return 2 * own.channels - own.codes + own.scale_bytes;
}

/* A stride of 0 becomes that of packed pages. */
static inline cubinet_status resolve_row_pages(const char *name, int64_t *page_stride, int format,
                                               int page_size, int page_count) {
  const int64_t bytes = (int64_t)page_size * row_bytes(format);
  *page_stride = *page_stride != 0 ? *page_stride : bytes;
  return check_stride(name, (Axis){*page_stride, page_count, bytes, TENSOR_ALIGNMENT});
}

/* Without the address. */
static inline RowPages row_pages(int format, int64_t page_stride, int page_size) {
  const RowFormat own = row_format(format);
  if (format == CUBINET_ROWS_MLA)
    return (RowPages){NULL,      page_stride,        row_bytes(format),
                      own.codes, divisor(page_size), row_bytes(format)};
  const int64_t token_stride = row_bytes(format) - own.scale_bytes;
  return (RowPages){
      NULL,           page_stride, token_stride, token_stride * page_size, divisor(page_size),
      own.scale_bytes};
}

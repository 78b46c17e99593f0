/* Where the parts of a row of CUBINET_ROWS_... lie. Valid as C11 and under NVRTC. */
#pragma once

#include "common/integers.h"
#include "cubinet/row_formats.h"

/* The first `codes` channels are e4m3, with a scale for every 2^group_shift, and the rest bf16. */
typedef struct RowFormat {
  int channels;
  int codes;
  int group_shift;
  int has_e8m0;    /* or else fp32 scales */
  int tail;        /* the byte at which the bf16 channels start */
  int scale_bytes; /* of a row */
} RowFormat;

/* Token t's row is at t * token_stride of its page, and its scales at scales + t * scale_stride. */
typedef struct RowPages {
  char *data;
  long long page_stride;
  long long token_stride;
  long long scales;
  Divisor page_size;
  int scale_stride;
} RowPages;

#ifdef __cplusplus
struct StoredRow {
  char *codes, *scales;

  DEVICE StoredRow(const RowPages &pages, u32 page, u32 token)
      : codes(pages.data + page * pages.page_stride + token * pages.token_stride),
        scales(pages.data + page * pages.page_stride + pages.scales +
               i64(token) * pages.scale_stride) {}
};

DEVICE StoredRow row_in_slot(const RowPages &pages, u32 slot) {
  const u32 page = divide(slot, pages.page_size);
  return {pages, page, slot - page * pages.page_size.value};
}
#endif

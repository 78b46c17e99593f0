/* A paged cache of single rows, in 16 bits or in a format of row_formats.h, from the layouts in
 * docs/sparse.md. Shares no code with the library. */
#pragma once

#include "check/buffer.h"

enum { WIDEST_ROW = 576 };

typedef struct Rows {
  int format;
  cubinet_dtype dtype; /* of the channels that are not e4m3 */
  int channels;
  int page_size;
  int page_count;

  int codes;
  int group; /* of the codes that share a scale */
  size_t scale_bytes;
  size_t page_bytes; /* with a gap at the end */
  Buffer pool;
} Rows;

/* Both take the fields before `codes`. With a format, it alone gives the dtype and the channels. */
Rows empty_rows(Rows shape);
Rows random_rows(Rows shape, Random *random);

/* Where the parts of a row start in the pool, in bytes. */
typedef struct RowPlace {
  size_t codes, scales, tail;
} RowPlace;

RowPlace place_of_row(const Rows *rows, int slot);
double scale_of_channel(const Rows *rows, int slot, int channel);

/* With its scales applied. */
void read_row(const Rows *rows, int slot, double *values);

/* An input with the numbers from 0 to count - 1, shuffled. */
Buffer create_shuffled(int count, Random *random);

static inline int *integers(const Buffer *buffer) {
  return (int *)buffer->host;
}

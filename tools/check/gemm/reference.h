/* Quantised matrices, from the definitions of their layouts. Shares no code with the kernels. */
#pragma once

#include "cubinet/pack.h"

/* Host memory whose bytes repeat; null if absent. */
typedef struct Bytes {
  const unsigned char *data;
  size_t period;
} Bytes;

/* The pointers of `shape` are not used. Its group_size and scale_dtype are set. */
typedef struct Checkpoint {
  cubinet_pack_args shape;
  Bytes codes;
  Bytes scales;
  Bytes zeros;
  const int32_t *group_index; /* or null */
  double global;              /* what multiplies FP4 weights */
} Checkpoint;

double weight_at(const Checkpoint *weights, size_t n, size_t k);

double e2m1_value(unsigned code);

/* The nearest, ties to even, saturating. */
unsigned e2m1_code(double value);

size_t scale_place(int layout, size_t row, size_t column, size_t columns);

/* Padding included. */
size_t scale_count(int layout, size_t rows, size_t columns);

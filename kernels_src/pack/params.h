/* The contract between loader/ops/pack/pack.c and the packing kernels. Valid as C11 and under
 * NVRTC. */
#pragma once

#include "common/weights/packing.h"

#define PACK_ROLE(X) X(weight, DTYPE) X(dtype, DTYPE)
DECLARE_ROLE(Pack, PACK_ROLE);

enum { MOST_UNEVEN_GROUPS = 4096 };

/* What a scale is stored as, besides CUBINET_FP16, CUBINET_BF16 and CUBINET_E4M3. */
enum { PACK_FP32 = -1, PACK_E8M0 = -2 };

/* A matrix of channels by columns, or by groups. Strides are in bits. Every layout but AWQ's keeps
 * the items of a word in order; a word's worth lies along one axis, and steps along that axis go
 * `bits` at a time within a word and by its stride between words. */
typedef struct SourceParams {
  const unsigned char *data;
  long long channel_stride;
  long long column_stride;
  int channel_shift; /* log2 of the channels in a word */
  int column_shift;  /* log2 of the columns in a word */
  int interleaved;   /* the nibbles of a word hold channels 0, 2, 4, 6, 1, 3, 5, 7 */
  int flipped;       /* the bit that makes an unsigned code of a signed one, or 0 */
} SourceParams;

typedef struct PackParams {
  int n;
  int k;
  int depth; /* k with the padding of uneven groups */
  int k_blocks;
  int group_size; /* k, for a whole channel; or what uneven groups are padded to multiples of */
  int groups;
  int scale_dtype;
  int scale_layout;
  int global_divides;
  int zeros_lack_one; /* as in GPTQ v1 */
  int global_stride;  /* 1 if each channel has its own global scale */
  int is_uneven;
  SourceParams codes;
  SourceParams scales;
  SourceParams zeros;
  const float *global_scale; /* or null */
  const int *group_index;    /* or null */
  PackedParams packed;
} PackParams;

KERNEL_STATIC_ASSERT(sizeof(PackParams) == 240, "host and device must agree on the layout");

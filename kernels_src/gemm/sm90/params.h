/* The contract between loader/ops/gemm/sm90.c and the Hopper GEMM kernels. Valid as C11 and under
 * NVRTC. */
#pragma once

#include "gemm/grouped/params.h"

enum { BOX_ROWS = 64 };                    /* that TMA usually moves at a time */
enum { LEAST_PAIRED_TILE = 2 * BOX_ROWS }; /* in tokens */
enum { FEWEST_STAGES = 4 };                /* that may be in use, if the ring has them */

/* Up to so many, a grouped kernel scales the products of e4m3 and bf16, and not the weights. */
enum { MOST_LATE_SCALED_TOKENS = 32 };

/* The rows of the boxes in which a tile's tokens are moved. */
#define BOX_ROWS_OF(tokens)                                                                        \
  ((tokens) % BOX_ROWS == 0 ? BOX_ROWS : (tokens) < BOX_ROWS ? (tokens) : (tokens) / 2)

/* Unpacked weights come as one box, or as a tile's two halves. */
#define HAS_TWO_BOXES(channels, is_gated) ((channels) > BOX_ROWS || (is_gated))

/* Whether TMA stores a tile. That saves large e4m3 tiles up to a tenth where K is short. The others
 * are faster with their own stores, and more stages for the buffer's room. */
#define STORES_IN_BOXES(is_e4m3, tokens, channels) ((is_e4m3) && (tokens) > 64 && (channels) == 128)

/* Unless its weights are packed, a grouped kernel multiplies only so many columns of a tile that
 * has no more tokens. */
#define NARROW_WIDTH(tokens) ((tokens) > 64 ? 64 : (tokens) / 2)

typedef struct TensorMap {
#ifdef __cplusplus
  alignas(128)
#else
  _Alignas(128)
#endif
      char opaque[128];
} TensorMap;

/* The portable kernels take only its start: GemmParams, or GroupedParams. */
typedef struct Sm90GemmParams {
  GemmParams gemm;
  GroupParams group;
  TensorMap x; /* unless it is grouped */
  TensorMap w; /* unless they are packed; in a grouped GEMM, with a layer for each expert */
  union {
    TensorMap y;
    TensorMap ups; /* with a gate */
  };
} Sm90GemmParams;

KERNEL_STATIC_ASSERT(sizeof(Sm90GemmParams) == 1024, "host and device must agree on the layout");

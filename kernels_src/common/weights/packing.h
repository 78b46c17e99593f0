/* The layout of packed weights. Valid as C11 and under NVRTC.
 *
 * A buffer is a header, an fp32 scale for each channel, the order of K if it has one, and panels.
 * A panel is 64 channels, cut into K blocks of 128. Both are padded with weights of zero,
 * though a partial group keeps its addend. Groups of uneven size are each padded in the same way,
 * and the order has -1 for those columns.
 *
 * A K block holds codes as [2 slices of 64][4 strips of 16 channels][planes][512 bytes], with one
 * plane for 4-bit codes and two for 8. Then come its scales and then its zeros, if it has them, as
 * [groups][4 strips][8] entries, each for rows r and r + 8 of the strip. common/weights/codes.cuh
 * says what the bits mean. */
#pragma once

#include "common/traits.h"

/* It must rise with every change to the layout. */
enum { PACKING_VERSION = 3 };

enum {
  PACKED_HEADER_BYTES = 256, /* it starts with the packing's tag */
  PANEL_CHANNELS = 64,
  STRIP_CHANNELS = 16,
  K_BLOCK = 128,
  SLICE_DEPTH = 64,
  PLANE_BYTES = 512,
  LEAST_GROUP = 16
};

/* Integers in groups of 16 have tiled and Hopper kernels of their own, whose variants set this. */
#ifndef SMALL_GROUPS
#define SMALL_GROUPS 0
#endif

enum {
  ZEROS_NONE,
  ZEROS_POINTS, /* whole numbers, taken from the codes */
  ZEROS_ADDENDS /* added to the scaled codes */
};

/* How integer codes get their scales. */
enum {
  SCALING_NONE,  /* they have neither scales nor zeros, besides that of their channel */
  SCALING_PAIRS, /* two at a time, in the activations' format */
  SCALING_FINE,  /* in fp32, from scales and addends that are kept in fp16 because bf16 would round
                    them */
  SCALING_LATER  /* a kernel's own choice: it scales their products */
};

typedef struct PackedParams {
  char *header;
  unsigned long long tag;
  int *order; /* column i of the weights meets column order[i] of x; or null */
  char *panels;
  int k_block_bytes;
  int scale_bytes; /* of a K block; 0 if the channels' scales are all there is */
  int group_shift; /* log2 of the columns of a K block that share a scale */
  int zeros;
  int scaling;
  int unused;
} PackedParams;

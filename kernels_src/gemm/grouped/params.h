/* The contract between loader/ops/experts/ and the kernels of a grouped GEMM. Valid as C11 and
 * under NVRTC. Strides and offsets are in bytes. */
#pragma once

#include "common/experts.h"
#include "gemm/params.h"

enum { MOST_GROUP_TILES = 65535 }; /* a grid's depth */

/* Up to a tile's tokens of one expert. */
typedef struct GroupTile {
  int expert;
  int first;  /* in the list of slots, or among the rows */
  int tokens; /* 0 for a tile that is not needed */
  int unused;
} GroupTile;

/* How the rows of each expert are found. */
enum {
  ROWS_BY_ID,   /* each slot names its expert, and the slots are sorted into a list */
  ROWS_BY_END,  /* an expert starts at the first multiple of `alignment` after the one before */
  ROWS_BY_COUNT /* each expert has a matrix of `rows` rows, of which it uses the first */
};

typedef struct ScheduleParams {
  ExpertIds ids;
  const int *numbers; /* the ends or the counts */
  GroupTile *tiles;
  int *slots;
  int *places; /* of each slot in that list; or null */
  int grouping;
  int rows; /* or slots */
  int alignment;
  int tile_tokens;
  int tile_count;
  int block_slots; /* that each block lists */
} ScheduleParams;

/* From one expert's operand to the next. */
typedef struct ExpertStrides {
  long long w;
  long long w_scales;
  long long bias;
  long long x;
  long long x_scales;
  long long y;
} ExpertStrides;

/* The start of each expert's weights in the next launch. Block x asks L2 for piece x of it. */
typedef struct NextWeights {
  const char *w;
  long long expert_bytes;
  unsigned piece_bytes;
  unsigned unused;
} NextWeights;

/* The portable kernels need no schedule for a single token. `tiles` and `slots` are then null, and
 * tile z is slot z of `ids`. */
typedef struct GroupParams {
  ExpertIds ids;
  NextWeights next;
  const GroupTile *tiles;
  const int *slots;
  const void *slot_weights; /* which multiply each slot's sums; or null */
  ExpertStrides strides;
  Divisor top_k;
  int experts;
  int weight_dtype;
  int gathers;  /* a slot's row of x is slot / top_k, not its place in the list */
  int scatters; /* its row of y is the slot itself */
} GroupParams;

typedef struct GroupedParams {
  GemmParams gemm; /* of expert 0 and one tile */
  GroupParams group;
} GroupedParams;

KERNEL_STATIC_ASSERT(sizeof(ScheduleParams) == 88 && sizeof(GroupedParams) == 640,
                     "host and device must agree on the layout");

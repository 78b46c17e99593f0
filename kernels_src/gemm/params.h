/* The contract between loader/ops/gemm/gemm.c and the GEMM kernels. Valid as C11 and under NVRTC.
 * Strides are in bytes unless they say otherwise. A row of x and y is a token, and a row of the
 * weights a channel. */
#pragma once

#include "common/activation/params.h"
#include "common/integers.h"
#include "common/weights/blocks.h"
#include "common/weights/packing.h"

#define GEMM_ROLE(X)                                                                               \
  X(weight, DTYPE)                                                                                 \
  X(act_dtype, DTYPE)                                                                              \
  X(dtype, DTYPE)                                                                                  \
  X(m, RANGE)                                                                                      \
  X(n, RANGE)                                                                                      \
  X(k, RANGE)                                                                                      \
  X(group_size, RANGE)    /* 128 stands for its multiples too */                                   \
  X(row_alignment, RANGE) /* in bytes, of x and of weights that are not packed */                  \
  X(sides, RANGE)         /* 2 with a gate */                                                      \
  X(method, NUMBER)                                                                                \
  X(tile_m, NUMBER) /* tokens of a block */                                                        \
  X(tile_n, NUMBER) /* channels of a block */                                                      \
  X(stages, NUMBER) /* K blocks whose loads are in flight together */
DECLARE_ROLE(Gemm, GEMM_ROLE);

enum {
  METHOD_NARROW = 1, /* warps load straight into registers, one or two K blocks at a time */
  METHOD_TILED,      /* a block for each tile and part of K; the combining kernel adds the parts */
  METHOD_WGMMA       /* a persistent kernel, or for split-K a cluster that adds its parts itself */
};

/* Dense weights are those of x's own type, 16 bits or int8, which the tensor cores take as they
 * are. With 16 bits a K block is half as long, so that its rows are 128 bytes too. */
enum { DENSE_K_BLOCK = K_BLOCK / 2 };

enum { MOST_CLUSTER_BLOCKS = 8 };
enum { MOST_PORTABLE_TILE = 64 * 128 }; /* results */
enum { MOST_NARROW_TILES = 16 };        /* of tokens */

/* Tensor cores truncate, which costs a sum of like signs about 7e-9 of itself for each column.
 * These lengths keep that under half of the promised error. */
enum { LONGEST_FP16_SUM = 1 << 16, LONGEST_BF16_SUM = 1 << 18 };

/* So many products of a weight and an activation, less its zero point, always fit 32 bits. */
enum { LONGEST_INT8_SUM = 1 << 16 };

typedef struct MatrixParams {
  const char *data;
  long long stride;
} MatrixParams;

/* fp32 scales of e4m3 codes, with one for each FP8_BLOCK columns. */
typedef struct BlockScaleParams {
  const float *data;   /* null for scales of 1 */
  unsigned row_stride; /* both in floats */
  unsigned k_stride;
} BlockScaleParams;

/* Tiles are numbered down the columns of a band of tokens, so that those that run together share
 * their operands in L2. */
typedef struct TileParams {
  int count;
  int full_bands;
  Divisor band;        /* the tiles of a full one */
  Divisor height;      /* of a full one, in tiles */
  Divisor last_height; /* of the one after those */
} TileParams;

/* y = activation(sum * alpha * channel scale * global scale + bias) */
typedef struct OutputParams {
  char *y;
  long long stride;
  const float *channel_scales;    /* or null */
  long long channel_scale_stride; /* in floats */
  const unsigned short *bias;     /* or null */
  const float *global_scale;      /* or null */
  int global_divides;
  float alpha;
  int activation;
  int dtype;
  int channel_step;   /* in the bias and the weights' sums: 2 where gates and ups alternate */
  int is_fused;       /* the epilogue has more to do than this; see FusionParams */
  int is_aligned;     /* every row of y is made of aligned 16-byte chunks */
  int partial_stride; /* in floats */
  float *partials;    /* [parts][m][sides][partial_stride], where the combining kernel follows */
} OutputParams;

/* What the preparing kernel turns into the x of the main kernel. */
enum { PERMUTE_THREAD_COLUMNS = 32 };

typedef struct PrepareParams {
  MatrixParams x;
  const unsigned short *input_scales; /* [k], or null */
  const unsigned char *nvfp4_scales;  /* null unless x is NVFP4 */
  int scale_layout;
  int columns;    /* of x; the main kernel's k counts the weights' padding too */
  Divisor chunks; /* of eight columns, in a row of the result */
} PrepareParams;

/* Of int8 activations. */
typedef struct ZeroPointParams {
  const int *of_tokens;   /* with the row stride of their scales; or null */
  const int *weight_sums; /* [n] */
} ZeroPointParams;

/* With a gate the weights have two sides, of n channels each: side 0 has the gates, and side 1 the
 * ups that they multiply. These offsets lead from the first side's operands to the second's. */
typedef struct SideParams {
  long long w; /* or panels */
  long long header;
  long long scales; /* of blocks or of channels */
  long long bias;
  long long weight_sums;
} SideParams;

/* What a fused epilogue does. */
typedef struct FusionParams {
  MatrixParams residual; /* added last; or null */
  Nonlinearity function;
  int has_fp32_y;
} FusionParams;

/* From one product of a batch to the next. */
typedef struct BatchStrides {
  long long x;
  long long w;
  long long y;
} BatchStrides;

typedef struct GemmParams {
  int m;
  int n; /* of each side */
  int k;
  int k_blocks; /* of K_BLOCK or DENSE_K_BLOCK columns */
  Divisor parts;
  int warps;      /* narrow: of a block, for each side */
  int paired;     /* sm90: two blocks share their loads of x */
  int prefetched; /* lines of each row of the weights, that a block first asks L2 for */
  int is_batched; /* portable, with 16-bit weights: block y has a matrix, not a part of K */
  int is_gated;
  MatrixParams x;
  PackedParams packed;
  const unsigned short *input_scales; /* narrow: [k], or null */
  OutputParams out;
  TileParams tiles;
  int box_tokens; /* sm90: of the boxes in which x is loaded */
  MatrixParams w; /* unless they are packed */
  BlockScaleParams x_scales;
  union {
    BlockScaleParams w_scales; /* of e4m3 */
    ZeroPointParams zero_points;
  };
  int gathers_scales;  /* sm90: those of x do not lie in aligned chunks along the tokens */
  int stages;          /* sm90: of its ring, those in use */
  int streams_weights; /* sm90: they are the first to leave L2 */
  SideParams to_ups;
  FusionParams fusion;
  BatchStrides batch;
  PrepareParams prepare;
} GemmParams;

KERNEL_STATIC_ASSERT(sizeof(GemmParams) == 480, "host and device must agree on the layout");

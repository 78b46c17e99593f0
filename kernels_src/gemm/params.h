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
  X(method, NUMBER)                                                                                \
  X(tile_m, NUMBER) /* tokens of a block */                                                        \
  X(tile_n, NUMBER) /* channels of a block */                                                      \
  X(stages, NUMBER) /* K blocks whose loads are in flight together */
DECLARE_ROLE(Gemm, GEMM_ROLE);

enum {
  METHOD_GEMV,   /* warps load straight into registers, four K blocks at a time */
  METHOD_NARROW, /* the same, one or two at a time; "narrow" below stands for both */
  METHOD_TILED,  /* a block for each tile and part of K; the combining kernel adds the parts */
  METHOD_WGMMA   /* a persistent kernel, or for split-K a cluster that adds its parts itself */
};

/* Dense weights are those of x's own type, 16 bits or int8, which the tensor cores take as they
 * are. With 16 bits a K block is half as long, so that its rows are 128 bytes too. */
enum { DENSE_K_BLOCK = K_BLOCK / 2, DENSE_BOX_ROWS = 32 };

enum { MOST_CLUSTER_BLOCKS = 8 };
enum { MOST_PORTABLE_TILE = 64 * 128 };    /* results */
enum { BOX_ROWS = 64 };                    /* that TMA usually moves at a time */
enum { LEAST_PAIRED_TILE = 2 * BOX_ROWS }; /* in tokens */
enum { FEWEST_STAGES = 4 };                /* that may be in use, if the ring has them */
enum { MOST_NARROW_TILES = 16 };           /* of tokens */

/* Tensor cores truncate, which costs a sum of like signs about 7e-9 of itself for each column.
 * These lengths keep that under half of the promised error. */
enum { LONGEST_FP16_SUM = 1 << 16, LONGEST_BF16_SUM = 1 << 18 };

/* So many products of a weight and an activation, less its zero point, always fit 32 bits. */
enum { LONGEST_INT8_SUM = 1 << 16 };

/* The rows of the boxes in which a side of a Hopper tile is moved. */
#define BOX_ROWS_OF(side)                                                                          \
  ((side) % BOX_ROWS == 0 ? BOX_ROWS : (side) < BOX_ROWS ? (side) : (side) / 2)

/* Whether TMA stores a Hopper tile. That saves large e4m3 tiles up to a tenth where K
 * is short. The others are faster with their own stores, and more stages for the buffer's room. */
#define STORES_IN_BOXES(is_e4m3, tokens, channels) ((is_e4m3) && (tokens) > 64 && (channels) == 128)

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
  int is_aligned;     /* every row of y is made of aligned 16-byte chunks */
  int partial_stride; /* in floats */
  float *partials;    /* [parts][m][partial_stride], where the combining kernel follows */
} OutputParams;

/* What the preparing kernel turns into the x of the main kernel. */
typedef struct PrepareParams {
  MatrixParams x;
  const unsigned short *input_scales; /* [k], or null */
  const unsigned char *nvfp4_scales;  /* null unless x is NVFP4 */
  int scale_layout;
  int columns;    /* of x; the main kernel's k counts the weights' padding too */
  Divisor chunks; /* of eight columns, in a row of the result */
} PrepareParams;

/* In both gated forms, the kernels see the gate of result i as channel 2i and its partner as
 * channel 2i + 1. With halves, those are rows i and n / 2 + i of the weights and the bias. */
enum { GATING_NONE, GATING_INTERLEAVED, GATING_HALVES };

/* Of int8 activations. */
typedef struct ZeroPointParams {
  const int *of_tokens;   /* with the row stride of their scales; or null */
  const int *weight_sums; /* [n] */
} ZeroPointParams;

/* What only dense weights take. */
typedef struct DenseParams {
  MatrixParams residual; /* added last; or null */
  long long x_batch_stride;
  long long w_batch_stride;
  long long y_batch_stride;
  Nonlinearity function;
  int gating;
  int has_fp32_y;
  int is_fused; /* the epilogue does more than that of other weights can */
} DenseParams;

typedef struct GemmParams {
  int m;
  int n;
  int k;
  int k_blocks; /* of K_BLOCK or DENSE_K_BLOCK columns */
  Divisor parts;
  int warps;      /* narrow: of a block */
  int paired;     /* sm90: two blocks share their loads of x */
  int prefetched; /* K blocks of weights that a block asks for while the previous kernel runs */
  int is_batched; /* portable, with 16-bit weights: block y has a matrix, not a part of K */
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
  union {
    PrepareParams prepare;
    DenseParams dense;
  };
} GemmParams;

typedef struct TensorMap {
#ifdef __cplusplus
  alignas(128)
#else
  _Alignas(128)
#endif
      char opaque[128];
} TensorMap;

/* The other kernels take only its start. */
typedef struct Sm90GemmParams {
  GemmParams gemm;
  TensorMap x;
  TensorMap w;
  TensorMap y;
} Sm90GemmParams;

KERNEL_STATIC_ASSERT(sizeof(GemmParams) == 384 && sizeof(Sm90GemmParams) == 768,
                     "host and device must agree on the layout");

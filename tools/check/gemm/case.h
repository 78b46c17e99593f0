/* One GEMM with random operands, from a checkpoint's tensors to the checked result. */
#pragma once

#include "check/buffer.h"
#include "check/gemm/reference.h"
#include "check/report.h"

typedef enum GlobalScale { NO_GLOBAL, GLOBAL_MULTIPLIES, GLOBAL_DIVIDES } GlobalScale;
typedef enum Fp8Scales { OF_BLOCKS, OF_BLOCKS_TRANSPOSED, OF_ROWS, OF_TENSOR } Fp8Scales;
typedef enum Gating { NOT_GATED, IN_HALVES, IN_PAIRS } Gating;
typedef enum Residual { NO_RESIDUAL, RESIDUAL_APART, RESIDUAL_IN_Y } Residual;

typedef struct GemmSpec {
  cubinet_dtype dtype;
  cubinet_dtype x_dtype;
  cubinet_dtype w_dtype;
  int m;
  int n;
  int k;

  int layout;
  int group_size;
  int scale_bits; /* 32; -16 for the 16-bit type that is not dtype; 0 for dtype */
  int scale_layout;
  bool zeros;
  bool shuffled; /* the columns' groups, as with act-order */
  int groups;    /* unless 0, so many of uneven size, each padded to a multiple of group_size */
  GlobalScale global;
  bool global_of_rows;
  bool centred; /* the zero points lie near the middle, as a checkpoint's do */
  bool x_zero_points;
  Fp8Scales w_scales;
  Fp8Scales x_scales;

  bool bias;
  bool input_scales;
  float alpha;
  int activation;
  int x_gap; /* elements after each row, which hold NaN */
  int w_gap;
  int y_gap;

  /* With dense weights. */
  Gating gating;
  float gate_limit, up_limit;
  Residual residual;
  bool fp32_out;
  int batch;        /* 0 for none */
  bool rows_inside; /* of x and y: the batch is their outer axis, not their inner one */

  int k_parts;
  int sm_budget;
  bool portable;
  bool overlaps; /* with the previous kernel */
  const char *kernel_name;
  const char *pack_kernel_name;
} GemmSpec;

typedef struct GemmCase {
  GemmSpec spec;
  cubinet_pack_args pack;
  cubinet_gemm_args args;
  Buffer codes, scales, zeros, group_index, w_global, packed;
  Buffer x_zero_points, w_sums;
  Buffer x, x_scales, x_global, bias, input_scales, residual, y, workspace;
} GemmCase;

static inline bool has_16_bit_weights(const GemmSpec *spec) {
  return spec->w_dtype == spec->dtype;
}

static inline bool has_dense_weights(const GemmSpec *spec) {
  return has_16_bit_weights(spec) || spec->x_dtype == CUBINET_INT8;
}

static inline int products_of(const GemmSpec *spec) {
  return spec->batch > 0 ? spec->batch : 1;
}

static inline int width_of_y(const GemmSpec *spec) {
  return spec->gating != NOT_GATED ? spec->n / 2 : spec->n;
}

/* Among all the rows of x, or of y. */
static inline size_t row_of_token(const GemmSpec *spec, size_t product, size_t token) {
  return spec->rows_inside ? product * (size_t)spec->m + token
                           : token * (size_t)products_of(spec) + product;
}

/* It packs the weights too. False, with the verdict failed, if the library refuses. */
bool create_gemm_case(GemmCase *test, const GemmSpec *spec, Random *random, Verdict *verdict);
void destroy_gemm_case(GemmCase *test);

void launch_gemm_case(const GemmCase *test, Verdict *verdict);

/* The k weights of channel n, from the checkpoint's own tensors. */
void read_channel(const GemmCase *test, size_t n, double *values);

/* Waits for the stream. Of a large result it checks a sample of the rows and channels. */
void verify_gemm_case(const GemmCase *test, Verdict *verdict);

/* All of those. It also launches a second time, over another workspace, for the same bits. */
void run_gemm_case(const GemmSpec *spec, Random *random, Verdict *verdict);

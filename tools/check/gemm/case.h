/* One GEMM with random operands, from a checkpoint's tensors to the checked result. */
#pragma once

#include "check/buffer.h"
#include "check/gemm/reference.h"
#include "check/report.h"

typedef enum GlobalScale { NO_GLOBAL, GLOBAL_MULTIPLIES, GLOBAL_DIVIDES } GlobalScale;
typedef enum Fp8Scales { OF_BLOCKS, OF_BLOCKS_TRANSPOSED, OF_ROWS, OF_TENSOR } Fp8Scales;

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
  GlobalScale global;
  Fp8Scales w_scales;
  Fp8Scales x_scales;

  bool bias;
  bool input_scales;
  float alpha;
  int activation;
  int x_gap; /* elements after each row, which hold NaN */
  int w_gap;
  int y_gap;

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
  Buffer x, x_scales, x_global, bias, input_scales, y, workspace;
} GemmCase;

/* It packs the weights too. False, with the verdict failed, if the library refuses. */
bool create_gemm_case(GemmCase *test, const GemmSpec *spec, Random *random, Verdict *verdict);
void destroy_gemm_case(GemmCase *test);

void launch_gemm_case(const GemmCase *test, Verdict *verdict);

/* Waits for the stream. Of a large result it checks a sample of the rows and channels. */
void verify_gemm_case(const GemmCase *test, Verdict *verdict);

/* All of those. It also launches a second time, over another workspace, for the same bits. */
void run_gemm_case(const GemmSpec *spec, Random *random, Verdict *verdict);

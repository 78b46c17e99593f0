/* The time that a GEMM takes with a given kernel and layout. Times are in ns. */
#pragma once

#include "ops/gemm/gemm.h"

typedef struct KernelCosts {
  float start;
  float step;    /* along K, of a warp or a block */
  float channel; /* to dequantise one K block of it */
  float product; /* of a token and a channel, over one K block */
  float w_byte;  /* into an SM */
  float x_byte;
  float result; /* of a tile */
  float split;  /* for split-K at all */
  float token;  /* for the tensor cores to read one K block of it from shared memory */
} KernelCosts;

typedef struct GemmCosts {
  KernelCosts narrow_packed, narrow_fp8, tiled_packed, tiled_fp8, wgmma_packed, wgmma_fp8;
  KernelCosts narrow_dense, tiled_dense, wgmma_dense, wgmma_int8;
  float memory_rate; /* bytes a ns, for each SM */
  float without_tma; /* how much longer the memory then takes */
  float l2_rate;
  float launch;             /* the part of a start that comes only once */
  float small_group_factor; /* on dequantising */
  float refill;             /* from a stage's release until TMA has filled it again */
  float rereading;          /* on small Hopper tiles, if several of them read the same weights */
  float warp_start;         /* of a narrow kernel */
  float half_busy_warps;    /* so few leave half of an SM's issue slots idle */
  float part_in_cluster;    /* for each result */
  float part_in_workspace;
} GemmCosts;

/* In costs.c. Only the fitting script changes them, in its own copy of the library. */
extern GemmCosts gemm_costs;

/* What a backend knows of how a layout runs. */
typedef struct Pace {
  const KernelCosts *costs;
  int resident_blocks; /* of the whole GPU */
  bool fills_sm;       /* a block leaves no room for another */
  float least_step;    /* along K */
} Pace;

/* Without the adding of split-K's parts, which is the backend's to count. */
typedef struct Estimate {
  float nanoseconds;
  float waves;
  float results; /* that the busiest block finishes */
} Estimate;

Estimate estimate_time(const GemmProblem *problem, const GemmLayout *layout, const Pace *pace);

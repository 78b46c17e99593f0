/* The parts of the GEMM; gemm.c puts them together. A kernel and its layout over the GPU are chosen
 * by the time that model.c gives each. */
#pragma once

#include "gemm/sm90/params.h"
#include "operator.h"
#include "ops/shared/matrix.h"
#include "ops/shared/packing.h"

/* All that the choice depends on. */
typedef struct GemmProblem {
  const cubinet_gemm_args *args; /* resolved */
  int n;                         /* of each side */
  int sides;                     /* 2 with a gate */
  int k;                         /* with the padding of packed weights */
  int group_size;                /* as the table has it */
  bool is_grouped;    /* then args has the usual rows of an expert, and a batch of those in use */
  bool has_aligned_y; /* and residual */
  int sm_count;       /* within the budget */
  int most_cluster;   /* blocks */
} GemmProblem;

typedef struct GemmLayout {
  const KernelRow *row;
  int token_tiles;
  int channel_tiles; /* of a pair, where blocks are paired; each side has its own narrow ones */
  int width;         /* the tokens that a tile multiplies */
  int parts;         /* of split-K */
  int warps;         /* of a narrow kernel's block, for each side */
  int stages;        /* of its pipeline, where the host chooses how many to use */
  bool paired;
  float nanoseconds;
} GemmLayout;

/* What differs between generations of GPUs. A kernel's traits name its backend. */
typedef struct GemmBackend {
  int sm;
  /* Completes a layout whose tiles and parts are given, for the least time, and sets that. */
  void (*time)(const GemmProblem *problem, GemmLayout *layout);
  /* Sets the main kernel's grid, threads and cluster. A cluster adds its parts of K itself. */
  void (*shape_launch)(const GemmProblem *problem, GemmLayout *layout, Launch *launch);
  /* Fills what its kernels take beyond GemmParams, whose addresses are bound. May be null. */
  cubinet_status (*bind)(const KernelRow *row, GemmParams *params);
} GemmBackend;

extern const GemmBackend gemm_sm80, gemm_sm90;

/* What a plan stores. */
typedef struct GemmCall {
  const GemmBackend *backend;
  const KernelRow *row;
  GemmParams *params; /* of every launch; the start of the main kernel's */
  bool prepares, combines;
  size_t prepared_offset; /* in the workspace */
  size_t partials_offset;
  float nanoseconds;
} GemmCall;

static inline const GemmProperties *properties_of(const KernelRow *row) {
  return PROPERTIES(Gemm, row);
}

/* Weights of x's own type, which the tensor cores take as they are. */
static inline bool is_dense(const cubinet_gemm_args *args) {
  return args->w_dtype == args->dtype || args->x_dtype == CUBINET_INT8;
}

static inline bool has_16_bit_weights(const cubinet_gemm_args *args) {
  return args->w_dtype == args->dtype;
}

static inline bool has_8_bit_x(const cubinet_gemm_args *args) {
  return args->x_dtype == CUBINET_E4M3 || args->x_dtype == CUBINET_INT8;
}

static inline bool is_packed(const cubinet_gemm_args *args) {
  return needs_packing(args->w_dtype) && !is_dense(args);
}

/* The main kernel's k. */
static inline int depth_of(const cubinet_gemm_args *args) {
  return args->w_packing != 0 ? read_tag(args->w_packing).depth : least_depth(args->k);
}

static inline int k_block_of(const cubinet_gemm_args *args) {
  return has_16_bit_weights(args) ? DENSE_K_BLOCK : K_BLOCK;
}

static inline int batch_of(const cubinet_gemm_args *args) {
  return args->batch > 1 ? (int)args->batch : 1;
}

static inline bool is_narrow(const KernelRow *row) {
  return properties_of(row)->method.max == METHOD_NARROW;
}

/* Such kernels are laid out and launched as the portable tiled ones are. */
static inline bool is_for_blackwell(const KernelRow *row) {
  return row->backend >= 100;
}

/* That split-K can have. */
static inline int most_parts(int k) {
  return (int)smaller(divide_up(k, K_BLOCK), MOST_CLUSTER_BLOCKS);
}

/* args.c */
cubinet_status resolve_gemm(void *args, bool *is_empty);
cubinet_status check_gemm_memory(const void *args);

/* Reads the header of packed weights back, with the context current. */
cubinet_status check_packed_header(const cubinet_gemm_args *args, void *stream);

/* fusion.c */
cubinet_status resolve_fusion(cubinet_gemm_args *args);

/* Completes parameters that have their strides. */
void fill_fusion_params(const cubinet_gemm_args *args, GemmParams *params);

/* The columns of y, and the bytes of each. */
static inline int y_width(const cubinet_gemm_args *args) {
  return args->flags & CUBINET_GEMM_GATED ? args->n / 2 : args->n;
}

static inline int y_bytes(const cubinet_gemm_args *args) {
  return args->flags & CUBINET_GEMM_FP32_OUT ? 4 : 2;
}

/* plan.c */
cubinet_status plan_gemm(void *args, Plan *plan);
size_t most_gemm_workspace(const void *args, const cubinet_device *device);

/* The steps of those that a grouped GEMM takes too. The parameters get no addresses. */
GemmProblem gemm_problem(const cubinet_gemm_args *args, int sm_count);
const GemmBackend *backend_of(const KernelRow *row);
GemmLayout tile_problem(const GemmProblem *problem, const KernelRow *row);
GemmRequest gemm_request(const GemmProblem *problem);
void fill_gemm_params(const GemmProblem *problem, const GemmLayout *layout, GemmParams *params);

/* gemm.c */
void bind_gemm_weights(const cubinet_gemm_args *args, GemmParams *params);

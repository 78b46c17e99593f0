/* Chooses a GEMM kernel and how to lay it over the GPU, by the time that gemm_model.h gives each.
 */
#ifndef CUBINET_GEMM_CHOICE_H
#define CUBINET_GEMM_CHOICE_H

#include "cubinet/gemm.h"
#include "gemm/params.h"
#include "table.h"

/* All that the choice depends on, besides the device. It has no padding. */
typedef struct GemmShape {
  cubinet_dtype w_dtype;
  cubinet_dtype x_dtype;
  cubinet_dtype dtype;
  int m;
  int n;
  int k;
  int group_size; /* as the table has it */
  int k_parts;
  int sm_budget;
  int is_portable;
  int row_alignment; /* as the table has it */
  int has_aligned_y;
  int has_input_scales;
  int has_order;
} GemmShape;

typedef struct GemmChoice {
  const KernelRow *row;
  const KernelRow *prepare; /* or null */
  const KernelRow *combine; /* or null */
  int token_tiles;
  int channel_tiles; /* of a pair, where blocks are paired */
  int blocks;        /* along x */
  int parts;
  int warps;  /* of a narrow kernel's block */
  int stages; /* that Hopper's ring uses */
  bool paired;
  float nanoseconds;
} GemmChoice;

static inline int gemm_method(const KernelRow *row) {
  return row->properties[GEMM_METHOD].max;
}

GemmShape gemm_shape(const cubinet_gemm_args *args);

cubinet_status choose_gemm(const GemmShape *shape, const char *kernel_name,
                           const cubinet_device *device, GemmChoice *choice);

/* The blocks of each of the main kernel's clusters; 1 if it has none. */
static inline int cluster_blocks(const GemmChoice *choice) {
  return choice->paired ? 2 : gemm_method(choice->row) == METHOD_HOPPER ? choice->parts : 1;
}

/* Lays the same kernel out again with smaller clusters, which needs no more workspace. */
cubinet_status shrink_clusters(const GemmShape *shape, const cubinet_device *device,
                               int most_blocks, GemmChoice *choice);

/* x as the preparing kernel leaves it, which starts the workspace; and the parts, which follow. */
size_t prepared_bytes(const GemmShape *shape, const GemmChoice *choice);
size_t partial_bytes(const GemmShape *shape, const GemmChoice *choice);

/* No choice for up to shape->m tokens needs more. */
size_t most_workspace(const GemmShape *shape, const cubinet_device *device);

#endif

#include "ops/gemm_choice.h"

#include <stdlib.h>
#include <stdio.h>
#include <string.h>

#include "match.h"
#include "ops/gemm_operands.h"
#include "ops/packing.h"

GemmShape gemm_shape(const cubinet_gemm_args *args) {
  const int64_t bytes = args->x_dtype == CUBINET_E4M3 ? args->x_stride | args->w_stride : args->w_stride;
  return (GemmShape){
      .w_dtype = args->w_dtype,
      .x_dtype = args->x_dtype,
      .dtype = args->dtype,
      .m = args->m,
      .n = args->n,
      .k = args->k,
      .group_size = args->w_packing != 0 ? 1 << read_tag(args->w_packing).group_shift : UNIT_DEPTH,
      .k_parts = args->k_parts,
      .is_portable = (args->flags & CUBINET_GEMM_PORTABLE) != 0,
      .has_whole_chunks = bytes % TENSOR_ALIGNMENT == 0,
      .has_aligned_y = ((uintptr_t)args->y | (uintptr_t)(2 * (args->y_stride | args->n))) % TENSOR_ALIGNMENT == 0,
      .has_input_scales = args->input_scales != NULL,
      .has_order = read_tag(args->w_packing).has_order};
}

static int property(const KernelRow *row, int index) {
  return row->properties[index].max;
}

static bool needs_preparing(const GemmShape *shape, int method) {
  return shape->x_dtype == CUBINET_NVFP4 || shape->has_order || (shape->has_input_scales && method > METHOD_NARROW);
}

static GemmChoice lay_out(const GemmShape *shape, const KernelRow *row, int sm_count, int parts) {
  const char *tune = getenv("TUNE");
  int sides = 1 + shape->n % 3, depth = 1 + shape->k / 8 % 5, knob = shape->n / 8 % 2;
  if (tune) sscanf(tune, "%d,%d,%d", &sides, &depth, &knob);
  const int method = property(row, GEMM_METHOD), slots = sm_count * row->blocks_per_sm;
  GemmChoice choice = {row, .token_tiles = divide_up(shape->m, property(row, GEMM_TILE_M)),
                       .channel_tiles = divide_up(shape->n, property(row, GEMM_TILE_N)), .parts = parts};
  choice.knob = sides;
  if (method <= METHOD_NARROW)
    choice.warps = depth;
  else
    choice.staggered = depth % 2;
  const bool stays = method == METHOD_HOPPER && parts == 1 && shape->has_aligned_y;
  choice.paired = stays && knob == 1;
  choice.channel_tiles = divide_up(choice.channel_tiles, 1 + choice.paired);
  choice.blocks = choice.token_tiles * choice.channel_tiles;
  if (stays && choice.blocks > slots >> choice.paired)
    choice.blocks = slots >> choice.paired;
  return choice;
}

static int cost(const KernelRow *row, const void *work) {
  const int *demands = work;
  return abs(property(row, GEMM_TILE_M) - demands[GEMM_M]);
}

cubinet_status choose_gemm(const GemmShape *shape, const char *kernel_name, const cubinet_device *device,
                           GemmChoice *choice) {
  const int demands[] = {[GEMM_WEIGHT] = shape->w_dtype,
                         [GEMM_ACT_DTYPE] = shape->x_dtype == CUBINET_E4M3 ? CUBINET_E4M3 : shape->dtype,
                         [GEMM_DTYPE] = shape->dtype,
                         [GEMM_M] = shape->m > 0 ? shape->m : 1, [GEMM_N] = shape->n, [GEMM_K] = shape->k, [GEMM_GROUP_SIZE] = shape->group_size};
  const KernelQuery query = {.op = "gemm",
                             .role = "gemm",
                             .demands = demands,
                             .demand_count = sizeof demands / sizeof *demands,
                             .forced_name = kernel_name,
                             .portable_only = shape->is_portable || !shape->has_whole_chunks,
                             .cost = cost, .work = demands};
  const KernelRow *row = NULL;
  TRY(match_kernel(&query, device, &row));
  *choice = lay_out(shape, row, device->sm_count, shape->k_parts ? shape->k_parts : 1);
  const int method = property(row, GEMM_METHOD);
  if (needs_preparing(shape, method))
    TRY(find_helper(row, "prepare", &choice->prepare));
  if (choice->parts > 1 && method != METHOD_HOPPER)
    TRY(find_helper(row, "combine_parts", &choice->combine));
  return CUBINET_OK;
}

size_t prepared_bytes(const GemmShape *shape, const GemmChoice *choice) {
  return choice->prepare != NULL ? 2 * (size_t)shape->m * (size_t)shape->k : 0;
}

size_t partial_bytes(const GemmShape *shape, const GemmChoice *choice) {
  const size_t cells = (size_t)shape->m * (size_t)divide_up(shape->n, 4);
  return choice->combine != NULL ? 4 * sizeof(float) * cells * (size_t)choice->parts : 0;
}

size_t most_workspace(const GemmShape *shape, const cubinet_device *device) {
  (void)device;
  return 2 * (size_t)shape->m * (size_t)shape->k + 32 * (size_t)shape->m * (size_t)(shape->n + 3);
}

#include "ops/gemm/choice.h"

#include <math.h>

#include "match.h"
#include "ops/gemm/model.h"
#include "ops/shared/matrix.h"
#include "ops/shared/packing.h"

/* K is never cut, unasked, into more blocks than this for each SM. That bounds the workspace. */
enum { MOST_SPLIT_BLOCKS = 4 };

/* What a second launch adds before the main kernel. */
static const float preparing_nanoseconds = 1000;

GemmShape gemm_shape(const cubinet_gemm_args *args) {
  const int64_t bytes =
      args->x_dtype == CUBINET_E4M3 ? args->x_stride | args->w_stride : args->w_stride;
  return (GemmShape){
      .w_dtype = args->w_dtype,
      .x_dtype = args->x_dtype,
      .dtype = args->dtype,
      .m = args->m,
      .n = args->n,
      .k = args->k,
      .group_size = args->w_packing != 0 ? 1 << read_tag(args->w_packing).group_shift : UNIT_DEPTH,
      .k_parts = args->k_parts,
      .sm_budget = args->sm_budget,
      .is_portable = (args->flags & CUBINET_GEMM_PORTABLE) != 0,
      .row_alignment = bytes % TENSOR_ALIGNMENT == 0 ? TENSOR_ALIGNMENT : 8,
      .has_aligned_y =
          ((uintptr_t)args->y | (uintptr_t)(2 * (args->y_stride | args->n))) % TENSOR_ALIGNMENT ==
          0,
      .has_input_scales = args->input_scales != NULL,
      .has_order = read_tag(args->w_packing).has_order};
}

static bool needs_preparing(const GemmShape *shape, int method) {
  return shape->x_dtype == CUBINET_NVFP4 || shape->has_order ||
         (shape->has_input_scales && method > METHOD_NARROW);
}

typedef struct Search {
  const GemmShape *shape;
  cubinet_device device; /* with the SMs of the budget */
  int most_parts;
} Search;

static Search start_search(const GemmShape *shape, const cubinet_device *device, int most_blocks) {
  Search search = {shape, *device, (int)smaller(most_parts(shape->k), most_blocks)};
  if (shape->sm_budget != 0)
    search.device.sm_count = (int)smaller(shape->sm_budget, device->sm_count);
  return search;
}

/* A ring should hide memory's latency and no more: further loads only delay the first, and leave
 * more to multiply after the last. On an H100, that is 50 KB of different e4m3 weights for each SM.
 * Packed weights take longer to widen than to load. */
static int ring_stages(const Search *search, const GemmChoice *choice) {
  const cubinet_property *properties = choice->row->properties;
  const int third = divide_up(search->shape->k, UNIT_DEPTH) / choice->parts / 3;
  const int64_t stage_bytes =
      (int64_t)choice->channel_tiles * choice->parts * properties[GEMM_TILE_N].max * UNIT_DEPTH;
  const int hiding = (int)((int64_t)search->device.sm_count * 50 * 1024 / stage_bytes);
  const int wanted = search->shape->w_dtype != CUBINET_E4M3
                         ? clamped(third, FEWEST_STAGES, 8)
                         : clamped(hiding < third ? hiding : third, 8, choice->parts > 1 ? 10 : 16);
  return (int)smaller(wanted, properties[GEMM_STAGES].max);
}

/* With each number of warps that the kernel allows. */
static void consider(const Search *search, GemmChoice candidate, GemmChoice *best) {
  const int most_warps =
      gemm_method(candidate.row) <= METHOD_NARROW ? candidate.row->threads / 32 : 0;
  candidate.stages =
      gemm_method(candidate.row) == METHOD_HOPPER ? ring_stages(search, &candidate) : 0;
  for (candidate.warps = most_warps > 0; candidate.warps <= most_warps; ++candidate.warps) {
    candidate.nanoseconds = model_nanoseconds(search->shape, &candidate, &search->device);
    if (candidate.nanoseconds < best->nanoseconds)
      *best = candidate;
  }
}

static GemmChoice fastest_layout(const Search *search, const KernelRow *row) {
  const GemmShape *shape = search->shape;
  GemmChoice best = {.nanoseconds = INFINITY};
  GemmChoice candidate = {
      row, .token_tiles = divide_up(shape->m > 0 ? shape->m : 1, row->properties[GEMM_TILE_M].max),
      .channel_tiles = divide_up(shape->n, row->properties[GEMM_TILE_N].max),
      .parts = shape->k_parts > 0 ? shape->k_parts : 1};
  const int64_t tiles = (int64_t)candidate.token_tiles * candidate.channel_tiles;
  const int most_blocks =
      search->device.sm_count * (gemm_method(row) <= METHOD_NARROW ? 2 : MOST_SPLIT_BLOCKS);
  do
    consider(search, candidate, &best);
  while (shape->k_parts == 0 && ++candidate.parts <= search->most_parts &&
         tiles * candidate.parts <= most_blocks);
  if (needs_preparing(shape, gemm_method(row)))
    best.nanoseconds += preparing_nanoseconds;
  return best;
}

/* Positive floats are in the order of their bits, so any time fits. */
static int cost(const KernelRow *row, const void *search) {
  const union {
    float nanoseconds;
    int bits;
  } time = {fastest_layout(search, row).nanoseconds};
  return time.bits;
}

/* Hopper's blocks stay resident if each stores whole results from a buffer of its own. Pairing them
 * saves power, not cycles: an H100 under sustained load is 3 to 9% faster for it. But e4m3 tiles
 * of 128 tokens are too quick to wait for each other. */
static void count_blocks(const Search *search, bool may_pair, GemmChoice *choice) {
  const GemmShape *shape = search->shape;
  choice->blocks = choice->token_tiles * choice->channel_tiles;
  if (gemm_method(choice->row) != METHOD_HOPPER || choice->parts > 1 || !shape->has_aligned_y)
    return;
  const int resident = blocks_at_once(choice, &search->device),
            pairs = divide_up(choice->channel_tiles, 2);
  const int least_tile = LEAST_PAIRED_TILE + (shape->w_dtype == CUBINET_E4M3);
  choice->paired = may_pair && choice->row->properties[GEMM_TILE_M].max >= least_tile &&
                   choice->token_tiles > 2 && resident > 1 &&
                   divide_up((int64_t)choice->token_tiles * pairs, resident / 2) <=
                       divide_up(choice->blocks, resident);
  if (choice->paired) {
    choice->channel_tiles = pairs;
    choice->blocks = choice->token_tiles * pairs;
  }
  if (choice->blocks > resident >> choice->paired)
    choice->blocks = resident >> choice->paired;
}

cubinet_status choose_gemm(const GemmShape *shape, const char *kernel_name,
                           const cubinet_device *device, GemmChoice *choice) {
  const int demands[] = {[GEMM_WEIGHT] = shape->w_dtype,
                         [GEMM_ACT_DTYPE] =
                             shape->x_dtype == CUBINET_E4M3 ? CUBINET_E4M3 : shape->dtype,
                         [GEMM_DTYPE] = shape->dtype,
                         [GEMM_M] = shape->m > 0 ? shape->m : 1,
                         [GEMM_N] = shape->n,
                         [GEMM_K] = shape->k,
                         [GEMM_GROUP_SIZE] = shape->group_size,
                         [GEMM_ROW_ALIGNMENT] = shape->row_alignment};
  const Search search = start_search(shape, device, MOST_CLUSTER_BLOCKS);
  const KernelQuery query = {.op = "gemm",
                             .role = "gemm",
                             .demands = demands,
                             .demand_count = sizeof demands / sizeof *demands,
                             .forced_name = kernel_name,
                             .portable_only = shape->is_portable,
                             .cost = cost,
                             .work = &search};
  const KernelRow *row = NULL;
  TRY(match_kernel(&query, device, &row));
  *choice = fastest_layout(&search, row);
  count_blocks(&search, true, choice);
  if (needs_preparing(shape, gemm_method(row)))
    TRY(find_helper(row, "prepare", &choice->prepare));
  if (choice->parts > 1 && gemm_method(row) != METHOD_HOPPER)
    TRY(find_helper(row, "combine_parts", &choice->combine));
  return CUBINET_OK;
}

cubinet_status shrink_clusters(const GemmShape *shape, const cubinet_device *device,
                               int most_blocks, GemmChoice *choice) {
  if (shape->k_parts > 1)
    return FAIL(CUBINET_UNSUPPORTED,
                "k_parts is %d, but this context runs clusters of up to %d blocks; accepted: that "
                "many, or any with CUBINET_GEMM_PORTABLE",
                shape->k_parts, most_blocks);
  const Search search = start_search(shape, device, most_blocks);
  const KernelRow *prepare = choice->prepare;
  *choice = fastest_layout(&search, choice->row);
  choice->prepare = prepare;
  count_blocks(&search, most_blocks > 1, choice);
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
  const size_t part = (size_t)shape->m * 4 * (size_t)divide_up(shape->n, 4);
  const size_t of_blocks = (size_t)device->sm_count * MOST_SPLIT_BLOCKS * MOST_PORTABLE_TILE;
  const int parts = shape->k_parts > 0 ? shape->k_parts : most_parts(shape->k);
  size_t sums = parts > 1 ? part * (size_t)parts : 0;
  if (shape->k_parts == 0 && sums > of_blocks)
    sums = of_blocks;
  return sizeof(float) * sums +
         (needs_preparing(shape, METHOD_TILED) ? 2 * (size_t)shape->m * (size_t)shape->k : 0);
}

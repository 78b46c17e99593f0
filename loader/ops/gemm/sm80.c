/* The portable GEMM kernels (narrow and tiled), and those for Blackwell. The parts of split-K
 * go through the workspace. */
#include "ops/gemm/model.h"

static KernelCosts costs_of(const GemmProblem *problem, const KernelRow *row) {
  const int method = properties_of(row)->method.max;
  if (is_packed(problem->args))
    return method == METHOD_NARROW ? gemm_costs.narrow_packed : gemm_costs.tiled_packed;
  if (method == METHOD_NARROW)
    return is_dense(problem->args) ? gemm_costs.narrow_dense : gemm_costs.narrow_fp8;
  return has_16_bit_weights(problem->args) ? gemm_costs.tiled_dense : gemm_costs.tiled_fp8;
}

/* Nothing here is measured. Their loads are those of the portable kernels. A K block's product
 * takes what the published rate of the tensor cores gives; see docs/blackwell.md. */
static KernelCosts on_blackwell(KernelCosts costs, const KernelRow *row) {
  const int bits = dtype_bits(properties_of(row)->act_dtype.max);
  const float products_a_ns = row->backend == 120 ? 4930 : 7600.0F * 16 / (float)bits;
  costs.product = K_BLOCK / products_a_ns;
  costs.step /= bits == 4 ? 2 : 1; /* theirs has two K blocks */
  return costs;
}

static float time_of(const GemmProblem *problem, const GemmLayout *layout) {
  const KernelRow *row = layout->row;
  const int per_sm = layout->warps > 0 ? row->threads / 32 / layout->warps : row->blocks_per_sm;
  const KernelCosts costs =
      is_for_blackwell(row) ? on_blackwell(costs_of(problem, row), row) : costs_of(problem, row);
  const Pace pace = {.costs = &costs, .resident_blocks = per_sm * problem->sm_count};
  const float whole = estimate_time(problem, layout, &pace).nanoseconds;
  if (layout->parts == 1)
    return whole;
  return whole + pace.costs->split +
         gemm_costs.part_in_workspace * (float)problem->args->m * (float)problem->args->n *
             (float)layout->parts;
}

/* A narrow kernel is tried with each number of warps that it allows. */
static void time_layout(const GemmProblem *problem, GemmLayout *best) {
  const int most_warps = is_narrow(best->row) ? best->row->threads / 32 / problem->sides : 0;
  best->warps = most_warps > 0;
  best->nanoseconds = time_of(problem, best);
  for (GemmLayout next = *best; ++next.warps <= most_warps;)
    if ((next.nanoseconds = time_of(problem, &next)) < best->nanoseconds)
      *best = next;
  if (best->warps == 0 || is_packed(problem->args))
    return;
  /* On an H200, unpacked weights come up to 14% faster if all warps take equally many batches. */
  const int batches = divide_up(divide_up(divide_up(problem->k, K_BLOCK), best->parts),
                                properties_of(best->row)->stages.max);
  best->warps = divide_up(batches, divide_up(batches, best->warps));
}

/* A grouped kernel has the tiles of tokens along z. */
static void shape_launch(const GemmProblem *problem, GemmLayout *layout, Launch *launch) {
  const uint32_t across = (uint32_t)layout->channel_tiles, down = (uint32_t)layout->token_tiles,
                 sides = (uint32_t)problem->sides;
  const bool is_whole = !problem->is_grouped;
  const uint32_t parts = is_whole ? (uint32_t)(layout->parts * batch_of(problem->args)) : 1;
  *launch = layout->warps > 0
                ? (Launch){layout->row, .grid = {across / sides, parts, down},
                           .threads = 32 * sides * (uint32_t)layout->warps}
                : (Launch){layout->row,
                           .grid = {is_whole ? across * down : across, parts, is_whole ? 1 : down},
                           .threads = (uint32_t)layout->row->threads};
}

const GemmBackend gemm_sm80 = {
    .sm = PORTABLE_BACKEND, .time = time_layout, .shape_launch = shape_launch};

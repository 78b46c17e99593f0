/* The Hopper GEMM kernels, which load with TMA and multiply with wgmma. */
#include "ops/gemm/model.h"

static bool multiplies_fp8(const KernelRow *row) {
  return properties_of(row)->act_dtype.max == CUBINET_E4M3;
}

static int x_bytes(const KernelRow *row) {
  return dtype_bits(properties_of(row)->act_dtype.max) / 8;
}

/* Otherwise they pass through registers, to be upcast. */
static bool multiplies_weights_in_place(const KernelRow *row) {
  return properties_of(row)->weight.max == properties_of(row)->act_dtype.max;
}

/* A pipeline should hide memory's latency and no more: further loads only delay the first, and
 * leave more to multiply after the last. On an H100, that is 50 KB of different e4m3 weights for
 * each SM. Packed weights take longer to dequantise than to load. */
static int pipeline_stages(const GemmProblem *problem, const GemmLayout *layout) {
  const GemmProperties *kernel = properties_of(layout->row);
  const int third = divide_up(problem->k, k_block_of(problem->args)) / layout->parts / 3;
  const int64_t stage_bytes =
      (int64_t)layout->channel_tiles * layout->parts * kernel->tile_n.max * K_BLOCK;
  const int hiding = (int)((int64_t)problem->sm_count * 50 * 1024 / stage_bytes);
  const int wanted = multiplies_weights_in_place(layout->row)
                         ? clamped(hiding < third ? hiding : third, 8, layout->parts > 1 ? 10 : 16)
                         : clamped(third, FEWEST_STAGES, 8);
  return (int)smaller(wanted, kernel->stages.max);
}

/* A cluster stays within a GPC of 16 or 18 SMs, and one of those is usually short. */
static int blocks_at_once(const GemmProblem *problem, const GemmLayout *layout) {
  const int per_sm = layout->row->blocks_per_sm;
  return layout->parts <= 2
             ? per_sm * problem->sm_count
             : 16 * per_sm / layout->parts * problem->sm_count * 10 / 176 * layout->parts;
}

/* With split-K the kernel is not persistent, so each wave starts afresh. */
static void time_layout(const GemmProblem *problem, GemmLayout *layout) {
  const KernelCosts dense = at_16_bits(gemm_costs.wgmma_fp8);
  const KernelCosts *costs = has_16_bit_weights(problem->args) ? &dense
                             : has_8_bit_x(problem->args)      ? &gemm_costs.wgmma_fp8
                                                               : &gemm_costs.wgmma_packed;
  const int steps = K_BLOCK / k_block_of(problem->args);
  layout->stages = pipeline_stages(problem, layout);
  const Pace pace = {.costs = costs,
                     .resident_blocks = blocks_at_once(problem, layout),
                     .fills_sm = layout->row->blocks_per_sm == 1,
                     .least_step = (float)steps * gemm_costs.refill / (float)layout->stages};
  const Estimate whole = estimate_time(problem, layout, &pace);
  layout->nanoseconds =
      layout->parts == 1
          ? whole.nanoseconds
          : whole.nanoseconds + costs->split + gemm_costs.part_in_cluster * whole.results +
                (whole.waves - 1) * (costs->start + costs->split - gemm_costs.launch);
}

/* The kernel is persistent if each block stores whole results from a buffer of its own. Pairing
 * blocks saves power, not cycles: an H100 under sustained load is 3 to 9% faster for it. But 8-bit
 * tiles of 128 tokens are too quick to wait for each other. */
static int count_blocks(const GemmProblem *problem, GemmLayout *layout) {
  const int tiles = layout->token_tiles * layout->channel_tiles;
  if (layout->parts > 1 || !problem->has_aligned_y || is_fused(problem->args))
    return tiles;
  const int resident = blocks_at_once(problem, layout), pairs = divide_up(layout->channel_tiles, 2);
  layout->paired =
      problem->most_cluster > 1 &&
      properties_of(layout->row)->tile_m.max >= LEAST_PAIRED_TILE + has_8_bit_x(problem->args) &&
      layout->token_tiles > 2 && resident > 1 &&
      divide_up((int64_t)layout->token_tiles * pairs, resident / 2) <= divide_up(tiles, resident);
  if (layout->paired)
    layout->channel_tiles = pairs;
  return (int)smaller((int64_t)layout->token_tiles * layout->channel_tiles,
                      resident >> layout->paired);
}

static void shape_launch(const GemmProblem *problem, GemmLayout *layout, Launch *launch) {
  const uint32_t blocks = (uint32_t)count_blocks(problem, layout);
  const uint32_t cluster = layout->paired ? 2 : (uint32_t)layout->parts;
  *launch =
      (Launch){layout->row, .grid = {blocks, cluster, 1}, .threads = (uint32_t)layout->row->threads,
               .cluster = cluster > 1 ? cluster : 0};
}

/* Its boxes are 128 bytes wide. L2 fetches a K block's width; more cost short e4m3 calls up to 5%.
 */
static cubinet_status map_matrix(TensorMap *map, MatrixParams matrix, int rows, int columns,
                                 int element_bytes, int box_rows) {
  const uint64_t extents[] = {(uint64_t)columns, (uint64_t)rows},
                 strides[] = {(uint64_t)matrix.stride};
  const uint32_t box[] = {element_bytes == 1 ? 128 : 64, (uint32_t)box_rows}, steps[] = {1, 1};
  return DRIVER_CALL(cuTensorMapEncodeTiled, (DriverTensorMap *)map,
                     element_bytes == 1 ? DRIVER_TENSOR_MAP_DATA_TYPE_UINT8
                                        : DRIVER_TENSOR_MAP_DATA_TYPE_UINT16,
                     2, (void *)matrix.data, extents, strides, box, steps,
                     DRIVER_TENSOR_MAP_INTERLEAVE_NONE, DRIVER_TENSOR_MAP_SWIZZLE_128B,
                     element_bytes == 1 ? DRIVER_TENSOR_MAP_L2_PROMOTION_L2_128B
                                        : DRIVER_TENSOR_MAP_L2_PROMOTION_L2_256B,
                     DRIVER_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static cubinet_status map_matrices(const KernelRow *row, GemmParams *gemm) {
  Sm90GemmParams *params = (Sm90GemmParams *)gemm;
  const int tokens = properties_of(row)->tile_m.max, channels = properties_of(row)->tile_n.max;
  TRY(map_matrix(&params->x, gemm->x, gemm->m, gemm->k, x_bytes(row), gemm->box_tokens));
  if (properties_of(row)->weight.max == CUBINET_E4M3)
    TRY(map_matrix(&params->w, gemm->w, gemm->n, gemm->k, 1, BOX_ROWS_OF(channels)));
  else if (multiplies_weights_in_place(row))
    TRY(map_matrix(&params->w, gemm->w, gemm->n, gemm->k, x_bytes(row), DENSE_BOX_ROWS));
  if (!STORES_IN_BOXES(multiplies_fp8(row), tokens, channels) || gemm->parts.value > 1 ||
      !gemm->out.is_aligned)
    return CUBINET_OK;
  return map_matrix(&params->y, (MatrixParams){gemm->out.y, gemm->out.stride}, gemm->m, gemm->n, 2,
                    BOX_ROWS);
}

const GemmBackend gemm_sm90 = {
    .sm = 90, .time = time_layout, .shape_launch = shape_launch, .bind = map_matrices};

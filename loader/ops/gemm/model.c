/* A call has a start, a body and an end. Its body waits for the slowest of five things: memory, L2,
 * an SM's arithmetic, an SM's loads, and the chain of steps along K. Their fourth powers are added,
 * since two that are nearly as slow hold each other up.
 *
 * The constants are in ns, fitted to timings of many layouts of random shapes on an H100, so as to
 * rank the fast ones rightly. Other GPUs are taken to differ only by their number of SMs. */
#include "ops/gemm/model.h"

#include "ops/shared/matrix.h"

typedef struct Costs {
  float start;
  float step;    /* along K, of a warp or a block */
  float channel; /* to widen one unit of it */
  float product; /* of a token and a channel, over one unit */
  float w_byte;  /* into an SM */
  float x_byte;
  float result; /* of a tile */
  float split;  /* of K, at all */
  float token;  /* for the tensor cores to read one unit of it from shared memory */
} Costs;

/* By method, for packed weights and for e4m3. */
static const Costs method_costs[][2] = {
    [METHOD_GEMV] = {{1870, 1340, 1.08F, 0.020F, 0.014F, 0.008F, 1.0F, 1430}},
    [METHOD_NARROW] = {{1150, 860, 1.34F, 0.015F, 0.010F, 0.006F, 5.3F, 1570},
                       {1440, 1140, 1.45F, 0.020F, 0.0137F, 0.038F, 3.35F, 1570}},
    [METHOD_TILED] = {{5250, 880, 2.04F, 0.064F, 0.006F, 0.006F, 0.22F, 550},
                      {2400, 810, 0.82F, 0.094F, 0.006F, 0.006F, 0.27F, 1000}},
    [METHOD_HOPPER] = {{3900, 120, 2.12F, 0.0201F, 0.0048F, 0.0151F, 0.125F, 62},
                       {2848, 74, 0.21F, 0.0126F, 0.0121F, 0.0047F, 0.0966F, 817, 0.99F}}};

/* Bytes a ns, for each SM. */
static const float memory_rate = 25.3F, l2_rate = 151;

static const float launch_time = 1000;         /* the part of a start that comes only once */
static const float small_group_factor = 1.11F; /* on widening */
static const float ring_latency = 756;         /* from a stage's release until it is full again */
static const float warp_start = 68;            /* of a narrow kernel */
static const float half_busy_warps = 8.7F;     /* so few leave half of an SM's issue slots idle */
static const float part_in_cluster = 0.193F, part_in_workspace = 0.0012F; /* for each result */

int blocks_at_once(const GemmChoice *choice, const cubinet_device *device) {
  const KernelRow *row = choice->row;
  const int each = choice->warps > 0 ? row->threads / 32 / choice->warps : row->blocks_per_sm;
  if (gemm_method(row) != METHOD_HOPPER || choice->parts <= 2)
    return each * device->sm_count;
  /* A cluster stays within a group of 16 or 18 SMs, and one such group is usually short. */
  return 16 * each / choice->parts * device->sm_count * 10 / 176 * choice->parts;
}

static double fourth_power(double value) {
  return value * value * (value * value);
}

static float weight_bytes(const GemmShape *shape) {
  if (shape->w_dtype == CUBINET_INT8 || shape->w_dtype == CUBINET_E4M3)
    return 1;
  return 0.5F + (is_fp4(shape->w_dtype) ? 1.0F : 2.0F) / (float)shape->group_size;
}

/* The steps that follow one another in a block. */
static float chain_length(const GemmShape *shape, const GemmChoice *choice, int units) {
  if (choice->warps == 0)
    return (float)units;
  const int own = divide_up(units, choice->warps),
            stages = choice->row->properties[GEMM_STAGES].max;
  const bool streams = gemm_method(choice->row) == METHOD_NARROW && shape->w_dtype != CUBINET_E4M3;
  return streams ? (float)own / (float)stages : (float)divide_up(own, stages);
}

/* By a mean block. Narrow kernels load only those that exist. */
static float loaded_tokens(const GemmShape *shape, const GemmChoice *choice) {
  return choice->warps > 0 ? (float)shape->m / (float)choice->token_tiles
                           : (float)smaller(shape->m, choice->row->properties[GEMM_TILE_M].max);
}

/* How the blocks fall on the SMs. */
typedef struct Spread {
  float blocks;
  float waves;
  float per_sm;     /* of the busiest */
  float efficiency; /* of its arithmetic */
} Spread;

static Spread spread_blocks(const GemmChoice *choice, const cubinet_device *device) {
  const int64_t blocks = (int64_t)choice->token_tiles * choice->channel_tiles * choice->parts;
  const int resident = blocks_at_once(choice, device),
            waves = divide_up(blocks, resident > 0 ? resident : 1);
  const bool fills_sm =
      gemm_method(choice->row) == METHOD_HOPPER && choice->row->blocks_per_sm == 1;
  const int per_sm = fills_sm ? waves : divide_up(blocks, device->sm_count);
  const float warps = (float)(smaller(per_sm, resident / device->sm_count) * choice->warps);
  return (Spread){(float)blocks, (float)waves, (float)per_sm,
                  choice->warps > 0 ? warps / (warps + half_busy_warps) : 1};
}

static float body_time(const GemmShape *shape, const GemmChoice *choice,
                       const cubinet_device *device, const Costs *costs, const Spread *spread) {
  const int tile_m = choice->row->properties[GEMM_TILE_M].max,
            units = divide_up(divide_up(shape->k, UNIT_DEPTH), choice->parts);
  const float channels = (float)choice->row->properties[GEMM_TILE_N].max,
              tokens = loaded_tokens(shape, choice);
  const float m = (float)shape->m, n = (float)shape->n, sms = (float)device->sm_count;
  const float x_bytes = shape->x_dtype == CUBINET_E4M3 ? 1 : 2, w_bytes = weight_bytes(shape);
  const float w_unit = channels * UNIT_DEPTH * w_bytes, x_row = UNIT_DEPTH * x_bytes;

  const float memory =
      ((n * w_bytes + m * x_bytes) * (float)shape->k + 2 * m * n) / (memory_rate * sms);
  const float l2 = choice->warps > 0 ? 0
                                     : spread->blocks * (float)units * (w_unit + tokens * x_row) /
                                           (l2_rate * sms);
  const int multiplied = gemm_method(choice->row) == METHOD_GEMV ? (units + 3) & -4 : units;
  const float channel = costs->channel * (shape->group_size < UNIT_DEPTH ? small_group_factor : 1) +
                        costs->product * (float)tile_m;
  const float arithmetic =
      spread->per_sm *
      ((float)multiplied * channels * channel / spread->efficiency +
       (float)units * (float)tile_m * costs->token + warp_start * (float)choice->warps);
  /* Blocks that load e4m3 straight into registers find some of each other's x in L1. */
  const float sharers =
      choice->warps > 0 && shape->w_dtype == CUBINET_E4M3 ? __builtin_sqrtf(spread->per_sm) : 1;
  const float x_rows = tokens / sharers;
  const float loads =
      spread->per_sm * (float)units * (w_unit * costs->w_byte + x_rows * x_row * costs->x_byte);
  const float refill =
      gemm_method(choice->row) == METHOD_HOPPER ? ring_latency / (float)choice->stages : 0;
  const float chain = spread->waves * chain_length(shape, choice, units) *
                      (refill > costs->step ? refill : costs->step);
  return (float)__builtin_sqrt(__builtin_sqrt(fourth_power(memory) + fourth_power(l2) +
                                              fourth_power(arithmetic) + fourth_power(loads) +
                                              fourth_power(chain)));
}

float model_nanoseconds(const GemmShape *shape, const GemmChoice *choice,
                        const cubinet_device *device) {
  const cubinet_property *properties = choice->row->properties;
  const int method = gemm_method(choice->row);
  const Costs *costs = &method_costs[method][shape->w_dtype == CUBINET_E4M3];
  const Spread spread = spread_blocks(choice, device);
  const float results =
      spread.waves * loaded_tokens(shape, choice) * (float)properties[GEMM_TILE_N].max;
  const float whole =
      costs->start + body_time(shape, choice, device, costs, &spread) + results * costs->result;
  if (choice->parts == 1)
    return whole;
  if (method != METHOD_HOPPER)
    return whole + costs->split +
           part_in_workspace * (float)shape->m * (float)shape->n * (float)choice->parts;
  /* Clusters do not stay resident, so each wave starts afresh. */
  return whole + costs->split + part_in_cluster * results +
         (spread.waves - 1) * (costs->start + costs->split - launch_time);
}

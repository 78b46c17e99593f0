/* A call has a start, a body and an end. Its body waits for the slowest of five things: memory, L2,
 * an SM's arithmetic, an SM's loads, and the chain of steps along K. Their fourth powers are added,
 * since two that are nearly as slow hold each other up.
 *
 * The numbers are fitted to timings of many layouts of random shapes, so as to rank the fast ones
 * rightly. Other GPUs are taken to differ only by their number of SMs. */
#include "ops/gemm/model.h"

static double fourth_power(double value) {
  return value * value * (value * value);
}

static float weight_bytes(const GemmProblem *problem) {
  const cubinet_dtype dtype = problem->args->w_dtype;
  const float scale_bytes = is_block_scaled(dtype) ? 1.0F : dtype == CUBINET_INT4 ? 2.0F : 0.0F;
  return (float)dtype_bits(dtype) / 8 + scale_bytes / (float)problem->group_size;
}

/* The steps that follow one another in a block. */
static float chain_length(const cubinet_gemm_args *args, const GemmLayout *layout, int k_blocks) {
  if (layout->warps == 0)
    return (float)k_blocks;
  const GemmProperties *kernel = properties_of(layout->row);
  const int own = divide_up(k_blocks, layout->warps), stages = kernel->stages.max;
  return is_packed(args) ? (float)own / (float)stages : (float)divide_up(own, stages);
}

/* How the blocks fall on the SMs. */
typedef struct Spread {
  float blocks;
  float waves;
  float per_sm;     /* of the busiest */
  float efficiency; /* of its arithmetic */
  float tokens;     /* that a mean block loads; narrow kernels load only those that exist */
} Spread;

static Spread spread_blocks(const GemmProblem *problem, const GemmLayout *layout,
                            const Pace *pace) {
  const int64_t blocks = (int64_t)layout->token_tiles * layout->channel_tiles * layout->parts *
                         batch_of(problem->args);
  const int resident = pace->resident_blocks,
            waves = divide_up(blocks, resident > 0 ? resident : 1);
  const int per_sm = pace->fills_sm ? waves : divide_up(blocks, problem->sm_count),
            m = problem->args->m;
  const float warps = (float)(smaller(per_sm, resident / problem->sm_count) * layout->warps);
  return (Spread){(float)blocks, (float)waves, (float)per_sm,
                  layout->warps > 0 ? warps / (warps + gemm_costs.half_busy_warps) : 1,
                  layout->warps > 0 ? (float)m / (float)layout->token_tiles
                                    : (float)smaller(m, properties_of(layout->row)->tile_m.max)};
}

static float body_time(const GemmProblem *problem, const GemmLayout *layout, const Pace *pace,
                       const Spread *spread) {
  const cubinet_gemm_args *args = problem->args;
  const GemmProperties *kernel = properties_of(layout->row);
  const KernelCosts *costs = pace->costs;
  const int tile_m = layout->width,
            k_blocks = divide_up(divide_up(problem->k, K_BLOCK), layout->parts);
  const float channels = (float)kernel->tile_n.max, tokens = spread->tokens;
  const float m = (float)args->m, n = (float)(problem->n * problem->sides),
              sms = (float)problem->sm_count;
  const float x_bytes = (float)dtype_bits(kernel->act_dtype.max) / 8,
              w_bytes = weight_bytes(problem);
  const float w_block = channels * K_BLOCK * w_bytes, x_row = K_BLOCK * x_bytes;

  const float streaming =
      kernel->method.max == METHOD_WGMMA || problem->is_grouped ? 1 : gemm_costs.without_tma;
  const float memory = streaming * (float)batch_of(args) *
                       ((n * w_bytes + m * x_bytes) * (float)problem->k + 2 * m * n) /
                       (gemm_costs.memory_rate * sms);
  const float l2 = layout->warps > 0 ? 0
                                     : spread->blocks * (float)k_blocks *
                                           (w_block + tokens * x_row) / (gemm_costs.l2_rate * sms);
  const float channel =
      costs->channel * (problem->group_size < K_BLOCK ? gemm_costs.small_group_factor : 1) +
      costs->product * (float)tile_m;
  const float arithmetic =
      spread->per_sm * ((float)k_blocks * channels * channel / spread->efficiency +
                        (float)k_blocks * (float)tile_m * costs->token +
                        gemm_costs.warp_start * (float)layout->warps);
  /* Blocks that load unpacked weights straight into registers find some of each other's x in L1. */
  const float sharers = layout->warps > 0 && !is_packed(args) ? __builtin_sqrtf(spread->per_sm) : 1;
  const float loads = spread->per_sm * (float)k_blocks *
                      (w_block * costs->w_byte + tokens / sharers * x_row * costs->x_byte);
  const float chain = spread->waves * chain_length(args, layout, k_blocks) *
                      (pace->least_step > costs->step ? pace->least_step : costs->step);
  return (float)__builtin_sqrt(__builtin_sqrt(fourth_power(memory) + fourth_power(l2) +
                                              fourth_power(arithmetic) + fourth_power(loads) +
                                              fourth_power(chain)));
}

Estimate estimate_time(const GemmProblem *problem, const GemmLayout *layout, const Pace *pace) {
  const Spread spread = spread_blocks(problem, layout, pace);
  const float results =
      spread.waves * spread.tokens * (float)properties_of(layout->row)->tile_n.max;
  return (Estimate){pace->costs->start + body_time(problem, layout, pace, &spread) +
                        results * pace->costs->result,
                    spread.waves, results};
}

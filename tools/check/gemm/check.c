/* The cases that every GEMM entry must pass. */
#include "check/gemm/check.h"

#include "check/nonlinearity.h"
#include "gemm/params.h"

int any_value(const cubinet_kernel *kernel, const char *name, Random *random) {
  const cubinet_property *property = find_property(kernel, name);
  return property->min + random_below(random, property->max - property->min + 1);
}

void draw_weights(GemmSpec *spec, int turn, Random *random) {
  static const int group_sizes[] = {128, 32, 0, 64, 16, 256, 192, 96, 48},
                   scale_bits[] = {0, 0, -16, 32};
  if (has_16_bit_weights(spec))
    return;
  if (spec->x_dtype == CUBINET_INT8) {
    spec->w_scales = turn % 3 != 2 ? OF_ROWS : OF_TENSOR;
    spec->x_scales = one_in(random, 4) ? OF_TENSOR : OF_ROWS;
    spec->x_zero_points = turn % 4 != 3;
  } else if (spec->w_dtype == CUBINET_E4M3) {
    spec->w_scales = (Fp8Scales)(turn % 4);
    spec->x_scales = (Fp8Scales)random_below(random, 4);
  } else if (spec->w_dtype >= CUBINET_NVFP4) {
    spec->scale_layout = turn % 3;
    spec->global =
        spec->w_dtype == CUBINET_NVFP4 ? (GlobalScale)random_below(random, 3) : NO_GLOBAL;
    spec->global_of_rows = spec->global != NO_GLOBAL && one_in(random, 2);
  } else {
    spec->layout = turn % 5 == CUBINET_LAYOUT_AWQ && spec->w_dtype == CUBINET_INT8 ? 0 : turn % 5;
    spec->group_size = group_sizes[turn % COUNT(group_sizes)];
    spec->zeros = turn % 3 != 2;
    spec->scale_bits = scale_bits[random_below(random, COUNT(scale_bits))];
  }
}

static void draw_options(GemmSpec *spec, Random *random) {
  const int units = (spec->k + K_BLOCK - 1) / K_BLOCK;
  spec->bias = one_in(random, 2);
  spec->overlaps = one_in(random, 2);
  spec->alpha = one_in(random, 2) ? 0 : 0.7F;
  spec->activation = spec->n > 250 ? random_below(random, 3) : 0;
  spec->y_gap = one_in(random, 2) ? 0 : one_in(random, 3) ? 3 : 8;
  spec->x_gap = one_in(random, 2) ? 0 : 32;
  spec->sm_budget = one_in(random, 4) ? 1 + random_below(random, 40) : 0;
  spec->k_parts =
      random_below(random, 1 + (units < MOST_CLUSTER_BLOCKS ? units : MOST_CLUSTER_BLOCKS));
  if (spec->w_dtype == CUBINET_E4M3 || has_dense_weights(spec)) {
    spec->w_gap = one_in(random, 2) ? 0 : 16;
    return;
  }
  spec->input_scales = one_in(random, 4) && spec->x_dtype != CUBINET_NVFP4;
  spec->shuffled = spec->w_dtype < CUBINET_NVFP4 && one_in(random, 4);
  if (spec->w_dtype == CUBINET_NVFP4 && spec->k % 16 == 0 && one_in(random, 2))
    spec->x_dtype = CUBINET_NVFP4;
}

/* The channels of gated weights come in multiples of this. */
static int gated_multiple(const GemmSpec *spec) {
  if (spec->w_dtype == CUBINET_E4M3)
    return spec->w_scales < OF_ROWS ? 2 * FP8_BLOCK : 2;
  return has_dense_weights(spec) ? 2 : 2 * PANEL_CHANNELS;
}

/* A residual in y needs gaps of NaN, which a large matrix does not have. */
static void draw_fusion(GemmSpec *spec, Gating gating, bool may_batch, Random *random) {
  spec->gating = gating == IN_PAIRS && !has_dense_weights(spec) ? IN_HALVES : gating;
  if (gating != NOT_GATED)
    spec->n = (spec->n + gated_multiple(spec) - 1) & -gated_multiple(spec);
  const Curve curve =
      draw_curve(spec->n > 250 ? random_below(random, 90) : 0, spec->gating != NOT_GATED, random);
  spec->activation = curve.kind;
  spec->gate_limit = curve.gate_limit;
  spec->up_limit = curve.up_limit;
  spec->residual = (Residual)random_below(random, 3);
  spec->fp32_out = spec->residual != RESIDUAL_IN_Y && one_in(random, 3);
  if (spec->residual == RESIDUAL_IN_Y && spec->m * spec->n > 400000)
    spec->y_gap = 0;
  if (may_batch && spec->residual == NO_RESIDUAL && spec->k_parts <= 1) {
    spec->batch = 1 + random_below(random, 3);
    spec->rows_inside = one_in(random, 2);
  }
}

/* The columns that share a scale in a K block of packed integers, as the table counts them. */
static int columns_of_scale(const GemmSpec *spec) {
  const int bits =
      spec->groups > 0 || spec->group_size < spec->k ? spec->group_size | K_BLOCK : K_BLOCK;
  return bits & -bits;
}

static bool serves_groups(const cubinet_kernel *kernel, const GemmSpec *spec) {
  return property_accepts(find_property(kernel, "group_size"), columns_of_scale(spec));
}

void fit_groups(GemmSpec *spec, const cubinet_kernel *kernel, int turn) {
  const int most = find_property(kernel, "group_size")->max;
  if (serves_groups(kernel, spec))
    return;
  spec->group_size = most + (most < K_BLOCK ? turn % 2 * 32 : 0);
  if (most < K_BLOCK && spec->k <= spec->group_size)
    spec->k += spec->group_size;
}

/* Below, at and above the edges of a tile and of a K block; then several tiles for each of a few
 * blocks, which may be paired. The shapes after that would be too slow to simulate. */
void check_gemm(int index, Random *random, Verdict *verdict) {
  enum { PERSISTENT = 10, FEW };
  const cubinet_kernel kernel = kernel_at(index);
  const int tokens = find_property(&kernel, "tile_m")->max,
            channels = find_property(&kernel, "tile_n")->max;
  const int k_step = find_property(&kernel, "k")->multiple;
  const int most_m = find_property(&kernel, "m")->max, wide = channels < 64 ? 128 : channels;
  const struct {
    int m, n, k;
  } shapes[] = {{1, 464, 232},
                {tokens, wide, 128},
                {tokens - 1, wide + 8, 136},
                {tokens + 1, wide - 1, 120},
                {3, 72, 2320},
                {tokens, 9, 8},
                {2, 2 * wide + 17, 656},
                {5, 13, 1088},
                {tokens / 2 + 1, 80, 384},
                {1, 2200, 64},
                {3 * tokens + 4, 4 * wide - 8, 656},
                {1, 64, 10944},
                {tokens, 4104, 4224},
                {2 * tokens + 3, 1000, 2080},
                {tokens - tokens / 4, 70000, 272},
                {2502, 4360, 528},
                {3 * tokens + 5, 4 * wide - 8, 1296},
                {4500, 2120, 1168}};
  for (int i = 0; i < (gpu.is_slow ? FEW : 2 * COUNT(shapes)); ++i) {
    const int turn = i % COUNT(shapes);
    GemmSpec spec = {.dtype = any_value(&kernel, "dtype", random),
                     .x_dtype = find_property(&kernel, "act_dtype")->max,
                     .w_dtype = any_value(&kernel, "weight", random),
                     .m = shapes[turn].m < most_m ? shapes[turn].m : most_m,
                     .n = shapes[turn].n,
                     .k = (shapes[turn].k + k_step - 1) & -k_step,
                     .kernel_name = kernel.name};
    draw_weights(&spec, i, random);
    draw_options(&spec, random);
    fit_groups(&spec, &kernel, turn);
    spec.sm_budget = turn == PERSISTENT ? 4 : spec.sm_budget;
    if (turn == PERSISTENT && spec.x_dtype == CUBINET_E4M3)
      spec.x_scales = OF_BLOCKS_TRANSPOSED; /* which TMA loads */
    if (i >= COUNT(shapes) || turn == PERSISTENT) {
      spec.k_parts = 1;
      spec.y_gap &= 8;
    }
    if (spec.k % 16 != 0 && !property_accepts(find_property(&kernel, "row_alignment"), 8))
      spec.x_gap = spec.w_gap = 8;
    run_gemm_case(&spec, random, verdict);
    if (gpu.is_slow && turn % 2 == 1)
      continue;
    draw_fusion(&spec,
                property_accepts(find_property(&kernel, "sides"), 2) ? (Gating)(i % 3) : NOT_GATED,
                has_16_bit_weights(&spec) && kernel.features & CUBINET_KERNEL_PORTABLE, random);
    run_gemm_case(&spec, random, verdict);
  }
}

void run_with_helper(int index, GemmSpec spec, Random *random, Verdict *verdict) {
  const cubinet_kernel helper = kernel_at(index);
  const bool packs = strcmp(helper.op, "pack") == 0;
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    if (strcmp(kernel.role, helper.op) == 0 && strcmp(kernel.target, helper.target) == 0 &&
        kernel.features & CUBINET_KERNEL_PORTABLE &&
        property_accepts(find_property(&kernel, "weight"), spec.w_dtype) &&
        property_accepts(find_property(&kernel, "dtype"), spec.dtype) &&
        (packs || (property_accepts(find_property(&kernel, "m"), spec.m) &&
                   find_property(&kernel, "act_dtype")->max ==
                       (spec.x_dtype == CUBINET_INT8 ? CUBINET_INT8 : spec.dtype) &&
                   serves_groups(&kernel, &spec))))
      *(packs ? &spec.pack_kernel_name : &spec.kernel_name) = kernel.name;
  }
  run_gemm_case(&spec, random, verdict);
}

/* The longest row that fits, one that leaves threads idle, and uneven groups. */
void check_permute(int index, Random *random, Verdict *verdict) {
  for (int turn = 0; turn < 8; ++turn) {
    GemmSpec spec = {turn % 2 ? CUBINET_FP16 : CUBINET_BF16,
                     0,
                     CUBINET_INT4,
                     turn % 4 < 2 ? 13 : 40,
                     16,
                     turn == 0  ? 32768
                     : turn < 4 ? 1152
                                : 1024,
                     .input_scales = turn % 3 == 1,
                     .x_gap = 8 * turn,
                     .shuffled = turn < 4};
    draw_weights(&spec, turn, random);
    if (turn >= 4) {
      spec.group_size = 16;
      spec.groups = 7;
    }
    run_with_helper(index, spec, random, verdict);
  }
}

void check_prepare(int index, Random *random, Verdict *verdict) {
  for (int turn = 0; turn < 12; ++turn) {
    GemmSpec spec = {turn % 2 ? CUBINET_FP16 : CUBINET_BF16,
                     .m = turn >= 6 && turn % 3 != 1 ? 11
                          : turn % 4                 ? 19
                                                     : 131,
                     .n = 64,
                     .k = 208,
                     .input_scales = turn % 3 != 0,
                     .x_gap = 8 * turn};
    spec.w_dtype = turn < 6 ? CUBINET_NVFP4 : CUBINET_INT8;
    spec.x_dtype = turn < 6 ? CUBINET_NVFP4 : 0;
    spec.shuffled = turn >= 6 && turn % 3 != 1;
    draw_weights(&spec, turn, random);
    run_with_helper(index, spec, random, verdict);
  }
  /* Padded weights, with whichever kernel the library chooses. */
  for (int turn = 0; turn < 15; ++turn) {
    static const cubinet_dtype formats[] = {CUBINET_INT4, CUBINET_INT8, CUBINET_INT4,
                                            CUBINET_NVFP4};
    GemmSpec spec = {turn % 2 ? CUBINET_FP16 : CUBINET_BF16,
                     0,
                     formats[turn % 4],
                     turn % 3 ? 1 + turn : 90,
                     72,
                     250 + turn,
                     .input_scales = turn % 5 == 1,
                     .x_gap = turn == 6 || turn == 14 ? 8 : turn % 3};
    draw_weights(&spec, turn, random);
    spec.groups = spec.group_size > 0 && turn % 3 != 1 ? 7 : 0;
    run_gemm_case(&spec, random, verdict);
  }
}

void check_combine_parts(int index, Random *random, Verdict *verdict) {
  for (int parts = 2; parts <= MOST_CLUSTER_BLOCKS; ++parts)
    run_with_helper(index,
                    (GemmSpec){parts % 2 ? CUBINET_FP16 : CUBINET_BF16, 0, CUBINET_INT4, parts,
                               512 + parts, 1024, .bias = true, .activation = parts % 3,
                               .k_parts = parts},
                    random, verdict);
  for (int turn = 0; turn < 3 * (MOST_CLUSTER_BLOCKS - 1); ++turn) {
    const cubinet_dtype dtype = turn % 2 ? CUBINET_FP16 : CUBINET_BF16;
    const int parts = 2 + turn / 3;
    GemmSpec spec = {
        dtype, 0, dtype, parts, 512 + 4 * turn + turn % 2, 1024, .bias = true, .k_parts = parts};
    if (turn % 4 == 3)
      spec.w_dtype = spec.x_dtype = CUBINET_INT8;
    else if (turn % 4 == 1)
      spec.w_dtype = CUBINET_NVFP4;
    draw_weights(&spec, turn / 4, random);
    draw_fusion(&spec, (Gating)(turn % 3), false, random);
    run_with_helper(index, spec, random, verdict);
  }
}

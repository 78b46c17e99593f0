/* The cases that every kernel of the grouped GEMM must pass. */
#include <stdlib.h>

#include "check/busy.h"
#include "check/experts/matrix.h"
#include "check/formats.h"

typedef struct GroupedCase {
  cubinet_grouped_gemm_args args;
  ExpertMatrix w;
  int rows;     /* of all experts */
  int *experts; /* of each row, or -1 */
  Buffer groups, x, x_scales, y, workspace;
} GroupedCase;

/* None, or below, at or above the edge of a tile. */
static int draw_count(int expert, int experts, int tile, Random *random) {
  const int counts[] = {tile + 1, 0, tile, 1, tile - 1, 2 * tile + 3};
  return experts > COUNT(counts) ? one_in(random, experts / 8 + 1) * (1 + random_below(random, 9))
                                 : counts[expert];
}

/* The rows of the experts, in the layout of the grouping. Padding has wild numbers. */
static void assign_rows(GroupedCase *test, int tile, Random *random) {
  cubinet_grouped_gemm_args *args = &test->args;
  const bool is_masked = args->grouping == CUBINET_GROUPING_MASKED;
  const int room = args->experts > 6 ? 9 : 2 * tile + 3,
            unit = args->grouping != CUBINET_GROUPING_ENDS ? 4
                   : args->alignment != 0                  ? args->alignment
                                                           : 128;
  int *numbers = allocate((size_t)args->experts, sizeof *numbers), end = 0;
  test->experts = allocate((size_t)args->experts + 1, sizeof(int) * (size_t)(room + unit));
  memset(test->experts, -1, ((size_t)args->experts + 1) * sizeof(int) * (size_t)(room + unit));
  for (int expert = 0; expert < args->experts; ++expert) {
    const int count = draw_count(expert, args->experts, tile, random);
    end = is_masked ? expert * room : (end + unit - 1) / unit * unit;
    for (int i = 0; i < count; ++i)
      test->experts[end++] = expert;
    numbers[expert] = !is_masked ? end : count == room ? INT32_MAX : count == 0 ? -5 : count;
  }
  args->m = is_masked ? room : end + 2;
  test->rows = is_masked ? room * args->experts : args->m;
  const bool by_row = args->grouping == CUBINET_GROUPING_ROW_EXPERTS;
  for (int row = 0; row < test->rows && by_row && args->experts % 2 == 1; ++row) {
    const int other = random_below(random, row + 1), expert = test->experts[row];
    test->experts[row] = test->experts[other];
    test->experts[other] = expert;
  }
  test->groups = create_input(sizeof(int) * (size_t)(by_row ? test->rows : args->experts));
  memcpy(test->groups.host, by_row ? test->experts : numbers, test->groups.bytes);
  for (int row = 0; row < test->rows && by_row; row += 2)
    ((int *)test->groups.host)[row] = test->experts[row] < 0 ? args->experts : test->experts[row];
  upload(&test->groups);
  free(numbers);
}

/* Rows that have no expert hold NaN. Scales lie along the rows, as DeepEP's do. */
static void create_activations(GroupedCase *test, Random *random) {
  cubinet_grouped_gemm_args *args = &test->args;
  const bool is_e4m3 = args->x_dtype == CUBINET_E4M3;
  const size_t row_bytes = (size_t)args->x_stride * (is_e4m3 ? 1 : 2),
               blocks = (size_t)(args->k + 127) / 128;
  Palette palette;
  mix_palette(&palette, args->x_dtype, is_e4m3 ? 100 : 1, random);
  test->x = create_input((size_t)test->rows * row_bytes);
  for (int row = 0; row < test->rows; ++row)
    if (test->experts[row] >= 0)
      paint(&test->x, &palette, (size_t)(row * args->x_stride), (size_t)args->k, random);
  upload(&test->x);
  if (!is_e4m3)
    return;
  test->x_scales = create_floats((size_t)test->rows * blocks, 0.003, 0.02, random);
  args->x_scales = (cubinet_block_scales){device_pointer(&test->x_scales, 0), 1, args->m};
  args->x_scales_expert_stride =
      args->grouping == CUBINET_GROUPING_MASKED ? args->m * (int64_t)blocks : 0;
}

static void verify(const GroupedCase *test, Verdict *verdict) {
  const cubinet_grouped_gemm_args *args = &test->args;
  const size_t n = (size_t)args->n, k = (size_t)args->k, m = (size_t)args->m;
  double *x = allocate((size_t)test->rows * k, sizeof *x);
  for (size_t row = 0; row < (size_t)test->rows; ++row) {
    read_values(&test->x, args->x_dtype, row * (size_t)args->x_stride, k, x + row * k);
    for (size_t i = 0; i < k; ++i)
      x[row * k + i] *=
          float_at(&test->x_scales,
                   row / m * (size_t)args->x_scales_expert_stride + i / 128 * m + row % m, 1);
  }
  double *right = apply_experts(&test->w, test->experts, test->rows, x);
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  if (!download(&test->y) || !guards_are_intact(&test->workspace))
    fail(verdict, "guard bytes were overwritten");
  for (size_t row = 0; row < (size_t)test->rows; ++row) {
    const size_t first = row * (size_t)args->y_stride, written = test->experts[row] >= 0 ? n : 0;
    const double error = error_of_row(&test->y, args->dtype, first, right + row * n, (int)written);
    verdict->error = fmax(verdict->error, error);
    if (!(error <= row_tolerance(args->dtype)) ||
        !is_untouched(&test->y, first + written, (size_t)args->y_stride - written))
      fail(verdict,
           "row %zu, of expert %d of %d, is wrong: error %.2g with grouping %d, n %d, k %d", row,
           test->experts[row], args->experts, error, args->grouping, args->n, args->k);
  }
  free(right);
  free(x);
}

static void queue(const void *args, Verdict *verdict) {
  if (cubinet_grouped_gemm(args, gpu.stream) != CUBINET_OK)
    fail(verdict, "%s", cubinet_last_error());
}

static void run(cubinet_grouped_gemm_args shape, GemmSpec spec, int tile, Random *random,
                Verdict *verdict) {
  GroupedCase test = {shape};
  cubinet_grouped_gemm_args *args = &test.args;
  args->size = sizeof *args;
  args->dtype = spec.dtype;
  args->n = spec.n;
  args->k = spec.k;
  args->x_stride = spec.k + 16 * random_below(random, 2);
  args->y_stride = spec.n + (int[]){0, 8, 3}[random_below(random, 3)];
  assign_rows(&test, tile, random);
  create_activations(&test, random);
  test.y = create_output(2 * (size_t)(test.rows * args->y_stride));
  if (create_expert_matrix(&test.w, spec, args->experts, MOST_KINDS, random, verdict)) {
    cubinet_plan plan = {.size = sizeof plan};
    args->w = test.w.weights;
    args->x = device_pointer(&test.x, 0);
    args->y = device_pointer(&test.y, 0);
    args->groups = device_pointer(&test.groups, 0);
    cubinet_grouped_gemm_match(args, &gpu.device, &plan); /* the launch reports a refusal */
    test.workspace = create_scratch(plan.workspace_bytes);
    args->workspace = device_pointer(&test.workspace, 0);
    args->workspace_bytes = plan.workspace_bytes;
    check_when_busy(&(Call){"grouped_gemm", queue, args, &args->flags, {&test.y}}, verdict);
    queue(args, verdict);
    verify(&test, verdict);
  }
  destroy_expert_matrix(&test.w);
  Buffer *buffers[] = {&test.groups, &test.x, &test.x_scales, &test.y, &test.workspace, NULL};
  for (int i = 0; buffers[i] != NULL; ++i)
    destroy_buffer(buffers[i]);
  free(test.experts);
}

static void check_grouped_gemm(int index, Random *random, Verdict *verdict) {
  enum { FEW = 6 };
  static const struct {
    int n, k;
  } shapes[] = {{128, 128}, {136, 272},   {127, 112},  {200, 16},  {129, 656},
                {264, 144}, {1536, 2048}, {2880, 720}, {520, 7168}};
  const cubinet_kernel kernel = kernel_at(index);
  const cubinet_dtype x_dtype = find_property(&kernel, "act_dtype")->max;
  for (int turn = 0; turn < (gpu.is_slow ? FEW : COUNT(shapes)); ++turn)
    run((cubinet_grouped_gemm_args){.x_dtype = x_dtype,
                                    .experts = turn == 0 ? 6 : 3 + turn % 2,
                                    .grouping = turn % 3,
                                    .alignment = turn == 4 ? 24 : 0,
                                    .kernel_name = kernel.name},
        draw_expert_weights(&kernel, shapes[turn].n, shapes[turn].k, turn + random_below(random, 9),
                            random),
        find_property(&kernel, "tile_m")->max, random, verdict);
  if (x_dtype != CUBINET_E4M3)
    check_moe_with(&kernel, random, verdict);
}

/* At and beyond the experts that a warp, and the block, sum at once. */
static void check_schedule(int index, Random *random, Verdict *verdict) {
  static const int counts[] = {1, 128, 129, 1025, 4096};
  (void)index;
  for (int turn = 0; turn < 3 * COUNT(counts); ++turn)
    run((cubinet_grouped_gemm_args){.x_dtype = CUBINET_FP16,
                                    .experts = counts[turn / 3],
                                    .grouping = turn % 3,
                                    .alignment = turn % 3 == CUBINET_GROUPING_ENDS ? 1 + turn : 0},
        (GemmSpec){CUBINET_FP16, 0, CUBINET_FP16, .n = 64, .k = 16}, 8, random, verdict);
}

const Checks grouped_gemm_checks = {
    (const Role[]){{"grouped_gemm", check_grouped_gemm}, {"schedule", check_schedule}, {NULL}}};

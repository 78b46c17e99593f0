#include "check/gemm/case.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check/busy.h"
#include "check/formats.h"

static size_t ceiling(int count, int unit) {
  return (size_t)((count + unit - 1) / unit);
}

static Buffer create_noise(size_t bytes, Random *random) {
  const Buffer noise = create_repeating(bytes);
  for (size_t i = 0; i < noise.period; ++i)
    noise.host[i] = (unsigned char)random_bits(random);
  upload(&noise);
  return noise;
}

/* About `size`; one in `negatives` is negative, and one in 64 zero. A dtype of 0 stands for fp32.
 */
static Buffer create_numbers(cubinet_dtype dtype, size_t count, double size, int negatives,
                             Random *random) {
  const size_t bytes = dtype == 0 ? sizeof(float) : format_bits(dtype) / 8;
  const Buffer numbers = create_repeating(count * bytes);
  for (size_t i = 0; i < numbers.period / bytes; ++i) {
    const double sign = i % 64 == 63 ? 0 : one_in(random, negatives) ? -1 : 1;
    const double value = sign * size * (0.5 + random_fraction(random));
    if (dtype == 0)
      ((float *)numbers.host)[i] = (float)value;
    else
      set_values(&numbers, dtype, i, 1, value);
  }
  upload(&numbers);
  return numbers;
}

static Buffer create_global(GlobalScale global, int count, double size, Random *random) {
  const double stored = global == GLOBAL_DIVIDES ? 1 / size : size;
  return global == NO_GLOBAL ? (Buffer){0}
                             : create_floats((size_t)count, stored, 1.5 * stored, random);
}

static Buffer create_shuffled_groups(int k, int group_size, Random *random) {
  const Buffer buffer = create_input(sizeof(int32_t) * (size_t)k);
  int32_t *groups = (int32_t *)buffer.host;
  for (int i = 0; i < k; ++i) {
    const int other = random_below(random, i + 1);
    groups[i] = groups[other];
    groups[other] = i / group_size;
  }
  upload(&buffer);
  return buffer;
}

/* Later groups are smaller, and the second of several is empty. */
static void create_uneven_groups(GemmCase *test, Random *random) {
  const GemmSpec *spec = &test->spec;
  int *sizes = allocate((size_t)spec->groups, sizeof *sizes);
  test->group_index = create_input(sizeof(int32_t) * (size_t)spec->k);
  test->pack.groups = spec->groups;
  for (int i = 0; i < spec->k; ++i) {
    const int drawn = random_below(random, 1 + random_below(random, spec->groups));
    const int group = drawn == 1 ? 0 : drawn;
    ((int32_t *)test->group_index.host)[i] = group;
    test->pack.padded_k += sizes[group]++ % spec->group_size == 0 ? spec->group_size : 0;
  }
  upload(&test->group_index);
  free(sizes);
}

/* Input scales round x. Were all of a channel's weights far to one side, as no checkpoint's are,
 * its sum would cancel and those roundings would not. */
static Buffer create_zero_points(const GemmSpec *spec, size_t bytes, Random *random) {
  const Buffer points = create_noise(bytes, random);
  for (size_t i = 0; i < points.period && (spec->input_scales || spec->centred); ++i)
    points.host[i] = (unsigned char)(0x66 + (points.host[i] & 0x33));
  upload(&points);
  return points;
}

static void create_integers(GemmCase *test, double size, Random *random) {
  const GemmSpec *spec = &test->spec;
  const int per_word = 32 / (int)format_bits(spec->w_dtype);
  const int group_size = spec->group_size > 0 ? spec->group_size : spec->k;
  const size_t groups = spec->groups > 0 ? (size_t)spec->groups : ceiling(spec->k, group_size),
               across = ceiling(spec->n, per_word);
  const cubinet_dtype other = spec->dtype == CUBINET_FP16 ? CUBINET_BF16 : CUBINET_FP16;
  const cubinet_dtype type = spec->scale_bits == 32 ? 0
                             : spec->scale_bits < 0 ? other
                                                    : spec->dtype;
  test->pack.flags = spec->scale_bits == 32 ? CUBINET_PACK_FP32_SCALES : 0;
  test->pack.scale_dtype = spec->scale_bits < 0 ? other : 0;
  test->codes = create_noise(4 * (spec->layout == CUBINET_LAYOUT_AWQ
                                      ? across * (size_t)spec->k
                                      : (size_t)spec->n * ceiling(spec->k, per_word)),
                             random);
  test->scales =
      create_numbers(type, groups * (size_t)spec->n, size / (per_word == 8 ? 5 : 75), 16, random);
  if (spec->zeros)
    test->zeros = spec->layout == CUBINET_LAYOUT_PLAIN
                      ? create_numbers(type, groups * (size_t)spec->n, size / 2, 2, random)
                      : create_zero_points(spec, 4 * groups * across, random);
  if (spec->groups > 0)
    create_uneven_groups(test, random);
  else if (spec->shuffled)
    test->group_index = create_shuffled_groups(spec->k, group_size, random);
}

static void create_floats_in_blocks(GemmCase *test, double size, Random *random) {
  const GemmSpec *spec = &test->spec;
  const size_t count = scale_count(spec->scale_layout, (size_t)spec->n,
                                   ceiling(spec->k, spec->w_dtype == CUBINET_NVFP4 ? 16 : 32));
  const bool is_fp8 = spec->w_dtype == CUBINET_MXFP8;
  test->codes = is_fp8 ? create_matrix(CUBINET_E4M3, spec->n, spec->k, 0, 100, random)
                       : create_noise((size_t)spec->n * ceiling(spec->k, 2), random);
  if (spec->w_dtype == CUBINET_NVFP4) {
    test->pack.flags = (spec->global == GLOBAL_DIVIDES ? CUBINET_PACK_GLOBAL_DIVIDES : 0U) |
                       (spec->global_of_rows ? CUBINET_PACK_GLOBAL_OF_ROWS : 0U);
    test->w_global =
        create_global(spec->global, spec->global_of_rows ? spec->n : 1, size / 600, random);
    test->scales =
        create_numbers(CUBINET_E4M3, count, spec->global != NO_GLOBAL ? 200 : size / 3, 16, random);
    return;
  }
  test->scales = create_repeating(count);
  for (size_t i = 0; i < test->scales.period; ++i)
    test->scales.host[i] =
        (unsigned char)(127 + ilogb(is_fp8 ? size / 32 : size) - random_below(random, 6));
  upload(&test->scales);
}

static void queue_packing(const void *args, Verdict *verdict) {
  if (cubinet_pack(args, gpu.stream) != CUBINET_OK)
    fail(verdict, "%s", cubinet_last_error());
}

static bool pack_weights(GemmCase *test, double size, Random *random, Verdict *verdict) {
  const GemmSpec *spec = &test->spec;
  cubinet_pack_args *pack = &test->pack;
  *pack = (cubinet_pack_args){.size = sizeof *pack,
                              .dtype = spec->dtype,
                              .w_dtype = spec->w_dtype,
                              .layout = spec->layout,
                              .n = spec->n,
                              .k = spec->k,
                              .group_size = spec->group_size,
                              .scale_layout = spec->scale_layout,
                              .kernel_name = spec->pack_kernel_name};
  (spec->w_dtype >= CUBINET_NVFP4 ? create_floats_in_blocks : create_integers)(test, size, random);
  pack->codes = device_pointer(&test->codes, 0);
  pack->scales = device_pointer(&test->scales, 0);
  pack->zeros = device_pointer(&test->zeros, 0);
  pack->group_index = device_pointer(&test->group_index, 0);
  pack->global_scale = device_pointer(&test->w_global, 0);
  size_t bytes = 0;
  if (cubinet_pack_query(pack, &test->args.w_packing, &bytes) != CUBINET_OK)
    return fail(verdict, "%s", cubinet_last_error());
  test->packed = create_scratch(bytes);
  test->args.w = pack->packed = device_pointer(&test->packed, 0);
  pack->packed_bytes = bytes;
  if (spec->pack_kernel_name != NULL)
    check_when_busy(&(Call){"packing", queue_packing, pack, &pack->flags, {&test->packed}},
                    verdict);
  queue_packing(pack, verdict);
  return verdict->outcome != FAILED;
}

static cubinet_block_scales create_block_scales(Buffer *buffer, Fp8Scales kind, size_t rows, int k,
                                                double size, Random *random) {
  const size_t units = kind < OF_ROWS ? ceiling(k, 128) : 1;
  *buffer = create_floats(kind == OF_TENSOR ? 1 : rows * units, size / 4, 2 * size, random);
  return (cubinet_block_scales){device_pointer(buffer, 0),
                                kind == OF_BLOCKS ? (int64_t)units : kind != OF_TENSOR,
                                kind == OF_BLOCKS_TRANSPOSED ? (int64_t)rows : kind == OF_BLOCKS};
}

/* int8 takes all its values, in the gaps too. */
static Buffer create_bytes(cubinet_dtype dtype, int rows, int k, int gap, Random *random) {
  return dtype == CUBINET_INT8 ? create_noise((size_t)rows * (size_t)(k + gap), random)
                               : create_matrix(dtype, rows, k, gap, 100, random);
}

static void create_zero_points_of_x(GemmCase *test, Random *random) {
  const GemmSpec *spec = &test->spec;
  const size_t count = spec->x_scales == OF_TENSOR ? 1 : (size_t)spec->m;
  test->x_zero_points = create_input(sizeof(int32_t) * count);
  for (size_t i = 0; i < count; ++i)
    ((int32_t *)test->x_zero_points.host)[i] = random_below(random, 256) - 128;
  test->w_sums = create_input(sizeof(int32_t) * (size_t)spec->n);
  for (size_t row = 0; row < (size_t)spec->n; ++row) {
    int32_t sum = 0;
    for (size_t i = 0; i < (size_t)spec->k; ++i)
      sum += (int8_t)
                 test->codes.host[(row * (size_t)(spec->k + spec->w_gap) + i) % test->codes.period];
    ((int32_t *)test->w_sums.host)[row] = sum;
  }
  upload(&test->x_zero_points);
  upload(&test->w_sums);
  test->args.x_zero_points = device_pointer(&test->x_zero_points, 0);
  test->args.w_sums = device_pointer(&test->w_sums, 0);
}

static void create_8_bit_weights(GemmCase *test, double size, Random *random) {
  const GemmSpec *spec = &test->spec;
  test->codes = create_bytes(spec->w_dtype, spec->n, spec->k, spec->w_gap, random);
  test->args.w = device_pointer(&test->codes, 0);
  test->args.w_stride = spec->w_gap > 0 ? spec->k + spec->w_gap : 0;
  test->args.flags |= spec->w_scales == OF_ROWS ? CUBINET_GEMM_ROW_SCALES : 0;
  test->args.w_scales = create_block_scales(&test->scales, spec->w_scales,
                                            ceiling(spec->n, spec->w_scales == OF_ROWS ? 1 : 128),
                                            spec->k, size / 100, random);
}

static void create_16_bit_weights(GemmCase *test, double size, Random *random) {
  const GemmSpec *spec = &test->spec;
  test->codes =
      create_matrix(spec->dtype, products_of(spec) * spec->n, spec->k, spec->w_gap, size, random);
  test->args.w = device_pointer(&test->codes, 0);
  test->args.w_stride = spec->w_gap > 0 ? spec->k + spec->w_gap : 0;
}

/* y starts as NaN, or as the residual that it holds. */
static void reset_y(const GemmCase *test) {
  fill_device(&test->y, POISON);
  if (test->spec.residual == RESIDUAL_IN_Y)
    GPU_CALL(cuMemcpyDtoD_v2, test->y.device, test->residual.device, test->residual.bytes);
}

static void create_output_of(GemmCase *test, Random *random) {
  const GemmSpec *spec = &test->spec;
  cubinet_gemm_args *args = &test->args;
  const int width = width_of_y(spec), pitch = width + spec->y_gap;
  test->y = create_scratch((spec->fp32_out ? 4 : 2) * (size_t)products_of(spec) * (size_t)spec->m *
                           (size_t)pitch);
  args->y = device_pointer(&test->y, 0);
  args->y_stride = spec->y_gap > 0 ? pitch : 0;
  args->flags |= (spec->fp32_out ? CUBINET_GEMM_FP32_OUT : 0U) |
                 (spec->gating != NOT_GATED ? CUBINET_GEMM_GATED : 0U) |
                 (spec->gating == IN_PAIRS ? CUBINET_GEMM_INTERLEAVED : 0U);
  if (spec->residual != NO_RESIDUAL) {
    test->residual = create_matrix(spec->dtype, spec->m, width, spec->y_gap, 1, random);
    args->residual = spec->residual == RESIDUAL_IN_Y ? args->y : device_pointer(&test->residual, 0);
    args->residual_stride = args->y_stride;
    reset_y(test);
  }
  if (spec->batch == 0)
    return;
  const int64_t down = (int64_t)row_of_token(spec, 0, 1),
                across = (int64_t)row_of_token(spec, 1, 0);
  args->batch = spec->batch;
  args->x_stride = down * (spec->k + spec->x_gap);
  args->x_batch_stride = across * (spec->k + spec->x_gap);
  args->w_batch_stride = (int64_t)spec->n * (spec->k + spec->w_gap);
  args->y_stride = down * pitch;
  args->y_batch_stride = across * pitch;
}

static void create_activations(GemmCase *test, Random *random) {
  const GemmSpec *spec = &test->spec;
  cubinet_gemm_args *args = &test->args;
  if (spec->x_dtype == CUBINET_NVFP4) {
    test->x = create_noise((size_t)spec->m * (size_t)(spec->k + spec->x_gap) / 2, random);
    test->x_scales = create_numbers(
        CUBINET_E4M3, scale_count(spec->scale_layout, (size_t)spec->m, (size_t)spec->k / 16),
        spec->global != NO_GLOBAL ? 200 : 0.3, 16, random);
    test->x_global = create_global(spec->global, 1, 1.0 / 600, random);
    args->flags |= spec->global == GLOBAL_DIVIDES ? CUBINET_GEMM_GLOBAL_DIVIDES : 0;
    args->x_nvfp4_scales = device_pointer(&test->x_scales, 0);
    args->x_global_scale = device_pointer(&test->x_global, 0);
    args->x_scale_layout = spec->scale_layout;
  } else if (spec->x_dtype == spec->dtype) {
    test->x =
        create_matrix(spec->dtype, products_of(spec) * spec->m, spec->k, spec->x_gap, 1, random);
  } else {
    test->x = create_bytes(spec->x_dtype, spec->m, spec->k, spec->x_gap, random);
    args->x_scales = create_block_scales(&test->x_scales, spec->x_scales, (size_t)spec->m, spec->k,
                                         0.01, random);
  }
  if (spec->x_zero_points)
    create_zero_points_of_x(test, random);
  if (spec->input_scales)
    test->input_scales = create_numbers(spec->dtype, (size_t)spec->k, 1, 16, random);
  args->x = device_pointer(&test->x, 0);
  args->x_stride = spec->x_gap > 0 ? spec->k + spec->x_gap : 0;
  args->input_scales = device_pointer(&test->input_scales, 0);
}

bool create_gemm_case(GemmCase *test, const GemmSpec *spec, Random *random, Verdict *verdict) {
  *test = (GemmCase){.spec = *spec,
                     .args = {.size = sizeof test->args,
                              .flags = (spec->portable ? CUBINET_GEMM_PORTABLE : 0U) |
                                       (spec->overlaps ? CUBINET_DEPENDENT_LAUNCH : 0U),
                              .dtype = spec->dtype,
                              .x_dtype = spec->x_dtype,
                              .w_dtype = spec->w_dtype,
                              .m = spec->m,
                              .n = spec->n,
                              .k = spec->k,
                              .alpha = spec->alpha,
                              .activation = spec->activation,
                              .gate_limit = spec->gate_limit,
                              .up_limit = spec->up_limit,
                              .k_parts = spec->k_parts,
                              .sm_budget = spec->sm_budget,
                              .kernel_name = spec->kernel_name}};
  cubinet_gemm_args *args = &test->args;
  test->spec.x_dtype = spec->x_dtype != 0 ? spec->x_dtype : spec->dtype;
  const double size = 1 / sqrt(spec->k); /* of a weight, for results near 1 */
  if (spec->w_dtype == CUBINET_E4M3 || spec->x_dtype == CUBINET_INT8)
    create_8_bit_weights(test, size, random);
  else if (has_16_bit_weights(spec))
    create_16_bit_weights(test, size, random);
  else if (!pack_weights(test, size, random, verdict))
    return false;
  create_activations(test, random);
  if (spec->bias)
    test->bias = create_matrix(spec->dtype, 1, spec->n, 0, 0.5, random);
  args->bias = device_pointer(&test->bias, 0);
  create_output_of(test, random);
  cubinet_plan plan = {.size = sizeof plan};
  if (cubinet_gemm_match(args, &gpu.device, &plan) != CUBINET_OK)
    return fail(verdict, "%s", cubinet_last_error());
  test->workspace = create_scratch(plan.workspace_bytes);
  args->workspace = plan.workspace_bytes > 0 ? device_pointer(&test->workspace, 0) : NULL;
  args->workspace_bytes = plan.workspace_bytes;
  return true;
}

void destroy_gemm_case(GemmCase *test) {
  Buffer *buffers[] = {&test->codes,
                       &test->scales,
                       &test->zeros,
                       &test->group_index,
                       &test->w_global,
                       &test->packed,
                       &test->x,
                       &test->x_scales,
                       &test->x_global,
                       &test->bias,
                       &test->input_scales,
                       &test->residual,
                       &test->y,
                       &test->workspace,
                       &test->x_zero_points,
                       &test->w_sums,
                       NULL};
  for (int i = 0; buffers[i] != NULL; ++i)
    destroy_buffer(buffers[i]);
}

void launch_gemm_case(const GemmCase *test, Verdict *verdict) {
  if (cubinet_gemm(&test->args, gpu.stream) != CUBINET_OK)
    fail(verdict, "%s", cubinet_last_error());
}

static void check_repetition(const GemmCase *test, Verdict *verdict) {
  unsigned char *results = allocate(2, test->y.bytes);
  GPU_CALL(cuMemcpyDtoH_v2, results, test->y.device, test->y.bytes);
  reset_y(test);
  fill_device(&test->workspace, 0x3c);
  launch_gemm_case(test, verdict);
  GPU_CALL(cuMemcpyDtoH_v2, results + test->y.bytes, test->y.device, test->y.bytes);
  if (memcmp(results, results + test->y.bytes, test->y.bytes) != 0)
    fail(verdict, "m %d, n %d, k %d: a second call gave other bits", test->spec.m, test->spec.n,
         test->spec.k);
  free(results);
}

static void queue_gemm(const void *test, Verdict *verdict) {
  launch_gemm_case(test, verdict);
}

void run_gemm_case(const GemmSpec *spec, Random *random, Verdict *verdict) {
  GemmCase test;
  if (create_gemm_case(&test, spec, random, verdict)) {
    char name[64];
    snprintf(name, sizeof name, "m %d, n %d, k %d", spec->m, spec->n, spec->k);
    check_when_busy(&(Call){name, queue_gemm, &test, &test.args.flags, {&test.y}}, verdict);
    launch_gemm_case(&test, verdict);
    verify_gemm_case(&test, verdict);
    if (!gpu.is_slow || test.args.workspace != NULL)
      check_repetition(&test, verdict);
  }
  destroy_gemm_case(&test);
}

#include "check/quantize/case.h"

#include <stdlib.h>

#include "check/formats.h"
#include "check/gemm/reference.h"

static bool is_nvfp4(const cubinet_quantize_args *args) {
  return args->out_dtype == CUBINET_NVFP4;
}

static size_t block_size(const cubinet_quantize_args *args) {
  return args->out_dtype == CUBINET_INT8 ? (size_t)args->k : is_nvfp4(args) ? 16 : 128;
}

static size_t blocks_of(const cubinet_quantize_args *args) {
  return ((size_t)args->k - 1) / block_size(args) + 1;
}

static size_t scale_index(const cubinet_quantize_args *args, size_t row, size_t block) {
  return is_nvfp4(args)
             ? scale_place(args->scale_layout, row, block, blocks_of(args))
             : row * (size_t)args->scales.row_stride + block * (size_t)args->scales.k_stride;
}

void create_quantize_case(QuantizeCase *test, const cubinet_quantize_args *shape, double global,
                          Random *random) {
  cubinet_quantize_args *args = &test->args;
  const size_t rows = (size_t)shape->m;
  *test = (QuantizeCase){*shape};
  test->x = create_repeating(2 * ((rows - 1) * (size_t)args->x_stride + (size_t)args->k));
  Palette palettes[3];
  for (int i = 0; i < COUNT(palettes); ++i)
    mix_palette(&palettes[i], args->dtype, i * i * i * 0.1, random);
  for (size_t first = 0, all = test->x.period / 2; first < all; first += 200)
    paint(&test->x, &palettes[random_below(random, COUNT(palettes))], first,
          all - first < 200 ? all - first : 200, random);
  upload(&test->x);
  test->out = create_output(rows * (size_t)args->out_stride / (is_nvfp4(args) ? 2 : 1));
  test->scales = create_output(
      is_nvfp4(args) ? scale_count(args->scale_layout, rows, blocks_of(args))
                     : sizeof(float) * (scale_index(args, rows - 1, blocks_of(args) - 1) + 1));
  if (global != 0)
    test->global = create_floats(1, global, global, random);
  args->x = device_pointer(&test->x, 0);
  args->out = device_pointer(&test->out, 0);
  args->global_scale = device_pointer(&test->global, 0);
  if (is_nvfp4(args))
    args->nvfp4_scales = device_pointer(&test->scales, 0);
  else
    args->scales.data = device_pointer(&test->scales, 0);
}

void add_zero_points(QuantizeCase *test, Random *random) {
  test->zero_points = create_output(test->scales.bytes);
  test->args.zero_points = device_pointer(&test->zero_points, 0);
  if (test->args.global_scale == NULL)
    return;
  test->global_zero_point = create_input(sizeof(int32_t));
  *(int32_t *)test->global_zero_point.host = random_below(random, 256) - 128;
  upload(&test->global_zero_point);
  test->args.global_zero_point = device_pointer(&test->global_zero_point, 0);
}

void destroy_quantize_case(QuantizeCase *test) {
  destroy_buffer(&test->zero_points);
  destroy_buffer(&test->global_zero_point);
  destroy_buffer(&test->x);
  destroy_buffer(&test->out);
  destroy_buffer(&test->scales);
  destroy_buffer(&test->global);
}

void launch_quantize_case(const QuantizeCase *test, Verdict *verdict) {
  if (cubinet_quantize(&test->args, gpu.stream) != CUBINET_OK)
    fail(verdict, "%s", cubinet_last_error());
}

/* The code must be the nearest to `value`, or to what fp32 could make of it. With no `slack`, ties
 * must go to the even code. */
static bool is_nearest(cubinet_dtype dtype, unsigned code, double value, double slack) {
  bool found = false;
  for (int side = -1; side <= 1; ++side) {
    const double near = value * (1 + side * slack);
    found |= dtype == CUBINET_NVFP4 ? e2m1_value(code) == e2m1_value(e2m1_code(near))
                                    : decode_value(dtype, (uint16_t)code) ==
                                          decode_value(dtype, encode_value(dtype, near));
  }
  return found;
}

/* What the block's values are divided by, or NaN if the stored scale is wrong. */
static double read_scale(const QuantizeCase *test, size_t index, double largest, double slack) {
  const cubinet_quantize_args *args = &test->args;
  if (is_nvfp4(args)) {
    const double stored = float_at(&test->global, 0, 1);
    const double global = args->flags & CUBINET_QUANTIZE_GLOBAL_DIVIDES ? 1 / stored : stored;
    const unsigned char code = test->scales.host[index];
    return is_nearest(CUBINET_E4M3, code, largest / (6 * global), slack)
               ? decode_value(CUBINET_E4M3, code) * global
               : NAN;
  }
  const double plain = fmax(largest, 1e-4) / 448, stored = float_at(&test->scales, index, 0);
  const double right =
      args->flags & CUBINET_QUANTIZE_POWERS_OF_TWO ? exp2(ceil(log2(plain))) : plain;
  return fabs(stored - right) <= 2e-7 * right ? stored : NAN;
}

static bool rounds_to(int code, double value) {
  return fabs(code - fmin(fmax(value, -128), 127)) <= 0.5 + 1e-4;
}

static bool is_int8_row_right(const QuantizeCase *test, size_t row, double *x) {
  const cubinet_quantize_args *args = &test->args;
  const size_t k = (size_t)args->k, index = scale_index(args, row, 0);
  const int8_t *codes = (const int8_t *)test->out.host + row * (size_t)args->out_stride;
  const int point =
      args->zero_points != NULL ? ((const int32_t *)test->zero_points.host)[index] : 0;
  const double scale = float_at(&test->scales, index, 0);
  double least = 0, most = 0;
  read_values(&test->x, args->dtype, row * (size_t)args->x_stride, k, x);
  for (size_t i = 0; i < k; ++i) {
    least = fmin(least, x[i]);
    most = fmax(most, x[i]);
  }
  const double range = args->zero_points != NULL ? most - least : 2 * fmax(most, -least);
  const double right_scale = float_at(&test->global, 0, fmax(range, 2e-30) / 255);
  bool right = fabs(scale - right_scale) <= 3e-7 * right_scale;
  if (args->global_zero_point != NULL)
    right &= point == *(const int32_t *)test->global_zero_point.host;
  else if (args->zero_points != NULL)
    right &= rounds_to(point, -128 - least / scale);
  for (size_t i = 0; i < (size_t)args->out_stride; ++i)
    right &= i < k ? rounds_to(codes[i], x[i] / scale + point) : (uint8_t)codes[i] == POISON;
  return right;
}

static bool is_row_right(const QuantizeCase *test, size_t row, double *x) {
  const cubinet_quantize_args *args = &test->args;
  const size_t k = (size_t)args->k, size = block_size(args), first = row * (size_t)args->out_stride;
  const double slack = (is_nvfp4(args) ? args->global_scale == NULL : args->flags != 0) ? 0 : 4e-7;
  bool right = true;
  read_values(&test->x, args->dtype, row * (size_t)args->x_stride, k, x);
  for (size_t start = 0; start < k; start += size) {
    const size_t end = start + size < k ? start + size : k;
    double largest = 0;
    for (size_t i = start; i < end; ++i)
      largest = fmax(largest, fabs(x[i]));
    const double scale = read_scale(test, scale_index(args, row, start / size), largest, slack);
    for (size_t i = start; i < end && right; ++i) {
      const unsigned code = is_nvfp4(args)
                                ? (unsigned)test->out.host[(first + i) / 2] >> i % 2 * 4 & 15
                                : test->out.host[first + i];
      right = !isnan(scale) &&
              (scale == 0 ? code == 0 : is_nearest(args->out_dtype, code, x[i] / scale, slack));
    }
  }
  for (size_t i = k; i < (size_t)args->out_stride; ++i)
    right &= test->out.host[(first + i) / (is_nvfp4(args) ? 2 : 1)] == POISON;
  return right;
}

void verify_quantize_case(const QuantizeCase *test, int step, Verdict *verdict) {
  const cubinet_quantize_args *args = &test->args;
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  if (!download(&test->out) || !download(&test->scales) ||
      (args->zero_points != NULL && !download(&test->zero_points)))
    fail(verdict, "guard bytes were overwritten");
  double *x = allocate((size_t)args->k, sizeof *x);
  for (int row = 0; row < args->m; row += step)
    if (!(args->out_dtype == CUBINET_INT8 ? is_int8_row_right : is_row_right)(test, (size_t)row, x))
      fail(verdict, "row %d of %d x %d is wrong, with flags %u and layout %d", row, args->m,
           args->k, args->flags, args->scale_layout);
  free(x);
  size_t nonzero = 0;
  for (size_t i = 0; i < test->scales.bytes && is_nvfp4(args); ++i)
    nonzero += test->scales.host[i] != 0;
  if (nonzero > (size_t)args->m * blocks_of(args))
    fail(verdict, "the padding of the scales is not zero");
}

/* Compares a GEMM's result with fp64 sums over the checkpoint's own tensors. */
#include <stdlib.h>

#include "check/formats.h"
#include "check/gemm/case.h"
#include "check/nonlinearity.h"

/* More products than this are sampled; shorter rows are pooled. */
enum { MOST_PRODUCTS = 1 << 25, SAMPLED_ROWS = 12, SAMPLED_CHANNELS = 192, SHORTEST_ROW = 64 };

static Bytes bytes_of(const Buffer *buffer) {
  return (Bytes){buffer->host, buffer->period};
}

static double global_of(const Buffer *buffer, GlobalScale global, size_t index) {
  return global == GLOBAL_DIVIDES ? 1 / float_at(buffer, index, 1) : float_at(buffer, index, 1);
}

static void apply_scales(double *values, size_t k, double zero_point, const Buffer *scales,
                         const cubinet_block_scales *strides, size_t row) {
  for (size_t i = 0; i < k; ++i)
    values[i] =
        (values[i] - zero_point) *
        float_at(scales, row * (size_t)strides->row_stride + i / 128 * (size_t)strides->k_stride,
                 1);
}

void read_channel(const GemmCase *test, size_t n, double *values) {
  const GemmSpec *spec = &test->spec;
  const size_t k = (size_t)spec->k;
  if (has_dense_weights(spec) || spec->w_dtype == CUBINET_E4M3) {
    read_values(&test->codes, spec->w_dtype, n * (k + (size_t)spec->w_gap), k, values);
    apply_scales(values, k, 0, &test->scales, &test->args.w_scales,
                 spec->w_scales == OF_ROWS ? n : n / 128);
    return;
  }
  Checkpoint weights = {test->pack,
                        bytes_of(&test->codes),
                        bytes_of(&test->scales),
                        bytes_of(&test->zeros),
                        (const int32_t *)test->group_index.host,
                        global_of(&test->w_global, spec->global, spec->global_of_rows ? n : 0)};
  if (weights.shape.scale_dtype == 0)
    weights.shape.scale_dtype = spec->dtype;
  if (spec->group_size == 0)
    weights.shape.group_size = spec->w_dtype == CUBINET_NVFP4   ? 16
                               : spec->w_dtype >= CUBINET_MXFP4 ? 32
                                                                : spec->k;
  for (size_t i = 0; i < k; ++i)
    values[i] = weight_at(&weights, n, i);
}

static void read_token(const GemmCase *test, size_t m, double *values) {
  const GemmSpec *spec = &test->spec;
  const size_t k = (size_t)spec->k, first = m * (k + (size_t)spec->x_gap);
  const int32_t *points = (const int32_t *)test->x_zero_points.host;
  if (spec->x_dtype != CUBINET_NVFP4) {
    read_values(&test->x, spec->x_dtype, first, k, values);
    apply_scales(values, k, points != NULL ? points[m * (size_t)test->args.x_scales.row_stride] : 0,
                 &test->x_scales, &test->args.x_scales, m);
  }
  for (size_t i = 0; i < k; ++i) {
    double scale = 1;
    if (spec->x_dtype == CUBINET_NVFP4) {
      read_values(&test->x_scales, CUBINET_E4M3, scale_place(spec->scale_layout, m, i / 16, k / 16),
                  1, &scale);
      values[i] = e2m1_value(test->x.host[(first + i) / 2 % test->x.period] >> i % 2 * 4 & 15) *
                  scale * global_of(&test->x_global, spec->global, 0);
    }
    if (spec->input_scales) {
      read_values(&test->input_scales, spec->dtype, i, 1, &scale);
      values[i] *= scale;
      if (spec->x_dtype == spec->dtype) /* the product is defined as one in that type */
        values[i] = decode_value(spec->dtype, encode_value(spec->dtype, values[i]));
    }
  }
}

/* Before the activation. */
static double channel_result(const GemmCase *test, size_t n, const double *x, const double *w) {
  const GemmSpec *spec = &test->spec;
  double sum = 0, bias = 0;
  for (int i = 0; i < spec->k; ++i)
    sum += x[i] * w[i];
  if (spec->bias)
    read_values(&test->bias, spec->dtype, n, 1, &bias);
  return sum * (spec->alpha != 0 ? spec->alpha : 1) + bias;
}

/* The row of the weights that makes a column of y or, with `is_up`, multiplies its gate. */
static size_t channel_of(const GemmSpec *spec, size_t column, bool is_up) {
  return spec->gating == IN_PAIRS ? 2 * column + is_up : column + is_up * (size_t)spec->n / 2;
}

/* `w` holds the column's row of the weights, and then that of its up. */
static double right_value(const GemmCase *test, size_t token, size_t column, const double *x,
                          const double *w) {
  const GemmSpec *spec = &test->spec;
  const Curve curve = {spec->activation, spec->gate_limit, spec->up_limit};
  const double gate = channel_result(test, channel_of(spec, column, false), x, w);
  double residual = 0;
  if (spec->residual != NO_RESIDUAL)
    read_values(&test->residual, spec->dtype,
                token * (size_t)(width_of_y(spec) + spec->y_gap) + column, 1, &residual);
  if (spec->gating == NOT_GATED)
    return activated(curve, gate) + residual;
  return gated(curve, gate, channel_result(test, channel_of(spec, column, true), x, w + spec->k)) +
         residual;
}

/* Sample i of `count`, from the first of `all` to the last. */
static size_t pick(size_t i, size_t count, int all) {
  return count > 1 ? i * (size_t)(all - 1) / (count - 1) : 0;
}

/* Values are all finite, and gaps as they were. Random operands cannot overflow. */
static bool is_covered(const GemmSpec *spec, const uint16_t *y) {
  const unsigned infinity = spec->dtype == CUBINET_FP16 && !spec->fp32_out ? 0x7c00 : 0x7f80;
  const int width = width_of_y(spec), halves = spec->fp32_out ? 2 : 1;
  bool covered = true;
  for (int m = 0; m < products_of(spec) * spec->m; ++m)
    for (int n = 0; n < width + spec->y_gap; ++n, y += halves)
      covered &= n < width ? (y[halves - 1] & infinity) != infinity : y[halves - 1] == 0xffff;
  return covered;
}

static double worst_error(const GemmCase *test, size_t product, const void *y) {
  const GemmSpec *spec = &test->spec;
  const size_t k = (size_t)spec->k;
  const bool samples = (double)spec->m * spec->n * spec->k > MOST_PRODUCTS;
  const size_t rows = (size_t)(samples && spec->m > SAMPLED_ROWS ? SAMPLED_ROWS : spec->m);
  const int width = width_of_y(spec);
  const size_t channels = (size_t)(samples && width > SAMPLED_CHANNELS ? SAMPLED_CHANNELS : width);
  double *x = allocate(rows * k, sizeof *x), *w = allocate(2 * k, sizeof *w), worst = 0;
  struct {
    double difference, norm;
  } *squares = allocate(rows, sizeof *squares);
  for (size_t row = 0; row < rows; ++row)
    read_token(test, row_of_token(spec, product, pick(row, rows, spec->m)), x + row * k);
  for (size_t channel = 0; channel < channels; ++channel) {
    const size_t column = pick(channel, channels, width);
    for (size_t up = 0; up <= (spec->gating != NOT_GATED); ++up)
      read_channel(test, product * (size_t)spec->n + channel_of(spec, column, up), w + up * k);
    for (size_t row = 0; row < rows; ++row) {
      const size_t token = row_of_token(spec, product, pick(row, rows, spec->m)),
                   place = token * (size_t)(width + spec->y_gap) + column;
      const double right = right_value(test, token, column, x + row * k, w);
      const double actual = spec->fp32_out
                                ? ((const float *)y)[place]
                                : decode_value(spec->dtype, ((const uint16_t *)y)[place]);
      const size_t pool = width < SHORTEST_ROW ? 0 : row;
      squares[pool].difference += (actual - right) * (actual - right);
      squares[pool].norm += right * right;
    }
  }
  for (size_t row = 0; row < rows; ++row) {
    const double error =
        squares[row].difference == 0 ? 0 : sqrt(squares[row].difference / squares[row].norm);
    worst = error > worst || isnan(error) ? error : worst;
  }
  free(squares);
  free(w);
  free(x);
  return worst;
}

/* Some kernels round quantised weights, times their scales, to the activations' 16 bits. An fp32 y
 * keeps that error, and a gate or a square has it twice. Hopper adds a K block's products of e4m3
 * in about 14 bits. */
static double tolerance_of(const GemmSpec *spec) {
  if (has_dense_weights(spec) || spec->x_dtype == CUBINET_E4M3)
    return !spec->fp32_out ? row_tolerance(spec->dtype) : has_dense_weights(spec) ? 1e-4 : 5e-4;
  const bool is_product =
      spec->gating != NOT_GATED || spec->activation == CUBINET_ACTIVATION_RELU_SQUARED;
  return (is_product ? 2 : 1) * row_tolerance(spec->dtype);
}

void verify_gemm_case(const GemmCase *test, Verdict *verdict) {
  const GemmSpec *spec = &test->spec;
  uint16_t *y = allocate(test->y.bytes, 1);
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  GPU_CALL(cuMemcpyDtoH_v2, y, test->y.device, test->y.bytes);
  const double tolerance = tolerance_of(spec);
  double error = 0;
  for (int product = 0; product < products_of(spec) && !isnan(error); ++product) {
    const double own = worst_error(test, (size_t)product, y);
    error = own <= error ? error : own;
  }
  verdict->error = fmax(verdict->error, error);
  const char *problem = !guards_are_intact(&test->y) || !guards_are_intact(&test->workspace) ||
                                !guards_are_intact(&test->packed)
                            ? "guard bytes were overwritten"
                        : !is_covered(spec, y) ? "a value is not finite, or a gap was written"
                        : error <= tolerance   ? NULL
                                               : "a row is wrong";
  if (problem != NULL)
    fail(verdict,
         "%s: error %.2g with m %d, n %d, k %d, %s x %s to %s, layout %d, group %d, zeros %d, "
         "shuffled %d, "
         "scale bits %d, input scales %d, activation %d, parts %d, gaps %d %d %d, flags 0x%x, "
         "residual %d, batch %d",
         problem, error, spec->m, spec->n, spec->k, cubinet_dtype_name(spec->x_dtype),
         cubinet_dtype_name(spec->w_dtype), cubinet_dtype_name(spec->dtype), spec->layout,
         spec->group_size, spec->zeros, spec->shuffled, spec->scale_bits, spec->input_scales,
         spec->activation, spec->k_parts, spec->x_gap, spec->w_gap, spec->y_gap, test->args.flags,
         spec->residual, spec->batch);
  free(y);
}

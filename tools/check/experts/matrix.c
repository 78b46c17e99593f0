#include "check/experts/matrix.h"

#include <stddef.h>
#include <stdlib.h>

/* Lays a buffer of each kind out for all experts, with gaps of NaN. Returns their stride in bytes.
 */
static int64_t stack(Buffer *stacked, const ExpertMatrix *matrix, size_t member, int experts) {
  const size_t bytes = ((const Buffer *)((const char *)matrix->of_kind + member))->bytes;
  const size_t stride = (bytes / 256 + 1) * 256;
  if (bytes == 0)
    return 0;
  *stacked = create_scratch(stride * (size_t)experts);
  for (int expert = 0; expert < experts; ++expert) {
    const Buffer *own =
        (const Buffer *)((const char *)&matrix->of_kind[expert % matrix->kinds] + member);
    GPU_CALL(cuMemcpyDtoD_v2, stacked->device + stride * (size_t)expert, own->device, bytes);
  }
  return (int64_t)stride;
}

/* The kinds are then needed only for their host copies, so the busy mode need not watch them. */
bool create_expert_matrix(ExpertMatrix *matrix, GemmSpec spec, int experts, int kinds,
                          Random *random, Verdict *verdict) {
  *matrix = (ExpertMatrix){0};
  spec.m = 1;
  spec.x_dtype = 0;
  const bool was_listing = live_buffers.is_on;
  live_buffers.is_on = false;
  bool is_made = true;
  while (is_made && matrix->kinds < kinds && matrix->kinds < experts)
    is_made = create_gemm_case(&matrix->of_kind[matrix->kinds++], &spec, random, verdict);
  live_buffers.is_on = was_listing;
  if (!is_made)
    return false;
  const cubinet_gemm_args *gemm = &matrix->of_kind->args;
  cubinet_expert_weights *weights = &matrix->weights;
  *weights = (cubinet_expert_weights){
      .dtype = spec.w_dtype,
      .flags = gemm->flags & CUBINET_GEMM_ROW_SCALES ? CUBINET_EXPERTS_ROW_SCALES : 0,
      .stride = gemm->w_stride,
      .packing = gemm->w_packing,
      .scales = gemm->w_scales};
  weights->expert_bytes =
      stack(&matrix->w, matrix,
            gemm->w_packing != 0 ? offsetof(GemmCase, packed) : offsetof(GemmCase, codes), experts);
  if (spec.w_dtype == CUBINET_E4M3)
    weights->scales_expert_stride =
        stack(&matrix->scales, matrix, offsetof(GemmCase, scales), experts) / 4;
  weights->bias_expert_stride = stack(&matrix->bias, matrix, offsetof(GemmCase, bias), experts) / 2;
  weights->w = device_pointer(&matrix->w, 0);
  weights->scales.data = device_pointer(&matrix->scales, 0);
  weights->bias = device_pointer(&matrix->bias, 0);
  return true;
}

void destroy_expert_matrix(ExpertMatrix *matrix) {
  for (int kind = 0; kind < matrix->kinds; ++kind)
    destroy_gemm_case(&matrix->of_kind[kind]);
  destroy_buffer(&matrix->w);
  destroy_buffer(&matrix->scales);
  destroy_buffer(&matrix->bias);
}

double *apply_experts(const ExpertMatrix *matrix, const int *experts, int rows, const double *x) {
  const size_t n = (size_t)matrix->of_kind->spec.n, k = (size_t)matrix->of_kind->spec.k;
  double *y = allocate((size_t)rows * n, sizeof *y), *w = allocate(k, sizeof *w);
  for (int kind = 0; kind < matrix->kinds; ++kind)
    for (size_t channel = 0; channel < n; ++channel) {
      const GemmCase *own = &matrix->of_kind[kind];
      double bias = 0;
      read_channel(own, channel, w);
      if (own->spec.bias)
        read_values(&own->bias, own->spec.dtype, channel, 1, &bias);
      for (size_t row = 0; row < (size_t)rows; ++row) {
        if (experts[row] < 0 || experts[row] % matrix->kinds != kind)
          continue;
        double sum = bias;
        for (size_t i = 0; i < k; ++i)
          sum += x[row * k + i] * w[i];
        y[row * n + channel] = sum;
      }
    }
  free(w);
  return y;
}

GemmSpec draw_expert_weights(const cubinet_kernel *kernel, int n, int k, int turn, Random *random) {
  GemmSpec spec = {
      .dtype = any_value(kernel, "dtype", random), .n = n, .k = k, .bias = turn % 3 != 1};
  const bool is_main = find_property(kernel, "weight") != NULL;
  spec.w_dtype = is_main ? any_value(kernel, "weight", random) : spec.dtype;
  draw_weights(&spec, turn, random);
  if (is_main)
    fit_groups(&spec, kernel, turn);
  if (spec.w_dtype == CUBINET_E4M3 || has_16_bit_weights(&spec))
    spec.w_gap = turn % 2 * 16;
  return spec;
}

double error_of_row(const Buffer *found, cubinet_dtype dtype, size_t first, const double *right,
                    int width) {
  double difference = 0, norm = 0;
  for (size_t i = 0; i < (size_t)width; ++i) {
    double value = 0;
    read_values(found, dtype, first + i, 1, &value);
    difference += (value - right[i]) * (value - right[i]);
    norm += right[i] * right[i];
  }
  return difference == 0 ? 0 : sqrt(difference / norm);
}

bool is_untouched(const Buffer *buffer, size_t first, size_t count) {
  bool untouched = true;
  for (size_t i = 2 * first; i < 2 * (first + count); ++i)
    untouched &= buffer->host[i] == POISON;
  return untouched;
}

/* Compares what an attention case wrote with the reference. */
#include <stdlib.h>

#include "harness/attention_case.h"
#include "reference/attention.h"

enum { LARGEST_HEAD_DIM = 1024 };

static const double kLseTolerance = 1e-2;

static double row_tolerance(cubinet_dtype dtype) {
  return dtype == CUBINET_BF16 ? 5e-3 : 1e-3;
}

static double cache_scale(const AttentionCase *test, bool values, int kv_head) {
  if (test->scales.host == NULL)
    return 1;
  const float *scales = (const float *)(test->scales.host + (values ? test->scales.bytes / 2 : 0));
  return scales[test->spec.scales == PER_HEAD ? kv_head : 0];
}

static double *gather_cache(const AttentionCase *test, bool values, int request, int kv_head) {
  const size_t head_dim = (size_t)test->spec.head_dim;
  const size_t length = (size_t)test->spec.lengths[request];
  const double scale = cache_scale(test, values, kv_head);
  double *rows = allocate(length * head_dim, sizeof *rows);
  for (size_t token = 0; token < length; ++token)
    read_values(&test->pool, test->spec.kv_dtype,
                cache_row(test, values, request, (int)token, kv_head), head_dim,
                rows + token * head_dim);
  for (size_t i = 0; i < length * head_dim; ++i)
    rows[i] *= scale;
  return rows;
}

static double relative_error(const double *actual, const double *expected, size_t count) {
  double difference = 0, norm = 0;
  for (size_t i = 0; i < count; ++i) {
    difference += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    norm += expected[i] * expected[i];
  }
  return difference == 0 ? 0 : sqrt(difference / norm);
}

static bool verify_row(const AttentionCase *test, const ReferenceKeys *keys, int request, int head,
                       Verdict *verdict) {
  const cubinet_attention_args *args = &test->laid;
  double q[LARGEST_HEAD_DIM], actual[LARGEST_HEAD_DIM], expected[LARGEST_HEAD_DIM];
  read_values(&test->q, args->dtype,
              (size_t)(request * args->q_token_stride + head * args->q_head_stride), keys->head_dim,
              q);
  read_values(&test->out, args->dtype,
              (size_t)(request * args->out_token_stride + head * args->out_head_stride),
              keys->head_dim, actual);
  const double scale = args->softmax_scale != 0 ? args->softmax_scale : 1 / sqrt(args->head_dim);
  const double unit = test->spec.lse == BASE2_LSE ? M_LN2 : 1;
  const double expected_lse = reference_attention(q, keys, scale, expected) / unit;

  const double error = relative_error(actual, expected, keys->head_dim);
  verdict->error = fmax(verdict->error, error);
  if (!(error <= row_tolerance(args->dtype)))
    return fail(verdict, "request %d of %zu tokens, head %d: error %.2g; channel 0 is %g for %g",
                request, keys->length, head, error, actual[0], expected[0]);
  if (test->spec.lse == NO_LSE)
    return true;
  const double lse =
      ((const float *)
           test->lse.host)[request * args->lse_token_stride + head * args->lse_head_stride];
  return lse == expected_lse || fabs(lse - expected_lse) <= kLseTolerance ||
         fail(verdict, "request %d of %zu tokens, head %d: lse is %g for %g", request, keys->length,
              head, lse, expected_lse);
}

static bool verify_kv_head(const AttentionCase *test, int request, int kv_head, bool sampled,
                           Verdict *verdict) {
  double *k = gather_cache(test, false, request, kv_head);
  double *v = gather_cache(test, true, request, kv_head);
  const ReferenceKeys keys = {k, v, (size_t)test->spec.lengths[request],
                              (size_t)test->spec.head_dim};
  const int group = test->spec.q_per_kv;
  bool right = true;
  for (int i = 0; i < group && right; ++i)
    if (!sampled || i == (request + kv_head) % group)
      right = verify_row(test, &keys, request, kv_head * group + i, verdict);
  free(k);
  free(v);
  return right;
}

/* A result is never NaN, so the elements that are no longer POISON are those that were written. */
static size_t count_written(const Buffer *buffer, size_t element_bytes) {
  size_t written = 0;
  for (size_t at = 0; at < buffer->bytes; at += element_bytes) {
    bool changed = false;
    for (size_t i = 0; i < element_bytes; ++i)
      changed |= buffer->host[at + i] != POISON;
    written += changed;
  }
  return written;
}

static bool verify_extent(const AttentionCase *test, Verdict *verdict) {
  if (!download(&test->out) || !download(&test->lse) || !download(&test->workspace))
    return fail(verdict, "guard bytes around out, lse or the workspace were overwritten");
  const size_t rows = (size_t)test->laid.batch * (size_t)test->laid.q_heads;
  const size_t values = count_written(&test->out, 2), sums = count_written(&test->lse, 4);
  return (values == rows * (size_t)test->spec.head_dim &&
          sums == (test->spec.lse == NO_LSE ? 0 : rows)) ||
         fail(verdict, "%zu elements of out and %zu of lse were written, for %zu rows of %d",
              values, sums, rows, test->spec.head_dim);
}

void await_attention_case(const AttentionCase *test) {
  const DriverResult result = gpu.cuStreamSynchronize(gpu.stream);
  if (result != DRIVER_SUCCESS) {
    const char *name = "an unknown error";
    gpu.cuGetErrorName(result, &name);
    give_up("%s faulted with %s; the context is lost",
            test->spec.kernel_name != NULL ? test->spec.kernel_name : "a kernel", name);
  }
}

bool verify_attention_case(const AttentionCase *test, int samples, Verdict *verdict) {
  await_attention_case(test);
  if (!verify_extent(test, verdict))
    return false;
  const int64_t all = (int64_t)test->spec.batch * test->spec.kv_heads;
  const int64_t count = samples > 1 && samples < all ? samples : all;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t pair = count == all ? i : i * (all - 1) / (count - 1);
    if (!verify_kv_head(test, (int)(pair / test->spec.kv_heads), (int)(pair % test->spec.kv_heads),
                        samples > 0, verdict))
      return false;
  }
  return true;
}

/* Compares what an attention case wrote with the reference. */
#include <stdlib.h>

#include "harness/attention_case.h"

enum { LARGEST_HEAD_DIM = 1024, POOLED_VALUES = 64 };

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
  const size_t width = (size_t)(values ? test->spec.head_dim_v : test->spec.head_dim);
  const int length = test->spec.lengths[request];
  const ReferenceMask mask = request_mask(&test->spec, request);
  const double scale = cache_scale(test, values, kv_head);
  double *rows = allocate((size_t)length * width, sizeof *rows);
  for (int token = 0; token < length; ++token)
    if (reference_sees(&mask, token))
      read_values(&test->pool, test->spec.kv_dtype,
                  cache_row(test, values, request, token, kv_head), width,
                  rows + (size_t)token * width);
  for (size_t i = 0; i < (size_t)length * width; ++i)
    rows[i] *= scale;
  return rows;
}

/* Sums of squares. Short rows are judged together, since few roundings do not average out. */
typedef struct Pool {
  double difference, norm;
  size_t values;
} Pool;

static bool judge(const AttentionCase *test, const Pool *pool, int request, int head,
                  Verdict *verdict) {
  const double error = pool->difference == 0 ? 0 : sqrt(pool->difference / pool->norm);
  verdict->error = fmax(verdict->error, error);
  return error <= row_tolerance(test->spec.dtype) ||
         fail(verdict, "request %d of %d tokens, head %d: error %.2g in a norm of %.2g", request,
              test->spec.lengths[request], head, error, sqrt(pool->norm));
}

static bool verify_row(const AttentionCase *test, const ReferenceKeys *keys, int request, int head,
                       Pool *pool, Verdict *verdict) {
  const cubinet_attention_args *args = &test->laid;
  double q[LARGEST_HEAD_DIM], actual[LARGEST_HEAD_DIM], expected[LARGEST_HEAD_DIM];
  read_values(&test->q, args->dtype,
              (size_t)(request * args->q_token_stride + head * args->q_head_stride), keys->head_dim,
              q);
  read_values(&test->out, args->dtype,
              (size_t)(request * args->out_token_stride + head * args->out_head_stride),
              keys->head_dim_v, actual);
  const double sink = test->spec.sinks ? ((const float *)test->sinks.host)[head] : 0;
  const ReferenceQuery query = {
      .q = q,
      .scale = args->softmax_scale != 0 ? args->softmax_scale : 1 / sqrt(args->head_dim),
      .mask = request_mask(&test->spec, request),
      .soft_cap = args->soft_cap,
      .slope = test->spec.alibi ? ((const float *)test->slopes.host)[head] : 0,
      .sink = test->spec.sinks ? &sink : NULL};
  const double unit = test->spec.lse == BASE2_LSE ? M_LN2 : 1;
  const double expected_lse = reference_attention(&query, keys, expected) / unit;

  /* Under a sink a row can underflow: fp16 then rounds to whole subnormals, and the fp32 factors
   * behind a bf16 result are flushed to zero. */
  const double underflow = args->dtype == CUBINET_FP16 ? 0x1p-25 : 0x1p-110;
  for (size_t d = 0; d < keys->head_dim_v; ++d) {
    const double excess = fabs(actual[d] - expected[d]) - underflow;
    pool->difference += excess < 0 ? 0 : excess * excess;
    pool->norm += expected[d] * expected[d];
    pool->values += expected[d] != 0;
  }
  if (pool->values >= POOLED_VALUES || keys->head_dim_v >= POOLED_VALUES) {
    if (!judge(test, pool, request, head, verdict))
      return false;
    *pool = (Pool){0};
  }
  if (test->spec.lse == NO_LSE)
    return true;
  const double lse =
      ((const float *)
           test->lse.host)[request * args->lse_token_stride + head * args->lse_head_stride];
  return lse == expected_lse || fabs(lse - expected_lse) <= kLseTolerance ||
         fail(verdict, "request %d of %ld tokens, head %d: lse is %g for %g", request, keys->length,
              head, lse, expected_lse);
}

static bool verify_kv_head(const AttentionCase *test, int request, int kv_head, bool sampled,
                           Pool *pool, Verdict *verdict) {
  const AttentionSpec *spec = &test->spec;
  double *k = gather_cache(test, false, request, kv_head);
  double *v = gather_cache(test, true, request, kv_head);
  const ReferenceKeys keys = {k, v, spec->lengths[request], (size_t)spec->head_dim,
                              (size_t)spec->head_dim_v};
  bool right = true;
  for (int i = 0; i < spec->q_per_kv && right; ++i)
    if (!sampled || i == (request + kv_head) % spec->q_per_kv)
      right = verify_row(test, &keys, request, kv_head * spec->q_per_kv + i, pool, verdict);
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
  return (values == rows * (size_t)test->spec.head_dim_v &&
          sums == (test->spec.lse == NO_LSE ? 0 : rows)) ||
         fail(verdict, "%zu elements of out and %zu of lse were written, for %zu rows of %d",
              values, sums, rows, test->spec.head_dim_v);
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
  Pool pool = {0};
  for (int64_t i = 0; i < count; ++i) {
    const int64_t pair = count == all ? i : i * (all - 1) / (count - 1);
    if (!verify_kv_head(test, (int)(pair / test->spec.kv_heads), (int)(pair % test->spec.kv_heads),
                        samples > 0, &pool, verdict))
      return false;
  }
  /* What is left counts as if exact values of its own size filled the pool. */
  if (pool.values > 0)
    pool.norm *= (double)POOLED_VALUES / (double)pool.values;
  return judge(test, &pool, test->spec.batch - 1, test->laid.q_heads - 1, verdict);
}

/* Compares what an attention case wrote with the reference. */
#include <stdlib.h>

#include "check/attention/case.h"
#include "check/formats.h"

enum { LARGEST_HEAD_DIM = 1024, POOLED_VALUES = 64, SAMPLED_QUERIES = 3 };

static const double kLseTolerance = 1e-2;

static double tolerance_of(const AttentionSpec *spec) {
  const bool per_channel = format_bits(spec->kv_dtype) < 16 && spec->scales == PER_CHANNEL;
  return row_tolerance(spec->dtype) * (per_channel ? 2 : 1);
}

static double *gather_cache(const AttentionCase *test, bool values, int request, int kv_head) {
  const AttentionSpec *spec = &test->spec;
  const int width = values ? spec->head_dim_v : spec->head_dim;
  const bool quantised = format_bits(spec->kv_dtype) < 16;
  double *rows = allocate((size_t)spec->lengths[request] * (size_t)width, sizeof *rows);
  for (int token = 0; token < spec->lengths[request]; ++token) {
    double *row = rows + (size_t)token * (size_t)width;
    if (!key_is_seen(spec, request, token))
      continue;
    read_values(&test->pool, spec->kv_dtype, cache_row(test, values, request, token, kv_head),
                (size_t)width, row);
    const size_t first = scale_index(test, values, request, token, kv_head, 0);
    const size_t step = scale_index(test, values, request, token, kv_head, 1) - first;
    for (int d = 0; d < width && quantised; ++d)
      row[d] = (row[d] - zero_point(test, values, kv_head, d)) *
               float_at(&test->scales, first + step * (size_t)d, 1);
  }
  return rows;
}

/* Sums of squares. Short rows are judged together, since few roundings do not average out. */
typedef struct Pool {
  double difference, norm;
  size_t values;
} Pool;

typedef struct Row {
  int request, query, head;
} Row;

static bool judge(const AttentionCase *test, const Pool *pool, Row row, Verdict *verdict) {
  const double error = pool->difference == 0 ? 0 : sqrt(pool->difference / pool->norm);
  verdict->error = fmax(verdict->error, error);
  return error <= tolerance_of(&test->spec) ||
         fail(verdict, "request %d of %d tokens, query %d, head %d: error %.2g in a norm of %.2g",
              row.request, test->spec.lengths[row.request], row.query, row.head, error,
              sqrt(pool->norm));
}

static cubinet_dtype output_type(const AttentionSpec *spec) {
  return spec->out_dtype != 0 ? spec->out_dtype : spec->dtype;
}

/* Compares a channel of the output with the attention behind it. An int8 code must be within one
 * of the right one. Near zero e4m3 is finer than the row's accuracy, so there what lies beyond one
 * code counts as the row's error. */
static void add_channel(const AttentionCase *test, size_t channel, double scale, double attention,
                        double actual, Pool *pool) {
  const cubinet_attention_args *args = &test->laid;
  const cubinet_dtype type = output_type(&test->spec);
  const double shifted = attention + float_at(&test->shift, channel, 0);
  const double factor =
      scale * float_at(&test->smooth, channel, 1) * (args->out_scale != 0 ? args->out_scale : 1);
  double expected = shifted * factor;
  if (test->spec.shaped)
    expected = fmin(fmax(expected, args->out_min), args->out_max);
  /* Under a sink a row can underflow: fp16 then rounds to whole subnormals, and the fp32 factors
   * behind a bf16 result are flushed to zero. */
  double excess = fabs(actual - expected) - (type == CUBINET_FP16 ? 0x1p-25 : 0x1p-110);
  if (format_bits(type) == 8 && !isnan(actual)) {
    const double nearest = decode_value(type, encode_value(type, expected));
    excess = fmax(next_value(type, nearest, -1) - actual, actual - next_value(type, nearest, 1));
    excess = type == CUBINET_INT8 && excess > 0 ? INFINITY : excess;
  }
  pool->difference += excess <= 0 ? 0 : excess * excess / (factor * factor);
  pool->norm += shifted * shifted;
  pool->values += shifted != 0;
}

/* What the keys' earlier comings add to the lse. */
static double lse_of_repeats(const AttentionSpec *spec, double slope) {
  double sum = 1;
  for (int i = 1; i < spec->repeats; ++i)
    sum += exp(-slope * i * spec->lengths[0]);
  return log(sum);
}

/* Whether a row and its lse hold these two values throughout, either of which may be NaN. */
static bool row_is_filled(const AttentionCase *test, int token, int head, double value,
                          double lse) {
  const cubinet_attention_args *args = &test->laid;
  double actual[LARGEST_HEAD_DIM];
  read_values(&test->out, output_type(&test->spec),
              (size_t)(token * args->out_token_stride + head * args->out_head_stride),
              (size_t)test->spec.head_dim_v, actual);
  const double sum = float_at(
      &test->lse, (size_t)(token * args->lse_token_stride + head * args->lse_head_stride), lse);
  bool filled = isnan(lse) ? isnan(sum) : sum == lse;
  for (int d = 0; d < test->spec.head_dim_v; ++d)
    filled &= isnan(value) ? isnan(actual[d]) != 0 : actual[d] == value;
  return filled;
}

static bool verify_row(const AttentionCase *test, const ReferenceKeys *keys, Row row, Pool *pool,
                       Verdict *verdict) {
  const cubinet_attention_args *args = &test->laid;
  const int token = first_query_of(test, row.request) + row.query, head = row.head;
  if (row.request == test->spoilt)
    return row_is_filled(test, token, head, NAN, NAN) ||
           fail(verdict, "request %d, query %d, head %d is not NaN", row.request, row.query, head);
  double q[LARGEST_HEAD_DIM], actual[LARGEST_HEAD_DIM], expected[LARGEST_HEAD_DIM];
  read_values(&test->q, args->dtype,
              (size_t)(token * args->q_token_stride + head * args->q_head_stride), keys->head_dim,
              q);
  read_values(&test->out, output_type(&test->spec),
              (size_t)(token * args->out_token_stride + head * args->out_head_stride),
              keys->head_dim_v, actual);
  double sink = 0;
  if (args->sink_dtype != 0)
    read_values(&test->sinks, args->sink_dtype, (size_t)head, 1, &sink);
  else
    sink = float_at(&test->sinks, (size_t)head, 0);
  const size_t scales = 2 * (size_t)(row.request * args->kv_heads + head / test->spec.q_per_kv);
  const double out_scale = pow(float_at(&test->head_scales, scales + 1, 1),
                               args->flags & CUBINET_ATTENTION_OUT_SCALES_DIVIDE ? -1 : 1);
  const ReferenceQuery query = {
      .q = q,
      .scale = float_at(&test->head_scales, scales, 1) *
               (args->softmax_scale != 0 ? args->softmax_scale : 1 / sqrt(args->head_dim)),
      .mask = query_mask(test, row.request, row.query, head / test->spec.q_per_kv),
      .soft_cap = args->soft_cap,
      .slope = float_at(&test->slopes,
                        (size_t)row.request * (size_t)args->alibi_stride + (size_t)head, 0),
      .is_symmetric = test->spec.two_sided,
      .sink = test->spec.sinks ? &sink : NULL};
  const double unit = test->spec.lse == BASE2_LSE ? M_LN2 : 1;
  const double expected_lse =
      (reference_attention(&query, keys, expected) + lse_of_repeats(&test->spec, query.slope)) /
      unit;

  for (size_t d = 0; d < keys->head_dim_v; ++d)
    add_channel(test, (size_t)head * keys->head_dim_v + d, out_scale, expected[d], actual[d], pool);
  if (pool->values >= POOLED_VALUES || keys->head_dim_v >= POOLED_VALUES) {
    if (!judge(test, pool, row, verdict))
      return false;
    *pool = (Pool){0};
  }
  const double lse =
      float_at(&test->lse, (size_t)(token * args->lse_token_stride + head * args->lse_head_stride),
               expected_lse);
  return lse == expected_lse || fabs(lse - expected_lse) <= kLseTolerance ||
         fail(verdict, "request %d of %ld tokens, query %d, head %d: lse is %g for %g", row.request,
              keys->length, row.query, head, lse, expected_lse);
}

/* A sample is one head of the first, the middle and the last query. */
static bool verify_kv_head(const AttentionCase *test, int request, int kv_head, bool sampled,
                           Pool *pool, Verdict *verdict) {
  const AttentionSpec *spec = &test->spec;
  double *k = gather_cache(test, false, request, kv_head);
  double *v = gather_cache(test, true, request, kv_head);
  const ReferenceKeys keys = {k, v, spec->lengths[request], (size_t)spec->head_dim,
                              (size_t)spec->head_dim_v};
  const int queries = queries_of(spec, request);
  const int stride =
      sampled && queries > SAMPLED_QUERIES ? (queries - 1) / (SAMPLED_QUERIES - 1) : 1;
  bool right = true;
  for (int query = queries - 1; query >= 0; query -= stride)
    for (int i = 0; i < spec->q_per_kv && right; ++i)
      if (!sampled || i == (request + kv_head + query) % spec->q_per_kv)
        right = verify_row(test, &keys, (Row){request, query, kv_head * spec->q_per_kv + i}, pool,
                           verdict);
  free(k);
  free(v);
  return right;
}

static size_t count_written(const unsigned char *first, size_t count, size_t element_bytes) {
  size_t written = 0;
  for (size_t at = 0; at < count * element_bytes; at += element_bytes)
    written += first[at] != POISON || first[at + element_bytes - 1] != POISON;
  return written;
}

/* A float is never NaN, so its elements that are no longer POISON are those that were written. In
 * int8 that is -1, and only what lies outside the rows can be told. */
static bool verify_extent(const AttentionCase *test, Verdict *verdict) {
  if (!download(&test->out) || !download(&test->lse) || !guards_are_intact(&test->workspace))
    return fail(verdict, "guard bytes around out, lse or the workspace were overwritten");
  const cubinet_attention_args *args = &test->laid;
  const int padding = (test->args.flags & CUBINET_ATTENTION_CLEAR_PADDING) != 0 ||
                      (test->spec.selected != 0 && test->spec.queries != NULL);
  const int first = first_query_of(test, 0) - padding,
            end = first_query_of(test, args->batch) + padding;
  for (int i = 0; i < 2 * args->q_heads && padding; ++i)
    if (!row_is_filled(test, i % 2 ? end - 1 : first, i / 2, 0, -INFINITY))
      return fail(verdict, "a row that no request has is not empty");
  const size_t rows = (size_t)(end - first) * (size_t)args->q_heads,
               width = (size_t)test->spec.head_dim_v;
  const size_t size = format_bits(output_type(&test->spec)) / 8;
  size_t expected = test->spec.out_dtype == CUBINET_INT8 ? 0 : rows * width;
  for (int token = first; token < end && test->spec.out_dtype == CUBINET_INT8; ++token)
    for (int head = 0; head < args->q_heads; ++head)
      expected += count_written(
          test->out.host + token * args->out_token_stride + head * args->out_head_stride, width, 1);
  const size_t values = count_written(test->out.host, test->out.bytes / size, size);
  const size_t sums = count_written(test->lse.host, test->lse.bytes / 4, 4);
  return (values == expected && sums == (test->spec.lse == NO_LSE ? 0 : rows)) ||
         fail(verdict, "%zu elements of out and %zu of lse were written, for %zu rows of %zu",
              values, sums, rows, width);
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
  return judge(test, &pool, (Row){test->spec.batch - 1, 0, test->laid.q_heads - 1}, verdict);
}

/* Compares what a cache write stored with the reference. */
#include <stdlib.h>
#include <string.h>

#include "check/cache_write/case.h"
#include "check/cache_write/reference.h"
#include "check/formats.h"

enum { LARGEST_HEAD_DIM = 576, SAMPLED_TOKENS = 16 };

/* Of the head's largest value: what a rotation in fp32 may leave where its two terms cancel. */
static const double kCancellation = 4e-6;

typedef struct Head {
  int section;
  int row; /* of the input */
  int request;
  int key;
  int head;
} Head;

/* The three targets as they were before, into which each checked row is copied. */
typedef struct Expected {
  Buffer q, pool, scales;
} Expected;

static void rotate(const WriteCase *test, int row, double *x) {
  const cubinet_cache_write_args *args = &test->args;
  const long position = ((const int64_t *)test->positions.host)[row];
  const int pairs = args->rope_dim / 2;
  const size_t first = (size_t)((position < 0 ? 0 : position) * args->rope_dim);
  double turns[LARGEST_HEAD_DIM]; /* the cosines, and then the sines */
  for (int i = 0; i < args->rope_dim; ++i) {
    if (args->rope_dtype != 0)
      read_values(&test->angles, args->rope_dtype, first + (size_t)i, 1, &turns[i]);
    else if (test->spec.tables)
      turns[i] = float_at(&test->angles, first + (size_t)i, 0);
    else
      turns[i] = (i < pairs ? cos : sin)(
          reference_angle(position, i % pairs, args->rope_dim, args->rope_theta, args->rope_scale));
  }
  reference_rotate(x, args->rope_dim, test->spec.neox, turns, turns + pairs);
}

static void read_input(const WriteCase *test, Head at, double *x) {
  const int channels = input_channels(test, at.section);
  const size_t in_row = (size_t)at.head * (size_t)channels;
  const size_t first =
      test->starts[at.section] + (size_t)at.row * test->token_strides[at.section] + in_row;
  if (!test->spec.int32)
    read_values(&test->input, test->args.dtype, first, (size_t)channels, x);
  for (size_t d = 0; d < (size_t)channels; ++d)
    x[d] = (test->spec.int32 ? ((const int *)test->input.host)[first + d] : x[d]) *
               float_at(&test->scales[at.section], in_row + d, 1) +
           float_at(&test->bias[at.section], in_row + d, 0);
}

static void compute_head(const WriteCase *test, Head at, double *x) {
  const bool joined = at.section == 1 && test->spec.joined;
  if (joined)
    read_input(test, (Head){2, at.row}, x);
  read_input(test, at, x + (joined ? input_channels(test, 2) : 0));
  const int channels = norm_channels(test);
  const float *weights = (const float *)test->norm[joined ? 2 : at.section].host;
  if (weights != NULL && !test->spec.norm_after_rope)
    reference_norm(x, channels, weights, test->args.norm_epsilon);
  if (at.section < 2)
    rotate(test, at.row,
           x + (test->spec.layer.latent ? test->args.head_dim - test->args.rope_dim : 0));
  if (weights != NULL && test->spec.norm_after_rope)
    reference_norm(x, channels, weights, test->args.norm_epsilon);
}

static void accept(const Buffer *actual, const Buffer *expected, size_t first_byte, size_t bytes) {
  if (expected->host != NULL)
    memcpy(expected->host + first_byte, actual->host + first_byte, bytes);
}

/* Whether `actual` is the code of some value within `slack` of `exact`. That is within one code. */
static bool rounds_to(cubinet_dtype dtype, double exact, double slack, double actual) {
  return actual >= decode_value(dtype, encode_value(dtype, exact - slack)) &&
         actual <= decode_value(dtype, encode_value(dtype, exact + slack));
}

static bool verify_head(const WriteCase *test, Head at, const Expected *expected,
                        Verdict *verdict) {
  const AttentionCase *layer = &test->layer;
  const bool cached = at.section > 0, values = at.section == 2;
  const cubinet_dtype dtype = cached ? layer->spec.kv_dtype : layer->spec.dtype;
  const size_t channels = (size_t)channels_in(test, at.section), bits = format_bits(dtype);
  const size_t first =
      cached ? cache_row(layer, values, at.request, at.key, at.head)
             : (size_t)(at.row * layer->laid.q_token_stride + at.head * layer->laid.q_head_stride);
  double x[LARGEST_HEAD_DIM], codes[LARGEST_HEAD_DIM], largest = 0;
  compute_head(test, at, x);
  read_values(cached ? &layer->pool : &layer->q, dtype, first, channels, codes);
  accept(cached ? &layer->pool : &layer->q, cached ? &expected->pool : &expected->q,
         first * bits / 8, channels * bits / 8);
  for (size_t d = 0; d < channels; ++d)
    largest = fmax(largest, fabs(x[d]));

  for (int d = 0; d < (int)channels; ++d) {
    const size_t index = bits < 16 ? scale_index(layer, values, at.request, at.key, at.head, d) : 0;
    const double scale = bits < 16 ? float_at(&layer->scales, index, 1) : 1;
    if (bits < 16 && d == 0 &&
        (values ? layer->laid.v : layer->laid.k).scale_mode == CUBINET_SCALE_PER_TOKEN) {
      accept(&layer->scales, &expected->scales, index * sizeof(float), sizeof(float));
      if (!(fabs(scale * (dtype == CUBINET_INT8 ? 127 : 448) - largest) <= kCancellation * largest))
        return fail(verdict, "row %d, %c head %d: the scale is %g, for a largest value of %g",
                    at.row, "QKV"[at.section], at.head, scale, largest);
    }
    const double unit = scale == 0 ? 0 : 1 / scale;
    const double exact = x[d] * unit + (bits < 16 ? zero_point(layer, values, at.head, d) : 0);
    const bool any_number_will_do = scale == 0 && layer->spec.scales == PER_CHANNEL;
    if (any_number_will_do ? isnan(codes[d])
                           : !rounds_to(dtype, exact, kCancellation * largest * unit, codes[d]))
      return fail(verdict, "row %d, %c head %d, channel %d: %g is stored for %g", at.row,
                  "QKV"[at.section], at.head, d, codes[d], exact);
  }
  return true;
}

static bool verify_token(const WriteCase *test, Head at, const Expected *expected,
                         Verdict *verdict) {
  const int64_t slot = ((const int64_t *)test->slots.host)[at.row];
  const bool stored =
      test->spec.by_slot ? slot >= 0 && slot < (int64_t)test->args.page_count * test->args.page_size
                         : at.key >= 0;
  for (at.section = 0; at.section < (stored ? SECTIONS : 1); ++at.section)
    for (at.head = 0; at.head < heads_in(test, at.section); ++at.head)
      if (!verify_head(test, at, expected, verdict))
        return false;
  return true;
}

/* Gives the buffer a host copy of all that the device holds now. Returns the one that it had, if
 * asked. */
static Buffer refresh(Buffer *buffer, bool keeps_old) {
  Buffer old = *buffer;
  if (buffer->host != NULL) {
    buffer->host = allocate(buffer->bytes, 1);
    buffer->period = buffer->bytes;
    (void)download(buffer);
  }
  if (keeps_old)
    return old;
  free(old.host);
  return (Buffer){0};
}

static bool is_unchanged(const Buffer *actual, const Buffer *expected) {
  const bool same =
      expected->host == NULL || memcmp(actual->host, expected->host, actual->bytes) == 0;
  free(expected->host);
  return same;
}

bool verify_write_case(WriteCase *test, Verdict *verdict) {
  AttentionCase *layer = &test->layer;
  const AttentionSpec *spec = &layer->spec;
  await_attention_case(layer);
  const Expected expected = {refresh(&layer->q, !spec->timed), refresh(&layer->pool, !spec->timed),
                             refresh(&layer->scales, !spec->timed)};
  const int spacing = spec->timed ? (int)test->args.q_count / SAMPLED_TOKENS + 1 : 1;
  bool right = true;
  for (int request = 0; request < spec->batch; ++request)
    for (int query = 0; query < queries_of(spec, request) && right; query += spacing)
      right = verify_token(test,
                           (Head){0, first_query_of(layer, request) + query, request,
                                  spec->lengths[request] - queries_of(spec, request) + query},
                           &expected, verdict);
  /* With slots, the rows that no request owns are tokens too. */
  const int spare_rows[] = {0, (int)test->args.q_count - 1};
  for (int i = 0; i < 2 && right && test->spec.by_slot && spec->queries != NULL; ++i)
    right = verify_token(test, (Head){.row = spare_rows[i]}, &expected, verdict);
  const int unchanged = is_unchanged(&layer->q, &expected.q) +
                        is_unchanged(&layer->pool, &expected.pool) +
                        is_unchanged(&layer->scales, &expected.scales);
  return right && (unchanged == 3 || fail(verdict, "memory outside the new tokens was written"));
}

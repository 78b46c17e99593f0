/* Times decode attention. A case's name is its whole description:
 *
 *   decode/CACHE/<q heads>q<kv heads>kv/d<head dim>/p<page size>/<batch>x<context>
 *
 * Queries are bf16, unless the cache is fp16. The last part may also be "ragged" or "mixed".
 * Options may follow; see parse_options. */
#include <stdio.h>
#include <stdlib.h>

#include "cli/rows.h"
#include "harness/attention_case.h"
#include "harness/families.h"
#include "harness/timing.h"
#include "reference/formats.h"

#define DECODE_CASES(cache)                                                                        \
  "decode/" cache "/32q8kv/d128/p64/1x1024", "decode/" cache "/32q8kv/d128/p64/1x8192",            \
      "decode/" cache "/32q8kv/d128/p64/1x131072", "decode/" cache "/32q8kv/d128/p64/8x4096",      \
      "decode/" cache "/32q8kv/d128/p64/32x2048", "decode/" cache "/32q8kv/d128/p64/64x4096",      \
      "decode/" cache "/32q8kv/d128/p64/256x1024", "decode/" cache "/64q8kv/d128/p64/1x8192",      \
      "decode/" cache "/64q8kv/d128/p64/16x8192", "decode/" cache "/64q8kv/d128/p64/128x2048",     \
      "decode/" cache "/8q1kv/d128/p64/32x4096", "decode/" cache "/16q8kv/d256/p64/32x4096",       \
      "decode/" cache "/32q8kv/d128/p64/ragged", "decode/" cache "/32q8kv/d128/p16/8x4096",        \
      "decode/" cache "/32q8kv/d128/p16/64x4096", "decode/" cache "/32q8kv/d128/p64/mixed",        \
      "decode/" cache "/32q8kv/d128/p64/17x4096"

const char *const decode_cases[] = {DECODE_CASES("bf16"), DECODE_CASES("e4m3"), NULL};

enum { UNEVEN_BATCH = 64, MOST_REQUESTS = 4096, SAMPLED_ROWS = 4 };

/* A serving mix, in units of 64 tokens. */
static const int mixed_lengths[UNEVEN_BATCH] = {
    59, 32, 110, 88, 23, 108, 14, 26, 18, 13, 118, 43, 12, 119, 117, 178, 14, 33, 11, 76, 9,  93,
    22, 34, 34,  31, 26, 40,  88, 72, 53, 41, 13,  96, 38, 37,  33,  22,  38, 46, 8,  2,  44, 57,
    5,  24, 9,   15, 62, 18,  8,  27, 33, 86, 4,   4,  63, 92,  8,   21,  14, 11, 3,  66};

typedef struct DecodeShape {
  AttentionSpec spec;
  int lengths[MOST_REQUESTS];
  bool plain; /* it has no options */
} DecodeShape;

/* Each of these moves `*text` past what it reads. */
static bool take_word(const char **text, const char *word) {
  if (strncmp(*text, word, strlen(word)) != 0)
    return false;
  *text += strlen(word);
  return true;
}

static bool take_number(const char **text, long min, long max, int *number, const char *then) {
  char *end = NULL;
  const long value = strtol(*text, &end, 10);
  if (end == *text || value < min || value > max)
    return false;
  *number = (int)value;
  *text = end;
  return take_word(text, then);
}

static bool parse_options(const char *text, AttentionSpec *spec) {
  int cap = 0;
  while (*text != '\0') {
    bool valid = true;
    if (take_word(&text, "/bound"))
      valid = take_number(&text, 1, 1 << 24, &spec->max_kv_len, "");
    else if (take_word(&text, "/window"))
      valid = take_number(&text, 1, 1 << 24, &spec->window, "");
    else if (take_word(&text, "/cap"))
      valid = take_number(&text, 1, 1000, &cap, "");
    else if (take_word(&text, "/sinks"))
      spec->sinks = true;
    else if (take_word(&text, "/alibi"))
      spec->alibi = true;
    else if (take_word(&text, "/invariant"))
      spec->invariant = true;
    else if (take_word(&text, "/offsets"))
      spec->addressing = BY_OFFSET;
    else if ((valid = take_word(&text, "/hnd")))
      spec->layout = HEAD_MAJOR;
    if (!valid)
      return false;
  }
  spec->soft_cap = (float)cap;
  return true;
}

static bool parse_lengths(const char *text, DecodeShape *shape) {
  const bool ragged = take_word(&text, "ragged"), mixed = !ragged && take_word(&text, "mixed");
  int context = 512;
  shape->spec.batch = UNEVEN_BATCH;
  if (!ragged && !mixed &&
      !(take_number(&text, 1, MOST_REQUESTS, &shape->spec.batch, "x") &&
        take_number(&text, 1, 1 << 24, &context, "")))
    return false;
  for (int i = 0; i < shape->spec.batch; ++i)
    shape->lengths[i] = mixed ? 64 * mixed_lengths[i] : ragged && i == 0 ? 65536 : context;
  shape->plain = *text == '\0';
  return parse_options(text, &shape->spec);
}

static bool parse_case(const char *text, DecodeShape *shape) {
  AttentionSpec *spec = &shape->spec;
  *spec = (AttentionSpec){.lengths = shape->lengths, .lse = NO_LSE, .timed = true};
  if (!take_word(&text, "decode/"))
    return false;
  for (cubinet_dtype dtype = CUBINET_FP16; dtype <= CUBINET_E4M3 && spec->kv_dtype == 0; ++dtype)
    if (take_word(&text, cubinet_dtype_name(dtype)))
      spec->kv_dtype = dtype;
  spec->dtype = spec->kv_dtype == CUBINET_FP16 ? CUBINET_FP16 : CUBINET_BF16;
  int q_heads = 0;
  if (spec->kv_dtype == 0 || !take_word(&text, "/") ||
      !take_number(&text, 1, 4096, &q_heads, "q") ||
      !take_number(&text, 1, q_heads, &spec->kv_heads, "kv/d") || q_heads % spec->kv_heads != 0 ||
      !take_number(&text, 1, 1024, &spec->head_dim, "/p") ||
      !take_number(&text, 0, 1 << 20, &spec->page_size, "/"))
    return false;
  spec->q_per_kv = q_heads / spec->kv_heads;
  return parse_lengths(text, shape);
}

bool is_decode_case(const char *name) {
  DecodeShape shape;
  return parse_case(name, &shape);
}

/* Of the visible keys. */
static size_t cache_bytes(const AttentionSpec *spec) {
  size_t tokens = 0;
  for (int i = 0; i < spec->batch; ++i)
    tokens += (size_t)(spec->window > 0 && spec->window < spec->lengths[i] ? spec->window
                                                                           : spec->lengths[i]);
  return 2 * tokens * (size_t)spec->kv_heads * (size_t)spec->head_dim *
         format_bytes(spec->kv_dtype);
}

static char *describe_in_json(const DecodeShape *shape) {
  const AttentionSpec *spec = &shape->spec;
  char *text = NULL;
  size_t size = 0;
  FILE *json = open_memstream(&text, &size);
  if (json == NULL)
    give_up("no host memory for a description");
  fprintf(json,
          "{\"dtype\": \"%s\", \"kv_dtype\": \"%s\", \"q_heads\": %d, \"kv_heads\": %d, "
          "\"head_dim\": %d, \"page_size\": %d, \"plain\": %s, \"lengths\": [",
          cubinet_dtype_name(spec->dtype), cubinet_dtype_name(spec->kv_dtype),
          spec->kv_heads * spec->q_per_kv, spec->kv_heads, spec->head_dim, spec->page_size,
          shape->plain ? "true" : "false");
  for (int i = 0; i < spec->batch; ++i)
    fprintf(json, "%d%s", spec->lengths[i], i + 1 < spec->batch ? ", " : "]}");
  fclose(json);
  return text;
}

typedef struct Rotation {
  AttentionCase *copies;
  Verdict *verdict;
} Rotation;

static void queue_decode(void *context, int copy) {
  const Rotation *rotation = context;
  launch_attention_case(&rotation->copies[copy], rotation->verdict);
}

static void measure(AttentionCase *copies, int count, size_t bytes, Result *result) {
  result->kernel = kernel_at(copies[0].plan.launches[0].kernel).name;
  result->bytes = (double)bytes;
  result->us = time_calls(queue_decode, &(Rotation){copies, &result->verdict}, count);
  DriverAddress *pools = allocate((size_t)count, sizeof *pools);
  for (int i = 0; i < count; ++i)
    pools[i] = copies[i].pool.device;
  result->floor_us = time_read_floor(pools, count, bytes);
  free(pools);
  verify_attention_case(&copies[0], SAMPLED_ROWS, &result->verdict);
}

void bench_decode(const char *kernel_name, Random *random, Result *result) {
  DecodeShape shape;
  if (!parse_case(result->name, &shape))
    give_up("%s is no decode case", result->name);
  result->request = describe_in_json(&shape);
  shape.spec.kernel_name = kernel_name;
  const size_t bytes = cache_bytes(&shape.spec);
  const int count = copies_for(bytes);
  AttentionCase *copies = allocate((size_t)count, sizeof *copies);
  bool created = true;
  for (int i = 0; i < count && created; ++i) {
    created = create_attention_case(&copies[i], &shape.spec, random, &result->verdict);
    shape.spec.workspace = &copies[0].workspace;
  }
  if (created)
    measure(copies, count, bytes, result);
  for (int i = 0; i < count; ++i)
    destroy_attention_case(&copies[i]);
  free(copies);
}

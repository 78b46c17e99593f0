/* Times a benchmark case: attention beside a kernel that only reads its cache, or the cache write
 * beside a copy of as many bytes. */
#include <stdio.h>
#include <stdlib.h>

#include "check/attention/bench_cases.h"
#include "check/cache_write/case.h"
#include "check/formats.h"
#include "check/operator.h"
#include "check/timing.h"
#include "cli/rows.h"

enum { SAMPLED_HEADS = 4 };

static size_t token_channels(const AttentionSpec *spec) {
  return (size_t)spec->kv_heads * (size_t)(spec->head_dim + (spec->latent ? 0 : spec->head_dim_v));
}

static size_t token_bytes(const AttentionSpec *spec) {
  const size_t scales =
      spec->scales == PER_TOKEN ? (size_t)spec->kv_heads * (spec->latent ? 1 : 2) : 0;
  return token_channels(spec) * format_bits(spec->kv_dtype) / 8 + scales * sizeof(float);
}

/* Of the visible keys. */
static size_t cache_bytes(const AttentionSpec *spec) {
  size_t tokens = 0;
  for (int i = 0; i < spec->batch; ++i) {
    const int reach = spec->window + queries_of(spec, i) - 1;
    tokens += (size_t)(spec->window > 0 && reach < spec->lengths[i] ? reach : spec->lengths[i]);
  }
  return tokens * token_bytes(spec);
}

static size_t query_count(const AttentionSpec *spec) {
  size_t count = 0;
  for (int i = 0; i < spec->batch; ++i)
    count += (size_t)queries_of(spec, i);
  return count;
}

static size_t query_bytes(const AttentionSpec *spec) {
  return 2 * query_count(spec) * (size_t)(spec->kv_heads * spec->q_per_kv) * (size_t)spec->head_dim;
}

static char *describe_in_json(const BenchCase *shape) {
  const AttentionSpec *spec = &shape->spec;
  char *text = NULL;
  size_t size = 0;
  FILE *json = open_memstream(&text, &size);
  if (json == NULL)
    give_up("no host memory for a description");
  fprintf(json,
          "{\"dtype\": \"%s\", \"kv_dtype\": \"%s\", \"q_heads\": %d, \"kv_heads\": %d, "
          "\"head_dim\": %d, \"page_size\": %d, \"q_len\": %d, \"plain\": %s, \"lengths\": [",
          cubinet_dtype_name(spec->dtype), cubinet_dtype_name(spec->kv_dtype),
          spec->kv_heads * spec->q_per_kv, spec->kv_heads, spec->head_dim, spec->page_size,
          spec->q_len,
          shape->plain && (spec->latent || spec->head_dim == spec->head_dim_v) ? "true" : "false");
  for (int i = 0; i < spec->batch; ++i)
    fprintf(json, "%d%s", spec->lengths[i], i + 1 < spec->batch ? ", " : "]}");
  fclose(json);
  return text;
}

typedef struct Rotation {
  void *copies;
  Verdict *verdict;
} Rotation;

static void queue_attention(void *context, int copy) {
  const Rotation *rotation = context;
  launch_attention_case((AttentionCase *)rotation->copies + copy, rotation->verdict);
}

static void queue_write(void *context, int copy) {
  const Rotation *rotation = context;
  launch_write_case((WriteCase *)rotation->copies + copy, rotation->verdict);
}

static const char *main_kernel(const cubinet_plan *plan) {
  return kernel_at(plan->launches[plan->main_launch].kernel).name;
}

static void bench_attention(AttentionSpec spec, Random *random, Result *result) {
  const size_t bytes = cache_bytes(&spec);
  const int count = copies_for(bytes + (spec.q_len > 1 ? query_bytes(&spec) : 0));
  AttentionCase *copies = allocate((size_t)count, sizeof *copies);
  bool created = true;
  for (int i = 0; i < count && created; ++i) {
    created = create_attention_case(&copies[i], &spec, random, &result->verdict);
    spec.workspace = &copies[0].workspace;
  }
  if (created) {
    result->kernel = main_kernel(&copies[0].plan);
    result->bytes = (double)bytes;
    result->us = time_calls(queue_attention, &(Rotation){copies, &result->verdict}, count);
    verify_attention_case(&copies[0], SAMPLED_HEADS, &result->verdict);
    result->floor_us = time_read_floor(bytes);
  }
  for (int i = 0; i < count; ++i)
    destroy_attention_case(&copies[i]);
  free(copies);
}

/* From a fused buffer, with the RoPE of a Llama layer or, if latent, of DeepSeek's. */
static void bench_write(AttentionSpec layer, Random *random, Result *result) {
  const WriteSpec spec = {layer, layer.kernel_name,
                          .rope_dim = layer.head_dim - (layer.latent ? layer.head_dim_v : 0),
                          .neox = !layer.latent, .fused = true};
  const size_t inputs = 2 * token_channels(&layer);
  const size_t bytes =
      2 * query_bytes(&layer) + query_count(&layer) * (inputs + token_bytes(&layer));
  const int count = copies_for(bytes);
  WriteCase *copies = allocate((size_t)count, sizeof *copies);
  bool created = true;
  for (int i = 0; i < count && created; ++i)
    created = create_write_case(&copies[i], &spec, random, &result->verdict);
  if (created) {
    result->kernel = main_kernel(&copies[0].plan);
    result->bytes = (double)bytes;
    result->us = time_calls(queue_write, &(Rotation){copies, &result->verdict}, count);
    verify_write_case(&copies[0], &result->verdict);
    result->floor_us = time_copy(bytes / 2);
  }
  for (int i = 0; i < count; ++i)
    destroy_write_case(&copies[i]);
  free(copies);
}

void bench_layer(const char *kernel_name, Random *random, Result *result) {
  BenchCase shape;
  if (!parse_case(result->name, &shape))
    give_up("%s is no benchmark case", result->name);
  shape.spec.kernel_name = kernel_name;
  if (!shape.writes)
    result->request = describe_in_json(&shape);
  (shape.writes ? bench_write : bench_attention)(shape.spec, random, result);
}

/* Times attention beside a kernel that only reads its KV cache. */
#include "check/attention/bench_cases.h"
#include "check/attention/entry.h"
#include "check/sparse/latent.h"
#include "check/timing.h"

enum { SAMPLED_HEADS = 4 };

/* Of the visible keys, with shared ones counted once. */
static size_t cache_bytes(const AttentionSpec *spec) {
  size_t tokens = 0;
  for (int i = 0; i < spec->batch; ++i) {
    const int reach = spec->selected != 0 ? spec->selected * spec->selected_block
                                          : spec->window + queries_of(spec, i) - 1;
    const int own = spec->lengths[i] - (spec->prefixes != NULL ? spec->prefixes[i].tokens : 0);
    tokens += (size_t)(spec->window + spec->selected > 0 && reach < own ? reach : own);
  }
  return tokens * token_bytes(spec);
}

static json_t *request_json(const BenchCase *shape) {
  const AttentionSpec *spec = &shape->spec;
  json_t *lengths = json_array();
  for (int i = 0; i < spec->batch; ++i)
    json_array_append_new(lengths, json_integer(spec->lengths[i]));
  return json_pack("{s:s, s:s, s:i, s:i, s:i, s:i, s:i, s:b, s:o}", "dtype",
                   cubinet_dtype_name(spec->dtype), "kv_dtype", cubinet_dtype_name(spec->kv_dtype),
                   "q_heads", spec->kv_heads * spec->q_per_kv, "kv_heads", spec->kv_heads,
                   "head_dim", spec->head_dim, "page_size", spec->page_size, "q_len", spec->q_len,
                   "plain", shape->plain && (spec->latent || spec->head_dim == spec->head_dim_v),
                   "lengths", lengths);
}

static void queue_attention(void *context, int copy) {
  const Copies *copies = context;
  launch_attention_case((AttentionCase *)copies->cases + copy, copies->verdict);
}

static void bench_layer(AttentionSpec spec, Random *random, Result *result) {
  const size_t bytes = cache_bytes(&spec);
  const int count = copies_for(bytes + (spec.q_len > 1 ? query_bytes(&spec) : 0));
  AttentionCase *copies = allocate((size_t)count, sizeof *copies);
  bool created = true;
  for (int i = 0; i < count && created; ++i) {
    created = create_attention_case(&copies[i], &spec, random, &result->verdict);
    spec.workspace = &copies[0].workspace;
  }
  if (created) {
    result->kernel = main_kernel(&copies[0].plan).name;
    result->bytes = (double)bytes;
    result->us = time_calls(queue_attention, &(Copies){copies, &result->verdict}, count);
    verify_attention_case(&copies[0], SAMPLED_HEADS, &result->verdict);
    result->floor_us = time_read_floor(bytes);
  }
  for (int i = 0; i < count; ++i)
    destroy_attention_case(&copies[i]);
  free(copies);
}

static bool is_case(const char *name) {
  BenchCase shape;
  return is_sparse_latent_case(name) || (parse_case(name, &shape) && !shape.writes);
}

static void bench(const char *kernel_name, Random *random, Result *result) {
  BenchCase shape;
  if (!parse_case(result->name, &shape)) {
    (is_sparse_latent_case(result->name) ? bench_sparse_latent : bench_host_time)(kernel_name,
                                                                                  random, result);
    return;
  }
  shape.spec.kernel_name = kernel_name;
  result->request = request_json(&shape);
  bench_layer(shape.spec, random, result);
}

const Checks attention_checks = {
    (const Role[]){{"decode", check_decode},
                   {"combine", check_combine},
                   {"common_combine", check_common_combine},
                   {"shared_common_combine", check_shared_common_combine},
                   {"options_combine", check_options_combine},
                   {"shared_options_combine", check_shared_options_combine},
                   {"latent", check_latent},
                   {"latent_combine", check_latent_combine},
                   {"append", check_append},
                   {"schedule", check_append_helper},
                   {"append_combine", check_append_helper},
                   {"lists", check_lists},
                   {"sparse_latent", check_sparse_latent},
                   {NULL}},
    usual_attention_cases, is_case, bench};

/* The cases that every cache_write entry must pass, and its benchmark. */
#include "check/attention/bench_cases.h"
#include "check/busy.h"
#include "check/cache_write/case.h"
#include "check/operator.h"
#include "check/timing.h"

typedef struct Entry {
  cubinet_kernel kernel;
  int head_dim;
  bool serves_latent;
  Random *random;
  Verdict *verdict;
} Entry;

/* A case's layer is one of attention, which stops earlier for integer caches. */
static int largest_head_dim(const Entry *entry, cubinet_dtype kv_dtype) {
  const int limit = kv_dtype == CUBINET_INT4 ? 256 : kv_dtype == CUBINET_INT8 ? 512 : 576;
  return limit < entry->head_dim ? limit : entry->head_dim;
}

static void queue_case(const void *test, Verdict *verdict) {
  launch_write_case(test, verdict);
}

static void run_case(const Entry *entry, const char *name, WriteSpec spec) {
  static const int lengths[] = {40, 3, 17, 16, 1}, queries[] = {9, 3, 0, 1, 2};
  if (entry->verdict->outcome == FAILED)
    return;
  AttentionSpec *layer = &spec.layer;
  spec.kernel_name = entry->kernel.name;
  layer->dtype = find_property(&entry->kernel, "dtype")->max;
  layer->kv_dtype = layer->kv_dtype != 0 ? layer->kv_dtype : layer->dtype;
  layer->head_dim =
      layer->head_dim != 0 ? layer->head_dim : largest_head_dim(entry, layer->kv_dtype);
  layer->kv_heads = layer->latent ? 1 : layer->kv_heads != 0 ? layer->kv_heads : 2;
  layer->q_per_kv = layer->q_per_kv != 0 ? layer->q_per_kv : 3;
  layer->sm_budget = 1;
  if (layer->batch == 0) {
    layer->batch = COUNT(lengths);
    layer->lengths = lengths;
    layer->queries = layer->q_len == 0 ? queries : NULL;
  }
  WriteCase test;
  Verdict verdict = {0};
  const Call call = {"the write",
                     queue_case,
                     &test,
                     &test.args.flags,
                     {&test.layer.q, &test.layer.pool, &test.layer.scales}};
  if (!(create_write_case(&test, &spec, entry->random, &verdict) &&
        check_when_busy(&call, &verdict) && launch_write_case(&test, &verdict) &&
        verify_write_case(&test, &verdict)))
    fail(entry->verdict, "case \"%s\": %s", name, verdict.reason);
  destroy_write_case(&test);
}

static void check_steps(const Entry *entry) {
  const struct {
    const char *name;
    WriteSpec spec;
  } cases[] = {
      {"a plain copy", {{.page_size = 16}}},
      {"K and V by slot", {{.page_size = 16, .q_len = 2}, .by_slot = true, .no_q = true}},
      {"int32 with a bias",
       {{.page_size = 1, .kv_heads = 5, .q_per_kv = 7},
        .int32 = true,
        .bias = true,
        .fused = true}},
      {"a norm", {{.head_dim = 80, .layout = HEAD_MAJOR}, .norm = true}},
      {"RoPE far out", {{.page_size = 7}, .rope_dim = entry->head_dim, .first_position = 1000000}},
      {"NeoX far out",
       {{.head_dim = 128}, .rope_dim = 128, .neox = true, .first_position = 1000000}},
      {"partial NeoX by table",
       {{.head_dim = 80, .head_dim_v = 8}, .rope_dim = 20, .neox = true, .tables = true}},
      {"tables of 16 bits",
       {{.wide = true, .addressing = BY_ROW},
        .rope_dim = 64,
        .tables = true,
        .narrow_tables = true}},
      {"fewer slots than tokens",
       {{.page_size = 16, .q_len = 2}, .by_slot = true, .few_slots = true}},
      {"a norm after RoPE",
       {{.page_size = 16}, .rope_dim = 64, .norm = true, .norm_after_rope = true}},
      {"int8 by channel",
       {{.kv_dtype = CUBINET_INT8, .scales = PER_CHANNEL, .page_size = 16, .layout = ONE_POOL}}},
      {"e4m3 subnormals", {{.kv_dtype = CUBINET_E4M3, .scales = PER_HEAD, .small_codes = true}}},
      {"dynamic int8",
       {{.kv_dtype = CUBINET_INT8, .scales = PER_TOKEN, .page_size = 16, .padded = true}}},
      {"dynamic e4m3",
       {{.kv_dtype = CUBINET_E4M3, .scales = PER_TOKEN, .addressing = BY_OFFSET_ALONE}}},
      {"int4", {{.kv_dtype = CUBINET_INT4, .scales = PER_CHANNEL, .page_size = 16}}},
  };
  for (int i = 0; i < COUNT(cases); ++i)
    run_case(entry, cases[i].name, cases[i].spec);
}

/* Calibration gives a scale of zero to what was always zero, which must then read as zero. */
static void check_zero_scales(const Entry *entry) {
  static const Scales modes[] = {PER_TENSOR, PER_HEAD, PER_CHANNEL};
  for (cubinet_dtype kv_dtype = CUBINET_INT8; kv_dtype <= CUBINET_INT4; ++kv_dtype)
    for (int i = 0; i < COUNT(modes); ++i)
      run_case(entry, "scales of zero",
               (WriteSpec){{.kv_dtype = kv_dtype, .scales = modes[i]}, .zero_scales = true});
}

/* DeepSeek's, from one input and from two. */
static void check_latent_rows(const Entry *entry) {
  for (int i = 0; i < 4; ++i)
    run_case(entry, "latent",
             (WriteSpec){{.kv_dtype = i < 2 ? 0 : CUBINET_E4M3,
                          .head_dim_v = 512,
                          .page_size = 16,
                          .latent = true},
                         .rope_dim = 64,
                         .neox = i == 1,
                         .norm = i != 2,
                         .joined = i % 2 != 0});
}

/* Enough requests for three levels of the search for a token's. */
static void check_large_batch(const Entry *entry) {
  int lengths[1100], queries[COUNT(lengths)];
  for (int i = 0; i < COUNT(lengths); ++i) {
    queries[i] = one_in(entry->random, 8) ? 1 + random_below(entry->random, 2) : i == 0;
    lengths[i] = queries[i] + random_below(entry->random, 3);
  }
  run_case(entry, "large batch",
           (WriteSpec){{.batch = COUNT(lengths),
                        .lengths = lengths,
                        .queries = queries,
                        .kv_heads = 1,
                        .q_per_kv = 1,
                        .head_dim = 16,
                        .page_size = 2},
                       .rope_dim = 16});
}

static void check_random(const Entry *entry) {
  static const cubinet_dtype formats[] = {0, CUBINET_INT8, CUBINET_E4M3, CUBINET_INT4};
  static const int page_sizes[] = {0, 1, 7, 16, 64};
  Random *random = entry->random;
  WriteSpec spec = {0};
  AttentionSpec *layer = &spec.layer;
  layer->kv_dtype = formats[random_below(random, COUNT(formats))];
  const bool nibbles = layer->kv_dtype == CUBINET_INT4;
  const int step = nibbles                ? 32
                   : layer->kv_dtype != 0 ? 16
                                          : 8,
            steps = largest_head_dim(entry, layer->kv_dtype) / step;
  layer->head_dim = step * (1 + random_below(random, steps));
  layer->head_dim_v = one_in(random, 2) ? 0 : step * (1 + random_below(random, steps));
  layer->kv_heads = 1 + random_below(random, 9);
  layer->q_per_kv = 1 + random_below(random, 5);
  layer->q_len = random_below(random, 3);
  layer->page_size = page_sizes[random_below(random, COUNT(page_sizes))];
  layer->layout = (CacheLayout)random_below(random, layer->page_size > 0 ? LAYOUT_COUNT : ONE_POOL);
  layer->addressing = (Addressing)random_below(random, 4);
  layer->scales = (Scales)random_below(random, nibbles ? PER_TOKEN : SCALES_COUNT);
  spec.rope_dim = one_in(random, 4) ? 0 : 2 + 2 * random_below(random, layer->head_dim / 2);
  spec.first_position = one_in(random, 2) ? 0 : 100;
  bool *const switches[] = {&layer->padded, &layer->k_per_head,    &layer->symmetric, &spec.neox,
                            &spec.tables,   &spec.fused,           &spec.int32,       &spec.bias,
                            &spec.norm,     &spec.norm_after_rope, &spec.by_slot,     &spec.no_q,
                            &layer->wide,   &spec.narrow_tables,   &spec.few_slots};
  for (int i = 0; i < COUNT(switches); ++i)
    *switches[i] = one_in(random, 2);
  layer->latent = entry->serves_latent && layer->head_dim_v <= layer->head_dim && one_in(random, 2);
  spec.joined = layer->latent && layer->head_dim_v % layer->head_dim != 0 && one_in(random, 2);
  spec.by_slot &= layer->page_size > 0 && layer->layout != ONE_POOL;
  run_case(entry, "random", spec);
}

static void check_write(int index, Random *random, Verdict *verdict) {
  Entry entry = {kernel_at(index), 0, false, random, verdict};
  entry.head_dim = find_property(&entry.kernel, "head_dim")->max;
  entry.serves_latent = find_property(&entry.kernel, "latent")->max != 0;
  check_steps(&entry);
  check_zero_scales(&entry);
  if (entry.serves_latent)
    check_latent_rows(&entry);
  check_large_batch(&entry);
  for (int i = 0; i < 40; ++i)
    check_random(&entry);
}

static void queue_write(void *context, int copy) {
  const Copies *copies = context;
  launch_write_case((WriteCase *)copies->cases + copy, copies->verdict);
}

/* From a fused buffer, with the RoPE of a Llama layer or, if latent, of DeepSeek's. The floor is a
 * copy of as many bytes. */
static void bench(const char *kernel_name, Random *random, Result *result) {
  BenchCase shape;
  parse_case(result->name, &shape);
  const AttentionSpec layer = shape.spec;
  const WriteSpec spec = {layer, kernel_name,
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
    result->kernel = main_kernel(&copies[0].plan).name;
    result->bytes = (double)bytes;
    result->us = time_calls(queue_write, &(Copies){copies, &result->verdict}, count);
    verify_write_case(&copies[0], &result->verdict);
    result->floor_us = time_copy(bytes / 2);
  }
  for (int i = 0; i < count; ++i)
    destroy_write_case(&copies[i]);
  free(copies);
}

static bool is_case(const char *name) {
  BenchCase shape;
  return parse_case(name, &shape) && shape.writes;
}

#define LLAMA(cache) "write/" cache "/32q8kv/d128/p64/1x8192/q8192"

const Checks cache_write_checks = {(const Role[]){{"write", check_write}, {NULL}},
                                   (const char *const[]){LLAMA("bf16"), LLAMA("e4m3") "/token",
                                                         LLAMA("int8") "/token",
                                                         LLAMA("int4") "/channel", NULL},
                                   is_case, bench};

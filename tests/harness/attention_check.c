/* The cases that every attention entry must pass, derived from its row of the table. */
#include <stdio.h>
#include <stdlib.h>

#include "cli/rows.h"
#include "harness/attention_case.h"
#include "harness/families.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define LENGTHS(array) .batch = COUNT(array), .lengths = (array)

typedef struct Entry {
  cubinet_kernel kernel;
  int tile_tokens;
  int tile_heads;
  int required_helper; /* an index that each plan must contain, or -1 */
  Random *random;
  Verdict *verdict;
} Entry;

static int property(const Entry *entry, const char *name) {
  return find_property(&entry->kernel, name)->max;
}

/* Runs the call once more as a graph, captured while all lengths were zero, on a workspace with
 * other contents. The bits must not change. */
static bool replay_matches(AttentionCase *test, Verdict *verdict) {
  Buffer *lengths = test->lengths.host != NULL ? &test->lengths : &test->places;
  fill_device(lengths, 0);
  begin_capture();
  const bool launched = launch_attention_case(test, verdict);
  DriverGraphExec graph = end_capture();
  GPU_CALL(cuGraphLaunch, graph, gpu.stream);
  upload(lengths);
  fill_device(&test->out, POISON);
  fill_device(&test->workspace, 0x7e);
  GPU_CALL(cuGraphLaunch, graph, gpu.stream);
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  GPU_CALL(cuGraphExecDestroy, graph);

  unsigned char *eager = allocate(test->out.bytes, 1);
  memcpy(eager, test->out.host, test->out.bytes);
  const bool same = download(&test->out) && memcmp(eager, test->out.host, test->out.bytes) == 0;
  free(eager);
  return launched && (same || fail(verdict, "a graph replay gave other bits than the eager call"));
}

static bool uses_helper(const Entry *entry, const cubinet_plan *plan, Verdict *verdict) {
  return entry->required_helper < 0 ||
         (plan->launch_count > 1 && plan->launches[1].kernel == entry->required_helper) ||
         fail(verdict, "the call did not launch this kernel");
}

static bool is_valid(const AttentionCase *test, Verdict *verdict) {
  return cubinet_attention_validate(&test->args, gpu.stream) == CUBINET_OK ||
         fail(verdict, "%s", cubinet_last_error());
}

static void run_case(const Entry *entry, const char *name, AttentionSpec spec) {
  if (entry->verdict->outcome == FAILED)
    return;
  spec.kernel_name = entry->kernel.name;
  spec.dtype = property(entry, "dtype");
  spec.kv_dtype = property(entry, "kv_dtype");
  if (spec.head_dim == 0)
    spec.head_dim = property(entry, "head_dim");
  AttentionCase test;
  Verdict verdict = {0};
  if (!(create_attention_case(&test, &spec, entry->random, &verdict) &&
        uses_helper(entry, &test.plan, &verdict) && is_valid(&test, &verdict) &&
        launch_attention_case(&test, &verdict) && verify_attention_case(&test, 0, &verdict) &&
        replay_matches(&test, &verdict)))
    fail(entry->verdict, "case \"%s\": %s", name, verdict.reason);
  entry->verdict->error = fmax(entry->verdict->error, verdict.error);
  destroy_attention_case(&test);
}

/* Below, at and above a warp's tile, a step, and the depths at which a ring wraps. A small SM
 * budget makes long shares that cross requests; a large one cuts at every step. */
static void check_edges(const Entry *entry) {
  const int step = entry->tile_tokens, heads = entry->tile_heads;
  const int edges[] = {1,
                       0,
                       15,
                       16,
                       17,
                       step - 1,
                       step,
                       step + 1,
                       0,
                       2 * step - 1,
                       2 * step,
                       2 * step + 1,
                       3 * step,
                       2,
                       3 * step + 1,
                       5 * step - 1};
  run_case(entry, "full tile of heads",
           (AttentionSpec){LENGTHS(edges), .kv_heads = 2, .q_per_kv = heads, .page_size = 16});
  run_case(entry, "one head fewer",
           (AttentionSpec){LENGTHS(edges), .kv_heads = 2, .q_per_kv = heads - 1, .page_size = 1,
                           .sm_budget = 2, .layout = JOINT_ROWS, .scales = PER_HEAD,
                           .lse = BASE2_LSE, .peaked = true});
  run_case(entry, "one head more",
           (AttentionSpec){LENGTHS(edges), .kv_heads = 1, .q_per_kv = heads + 1, .page_size = 48,
                           .sm_budget = 5, .layout = ONE_POOL, .padded = true, .peaked = true});
  run_case(entry, "contiguous",
           (AttentionSpec){LENGTHS(edges), .kv_heads = 5, .q_per_kv = 1, .sm_budget = 1,
                           .layout = HEAD_MAJOR, .scales = PER_HEAD, .lse = NO_LSE,
                           .peaked = true});

  const int brief[] = {step + 1, 0, 1, step};
  run_case(entry, "short requests",
           (AttentionSpec){LENGTHS(brief), .kv_heads = 2, .q_per_kv = 3, .small_codes = true});
  run_case(entry, "largest group",
           (AttentionSpec){LENGTHS(brief), .kv_heads = 1, .q_per_kv = property(entry, "q_per_kv"),
                           .page_size = 128, .max_kv_len = 131072, .scales = NO_SCALES});

  /* A bf16 query may lie far outside fp16's range, in which 8-bit caches are multiplied. */
  const int exponent = property(entry, "dtype") == CUBINET_BF16 ? 40 : 8;
  for (int sign = -1; sign <= 1; sign += 2)
    run_case(entry, sign < 0 ? "tiny queries" : "huge queries",
             (AttentionSpec){LENGTHS(brief), .kv_heads = 1, .q_per_kv = 6, .page_size = 32,
                             .peaked = true, .query_exponent = sign * exponent});
}

/* Requests in two pieces, in a few, and in more than a warp has lanes to load at once. */
static void check_splits(const Entry *entry) {
  const int step = entry->tile_tokens;
  const int lengths[] = {step + 1, 140 * step + 5, 0, 5 * step, 9 * step - 1, 33 * step};
  run_case(entry, "long request",
           (AttentionSpec){LENGTHS(lengths), .kv_heads = 1, .q_per_kv = 3, .page_size = 544});
  run_case(entry, "batch-invariant",
           (AttentionSpec){.batch = 3,
                           .lengths = lengths + 2,
                           .kv_heads = 1,
                           .q_per_kv = 3,
                           .page_size = 32,
                           .sm_budget = 2,
                           .invariant = true,
                           .sinks = true});
  run_case(entry, "long shares",
           (AttentionSpec){.batch = 2,
                           .lengths = lengths + 4,
                           .kv_heads = 2,
                           .q_per_kv = 5,
                           .page_size = 64,
                           .sm_budget = 3,
                           .layout = HEAD_MAJOR,
                           .scales = PER_HEAD,
                           .padded = true,
                           .peaked = true});
}

/* A head dim one step under the tile's, and the smallest, in K and in V. */
static void check_head_dims(const Entry *entry) {
  const cubinet_property *dims = find_property(&entry->kernel, "head_dim");
  const int lengths[] = {entry->tile_tokens + 3, 7, 5 * entry->tile_tokens};
  const int pairs[][2] = {{dims->max - dims->multiple, dims->min},
                          {dims->min, dims->max - dims->multiple},
                          {dims->max, dims->max / 2 + dims->multiple}};
  for (int i = 0; i < COUNT(pairs); ++i)
    run_case(entry, "padded head dims",
             (AttentionSpec){LENGTHS(lengths), .head_dim = pairs[i][0], .head_dim_v = pairs[i][1],
                             .kv_heads = 2, .q_per_kv = 4, .page_size = 16, .sm_budget = 2,
                             .layout = (CacheLayout)(i + 1), .peaked = true});
}

/* Each option alone, so that no other hides it; check_random combines them. */
static void check_options(const Entry *entry) {
  const int step = entry->tile_tokens;
  const int lengths[] = {5 * step + 9, 0, step, 18, 2 * step + 1};
  const int keys[] = {step + 5, 3, step, 17, 0}, positions[] = {4 * step, 5, -1, 17, 9 * step};
  const struct {
    const char *name;
    AttentionSpec spec;
  } options[] = {
      {"window", {.window = step + 1, .page_size = 16}},
      {"chunk", {.chunk = 2 * step, .page_size = 7, .addressing = BY_OFFSET}},
      {"first keys", {.first_keys = keys, .addressing = BY_ROW}},
      {"causal positions", {.positions = positions, .causal = true, .addressing = BY_OFFSET_ALONE}},
      {"soft cap", {.soft_cap = 5, .peaked = true, .page_size = 1, .addressing = BY_ROW}},
      {"wide soft cap", {.soft_cap = 1e6F, .peaked = true, .addressing = BY_OFFSET}},
      {"ALiBi", {.alibi = true, .positions = positions, .page_size = 16}},
      {"sinks", {.sinks = true, .page_size = 16, .layout = ONE_POOL, .addressing = BY_OFFSET}},
  };
  for (int i = 0; i < COUNT(options); ++i) {
    AttentionSpec spec = options[i].spec;
    spec.batch = COUNT(lengths);
    spec.lengths = lengths;
    spec.kv_heads = 1;
    spec.q_per_kv = entry->tile_heads - 2;
    spec.sm_budget = 2;
    run_case(entry, options[i].name, spec);
  }
}

/* Enough requests for three levels of the search for a share. */
static void check_large_batch(const Entry *entry) {
  int lengths[1100];
  for (int i = 0; i < COUNT(lengths); ++i)
    lengths[i] = random_below(entry->random, i % 100 == 0 ? 6 * entry->tile_tokens : 3);
  run_case(entry, "large batch",
           (AttentionSpec){LENGTHS(lengths), .kv_heads = 1, .q_per_kv = 2, .page_size = 3,
                           .sm_budget = 20, .peaked = true});
}

static bool one_in(Random *random, int count) {
  return random_below(random, count) == 0;
}

static int random_head_dim(const Entry *entry) {
  const cubinet_property *dims = find_property(&entry->kernel, "head_dim");
  const int steps =
      one_in(entry->random, 2) ? 0 : random_below(entry->random, dims->max / dims->multiple);
  return dims->max - steps * dims->multiple;
}

static void check_random(const Entry *entry) {
  static const int page_sizes[] = {0, 0, 1, 7, 16, 32, 64, 128, 256, 1056};
  Random *random = entry->random;
  int lengths[6], keys[COUNT(lengths)], positions[COUNT(lengths)];
  for (int i = 0; i < COUNT(lengths); ++i) {
    lengths[i] = random_below(random, entry->tile_tokens << random_below(random, 5));
    keys[i] = random_below(random, lengths[i] + 3);
    positions[i] = random_below(random, 2 * lengths[i] + 3) - 2;
  }
  AttentionSpec spec = {.lengths = lengths};
  spec.batch = 1 + random_below(random, COUNT(lengths));
  spec.kv_heads = 1 + random_below(random, 2);
  spec.q_per_kv = 1 + random_below(random, 2 * entry->tile_heads + 4);
  spec.head_dim = random_head_dim(entry);
  spec.head_dim_v = one_in(random, 3) ? random_head_dim(entry) : 0;
  spec.page_size = page_sizes[random_below(random, COUNT(page_sizes))];
  spec.sm_budget = random_below(random, 12);
  spec.layout = (CacheLayout)random_below(random, spec.page_size > 0 ? LAYOUT_COUNT : ONE_POOL);
  spec.addressing = (Addressing)random_below(random, 4);
  spec.scales = (Scales)random_below(random, 3);
  spec.lse = (LseMode)random_below(random, 3);
  spec.first_keys = one_in(random, 3) ? keys : NULL;
  spec.positions = one_in(random, 3) ? positions : NULL;
  spec.window = one_in(random, 3) ? 1 + random_below(random, 6 * entry->tile_tokens) : 0;
  spec.chunk = one_in(random, 4) ? 1 + random_below(random, 6 * entry->tile_tokens) : 0;
  spec.soft_cap = one_in(random, 3) ? (float)(1 + random_below(random, 50)) : 0;
  bool *const switches[] = {&spec.causal, &spec.invariant, &spec.alibi,
                            &spec.sinks,  &spec.padded,    &spec.peaked};
  for (int i = 0; i < COUNT(switches); ++i)
    *switches[i] = one_in(random, 2);
  run_case(entry, "random", spec);
}

static Entry make_entry(int index, int required_helper, Random *random, Verdict *verdict) {
  Entry entry = {kernel_at(index), .required_helper = required_helper, random, verdict};
  entry.tile_tokens = property(&entry, "tile_tokens");
  entry.tile_heads = property(&entry, "tile_heads");
  return entry;
}

void check_decode(int index, Random *random, Verdict *verdict) {
  const Entry entry = make_entry(index, -1, random, verdict);
  check_edges(&entry);
  check_splits(&entry);
  check_head_dims(&entry);
  check_options(&entry);
  check_large_batch(&entry);
  for (int i = 0; i < 6; ++i)
    check_random(&entry);
}

/* It cannot be forced, so it runs behind the first and the last decode kernel of its target. */
void check_combine(int index, Random *random, Verdict *verdict) {
  int ends[2] = {-1, -1};
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    if (strcmp(kernel.role, "decode") == 0 && strcmp(kernel.target, kernel_at(index).target) == 0)
      ends[ends[0] >= 0] = i;
  }
  if (ends[0] < 0)
    fail(verdict, "its target has no decode kernel");
  for (int i = 0; i < 2 && ends[i] >= 0; ++i) {
    const Entry entry = make_entry(ends[i], index, random, verdict);
    check_splits(&entry);
  }
}

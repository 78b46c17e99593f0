#include "check/attention/entry.h"

#include <stdlib.h>

#include "check/busy.h"

int property(const Entry *entry, const char *name) {
  return find_property(&entry->kernel, name)->max;
}

Entry make_entry(int index, Random *random, Verdict *verdict) {
  Entry entry = {kernel_at(index), .required_helper = -1, .random = random, verdict};
  entry.tile_tokens = property(&entry, "tile_tokens");
  entry.tile_rows = property(&entry, "tile_rows");
  return entry;
}

/* Runs the call once more as a graph, captured while all lengths and offsets were zero, on a
 * workspace with other contents. The bits must not change. */
static bool replay_matches(AttentionCase *test, Verdict *verdict) {
  Buffer *lengths = test->wide_lengths.host != NULL ? &test->wide_lengths
                    : test->lengths.host != NULL    ? &test->lengths
                                                    : &test->places;
  fill_device(lengths, 0);
  fill_device(&test->q_offsets, 0);
  begin_capture();
  const bool launched = launch_attention_case(test, verdict);
  DriverGraphExec graph = end_capture();
  GPU_CALL(cuGraphLaunch, graph, gpu.stream);
  upload(lengths);
  if (test->spec.queries != NULL)
    upload(&test->q_offsets);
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
  for (int i = 0; i < plan->launch_count; ++i)
    if (plan->launches[i].kernel == entry->required_helper)
      return true;
  return entry->required_helper < 0 || fail(verdict, "the call did not launch this kernel");
}

static bool is_valid(const AttentionCase *test, Verdict *verdict) {
  return cubinet_attention_validate(&test->args, gpu.stream) == CUBINET_OK ||
         fail(verdict, "%s", cubinet_last_error());
}

static void queue_case(const void *test, Verdict *verdict) {
  launch_attention_case(test, verdict);
}

bool has_role(const Entry *entry, const char *role) {
  return strcmp(entry->kernel.role, role) == 0;
}

bool leaves_to_twin(const Entry *entry, int number) {
  return gpu.is_slow &&
         (property(entry, "dtype") + property(entry, "head_dim") / 64 + number) % 2 != 0;
}

/* Leaves out of the case what the entry cannot have. */
static void fit_case(const Entry *entry, AttentionSpec *spec) {
  const int widest_v = property(entry, "head_dim_v");
  spec->kernel_name = entry->kernel.name;
  spec->dtype = property(entry, "dtype");
  spec->kv_dtype = property(entry, "kv_dtype");
  if (spec->head_dim == 0)
    spec->head_dim = property(entry, "head_dim");
  if (spec->head_dim_v == 0)
    spec->head_dim_v = spec->head_dim < widest_v ? spec->head_dim : widest_v;
  const int least_scales = find_property(&entry->kernel, "scale_mode")->min;
  if (least_scales == CUBINET_SCALE_PER_TOKEN)
    spec->scales = PER_TOKEN;
  else if (least_scales == CUBINET_SCALE_PER_CHANNEL && spec->scales < PER_CHANNEL)
    spec->scales = one_in(entry->random, 2) ? PER_CHANNEL : PER_TOKEN;
  if (spec->kv_dtype == CUBINET_INT4 && spec->scales == PER_TOKEN)
    spec->scales = PER_CHANNEL;
  if (property(entry, "scale_mode") < CUBINET_SCALE_PER_CHANNEL && spec->scales >= PER_CHANNEL)
    spec->scales = PER_HEAD;
  spec->latent = has_role(entry, "latent") || (spec->latent && spec->head_dim_v <= spec->head_dim);
  if (spec->latent)
    spec->kv_heads = 1;
  spec->chunk_invariant &= has_role(entry, "append");
}

void run_changed_case(const Entry *entry, const char *name, AttentionSpec spec, Change *change,
                      int samples) {
  if (entry->verdict->outcome == FAILED)
    return;
  fit_case(entry, &spec);
  AttentionCase test;
  Verdict verdict = {0};
  bool is_sound = create_attention_case(&test, &spec, entry->random, &verdict);
  if (is_sound && change != NULL)
    change(&test);
  else
    is_sound =
        is_sound && uses_helper(entry, &test.plan, &verdict) && is_valid(&test, &verdict) &&
        check_when_busy(
            &(Call){"attention", queue_case, &test, &test.args.flags, {&test.out, &test.lse}},
            &verdict);
  if (is_sound && launch_attention_case(&test, &verdict) &&
      verify_attention_case(&test, samples, &verdict) && change == NULL &&
      (!gpu.is_slow || one_in(entry->random, 4)))
    replay_matches(&test, &verdict);
  if (verdict.outcome == FAILED)
    fail(entry->verdict, "case \"%s\": %s", name, verdict.reason);
  entry->verdict->error = fmax(entry->verdict->error, verdict.error);
  destroy_attention_case(&test);
}

void run_case(const Entry *entry, const char *name, AttentionSpec spec) {
  run_changed_case(entry, name, spec, NULL, spec.timed ? 16 : 0);
}

/* Gives a case's requests ragged queries of about these parts of the entry's `rows`. */
static void run_shared(const Entry *entry, const char *name, AttentionSpec spec) {
  static const int eighths[] = {8, 1, 0, 3, 5, 2};
  int queries[COUNT(eighths)];
  for (int i = 0; i < COUNT(eighths); ++i) {
    const int wanted = (eighths[i] * entry->rows / 8 + spec.q_per_kv - 1) / spec.q_per_kv;
    queries[i] = wanted < property(entry, "q_len") ? wanted : property(entry, "q_len");
  }
  if (entry->rows > 0)
    spec.queries = queries;
  run_case(entry, name, spec);
}

/* A head dim one step under the tile's, and the smallest, in K and in V. */
static void check_head_dims(const Entry *entry) {
  const int step = find_property(&entry->kernel, "head_dim")->multiple;
  const int k = property(entry, "head_dim"), v = property(entry, "head_dim_v");
  const int lengths[] = {2 * entry->tile_tokens + 3, 7};
  const int pairs[][2] = {{k - step, step}, {step, v - step}, {k, v / 2 + step}};
  for (int i = 0; i < COUNT(pairs); ++i)
    run_shared(entry, "padded head dims",
               (AttentionSpec){LENGTHS(lengths), .head_dim = pairs[i][0], .head_dim_v = pairs[i][1],
                               .kv_heads = 2, .q_per_kv = 4, .page_size = 16, .sm_budget = 2,
                               .layout = (CacheLayout)(i + 1),
                               .scales = i == 2 ? PER_CHANNEL : PER_HEAD, .peaked = true});
}

/* Each option alone, so that no other hides it; check_random combines them. */
static void check_options(const Entry *entry) {
  const int step = entry->tile_tokens, last = entry->rows > 0 ? 2 : 5;
  const int lengths[] = {last * step + 9, 0, step, 18, step + 1};
  const int keys[] = {step + 5, 3, step, 17, 0},
            positions[] = {(last - 1) * step, 5, -1, 17, 9 * step};
  const int spans[][REQUEST_SPANS][2] = {{{3, lengths[0] - 2}, {lengths[0] - 6, INT32_MAX}},
                                         {{0, 5}},
                                         {{step - 5, step - 3}, {-4, step - 7}},
                                         {{2, 18}},
                                         {{step, step}, {step + 1, 0}}};
  const struct {
    const char *name;
    AttentionSpec spec;
  } options[] = {
      {"window", {.window = step + 1, .page_size = 16}},
      {"chunk", {.chunk = step + 8, .page_size = 7, .addressing = BY_OFFSET}},
      {"two-sided window", {.window = 5, .lookahead = 3, .page_size = 16, .peaked = true}},
      {"lookahead", {.lookahead = step + 1, .positions = positions}},
      {"whole chunks after padding",
       {.chunk = 11, .lookahead = 99, .first_keys = keys, .chunks_from_first_key = true}},
      {"spans", {.spans = spans[0][0], .causal = true, .peaked = true, .page_size = 16}},
      {"spans beyond a window", {.spans = spans[0][0], .window = 3, .first_keys = keys}},
      {"spans in a window",
       {.spans = spans[0][0], .window = 3, .span_window = 7, .span_lookahead = 2, .alibi = true}},
      {"aligned steps", {.chunk_invariant = true, .window = 21, .page_size = 4}},
      {"int64 indices", {.wide = true, .page_size = 1, .addressing = BY_ROW}},
      {"first keys", {.first_keys = keys, .addressing = BY_ROW}},
      {"causal positions", {.positions = positions, .causal = true, .addressing = BY_OFFSET_ALONE}},
      {"tree", {.tree = true, .page_size = 16, .peaked = true}},
      {"tree with a window", {.tree = true, .window = 2, .peaked = true}},
      {"tree with a chunk and ALiBi", {.tree = true, .chunk = 9, .alibi = true, .page_size = 16}},
      {"soft cap", {.soft_cap = 5, .peaked = true, .page_size = 1, .addressing = BY_ROW}},
      {"wide soft cap", {.soft_cap = 1e6F, .peaked = true, .addressing = BY_OFFSET}},
      {"negative scale", {.softmax_scale = -0.1F, .causal = true}},
      {"ALiBi", {.alibi = true, .positions = positions, .page_size = 16}},
      {"two-sided ALiBi", {.alibi = true, .two_sided = true, .positions = positions}},
      {"scales of requests", {.head_scales = true, .peaked = true, .page_size = 16}},
      {"sinks of bf16", {.sinks = true, .sink_dtype = CUBINET_BF16}},
      {"sinks", {.sinks = true, .page_size = 16, .layout = ONE_POOL, .addressing = BY_OFFSET}},
      {"int8 output", {.out_dtype = CUBINET_INT8, .peaked = true}},
      {"e4m3 output", {.out_dtype = CUBINET_E4M3, .peaked = true, .shaped = true, .padded = true}},
      {"V in K", {.latent = true, .peaked = true, .page_size = 16}},
      {"queries in two parts",
       {.latent = true,
        .split_queries = true,
        .head_dim_v = property(entry, "head_dim") == 576 ? 512 : 0,
        .peaked = true}},
      {"shaped output", {.shaped = true}},
      {"scales of channels", {.scales = PER_CHANNEL, .peaked = true}},
      {"large scores with those", {.scales = PER_CHANNEL, .peaked = true, .softmax_scale = 2}},
      {"scales of tokens",
       {.scales = PER_TOKEN, .peaked = true, .page_size = 16, .layout = ONE_POOL}},
      {"scales of V's tokens",
       {.scales = PER_TOKEN, .k_per_head = true, .symmetric = true, .padded = true}},
  };
  for (int i = 0; i < COUNT(options); ++i) {
    if (leaves_to_twin(entry, i))
      continue;
    AttentionSpec spec = options[i].spec;
    spec.batch = COUNT(lengths);
    spec.lengths = lengths;
    spec.kv_heads = spec.scales == PER_TENSOR ? 1 : 2;
    spec.q_per_kv = entry->rows > 0 ? 3 : entry->tile_rows - 2;
    spec.sm_budget = 2;
    if (spec.scales == PER_TENSOR || property(entry, "kv_dtype") != property(entry, "dtype"))
      run_shared(entry, options[i].name, spec);
  }
}

/* A bf16 query may lie far outside fp16's range, in which quantised caches are multiplied. */
static void check_query_range(const Entry *entry) {
  const int lengths[] = {entry->tile_tokens + 1, 1};
  const int exponent = property(entry, "dtype") == CUBINET_BF16 ? 40 : 8;
  for (int sign = -1; sign <= 1; sign += 2)
    run_shared(entry, sign < 0 ? "tiny queries" : "huge queries",
               (AttentionSpec){LENGTHS(lengths), .kv_heads = 1, .q_per_kv = 6, .page_size = 32,
                               .peaked = true, .query_exponent = sign * exponent});
}

static int random_head_dim(const Entry *entry, const char *name) {
  const cubinet_property *dims = find_property(&entry->kernel, name);
  if (dims->min == dims->max)
    return dims->max;
  const int steps =
      one_in(entry->random, 2) ? 0 : random_below(entry->random, dims->max / dims->multiple);
  return dims->max - steps * dims->multiple;
}

static void check_random(const Entry *entry) {
  static const int page_sizes[] = {0, 0, 1, 7, 16, 32, 64, 128, 256, 1056};
  static const cubinet_dtype out_dtypes[] = {0, 0, 0, CUBINET_INT8, CUBINET_E4M3};
  Random *random = entry->random;
  int lengths[6], keys[COUNT(lengths)], positions[COUNT(lengths)];
  int spans[COUNT(lengths)][2 * REQUEST_SPANS];
  for (int i = 0; i < COUNT(lengths); ++i) {
    lengths[i] =
        random_below(random, entry->tile_tokens << random_below(random, entry->rows > 0 ? 4 : 5));
    keys[i] = random_below(random, lengths[i] + 3);
    positions[i] = random_below(random, 2 * lengths[i] + 3) - 2;
    for (int end = 0; end < 2 * REQUEST_SPANS; ++end)
      spans[i][end] = random_below(random, lengths[i] + 3) + end % 2 * lengths[i] / 2;
  }
  AttentionSpec spec = {.lengths = lengths};
  spec.batch = 1 + random_below(random, COUNT(lengths));
  spec.kv_heads = 1 + random_below(random, 2);
  spec.q_per_kv = 1 + random_below(random, entry->rows > 0 ? 16 : 2 * entry->tile_rows + 4);
  if (spec.q_per_kv > property(entry, "q_per_kv"))
    spec.q_per_kv = property(entry, "q_per_kv");
  spec.head_dim = random_head_dim(entry, "head_dim");
  spec.head_dim_v = one_in(random, 3) ? random_head_dim(entry, "head_dim_v") : 0;
  spec.page_size = page_sizes[random_below(random, COUNT(page_sizes))];
  spec.sm_budget = random_below(random, 12);
  spec.layout = (CacheLayout)random_below(random, spec.page_size > 0 ? LAYOUT_COUNT : ONE_POOL);
  spec.addressing = (Addressing)random_below(random, 4);
  spec.scales = (Scales)random_below(random, SCALES_COUNT);
  spec.lse = (LseMode)random_below(random, 3);
  spec.out_dtype = out_dtypes[random_below(random, COUNT(out_dtypes))];
  spec.first_keys = one_in(random, 3) ? keys : NULL;
  spec.positions = one_in(random, 3) ? positions : NULL;
  spec.window = one_in(random, 3) ? 1 + random_below(random, 6 * entry->tile_tokens) : 0;
  spec.chunk = one_in(random, 4) ? 1 + random_below(random, 6 * entry->tile_tokens) : 0;
  spec.soft_cap = one_in(random, 3) ? (float)(1 + random_below(random, 50)) : 0;
  bool *const switches[] = {&spec.causal, &spec.invariant, &spec.alibi,   &spec.sinks,
                            &spec.padded, &spec.peaked,    &spec.overlaps};
  for (int i = 0; i < COUNT(switches); ++i)
    *switches[i] = one_in(random, 2);
  spec.sink_dtype = one_in(random, 2) ? 0 : CUBINET_FP16 + random_below(random, 2);
  bool *const rare[] = {&spec.wide,          &spec.head_scales, &spec.chunk_invariant,
                        &spec.split_queries, &spec.tree,        &spec.shaped,
                        &spec.k_per_head,    &spec.symmetric,   &spec.latent};
  for (int i = 0; i < COUNT(rare); ++i)
    *rare[i] = one_in(random, 4);
  spec.chunks_from_first_key =
      !spec.tree && spec.chunk != 0 && spec.first_keys != NULL && one_in(random, 2);
  spec.two_sided = !spec.tree && one_in(random, 2);
  if (!spec.tree && one_in(random, 3))
    spec.lookahead = 1 + random_below(random, 2 * entry->tile_tokens);
  if (!spec.tree && one_in(random, 3)) {
    spec.spans = spans[0];
    spec.span_window = random_below(random, 2) * random_below(random, entry->tile_tokens);
    spec.span_lookahead = random_below(random, 2) * random_below(random, entry->tile_tokens);
  }
  /* V's raw codes would put an error of a bf16 weight beyond one int8 code. */
  if (spec.out_dtype == CUBINET_INT8 && spec.scales == NO_SCALES)
    spec.scales = PER_HEAD;
  run_shared(entry, "random", spec);
}

void check_shared_cases(const Entry *entry) {
  if (!has_role(entry, "latent"))
    check_head_dims(entry);
  check_options(entry);
  check_query_range(entry);
  for (int i = 0; i < 5; ++i)
    check_random(entry);
}

void check_helper(int index, const char *role, void (*cases)(const Entry *), Random *random,
                  Verdict *verdict) {
  int ends[2] = {-1, -1};
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    if (strcmp(kernel.role, role) == 0 && strcmp(kernel.target, kernel_at(index).target) == 0)
      ends[ends[0] >= 0] = i;
  }
  if (ends[0] < 0)
    fail(verdict, "its target has no %s kernel", role);
  for (int i = 0; i < 2 && ends[i] >= 0; ++i) {
    Entry entry = make_entry(ends[i], random, verdict);
    entry.required_helper = index;
    cases(&entry);
  }
}

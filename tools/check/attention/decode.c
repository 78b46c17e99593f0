/* The cases that every decode or latent entry must pass, derived from its row of the table. */
#include "check/attention/entry.h"

/* Below, at and above a warp's tile, a step, and the depths at which a ring wraps. A small SM
 * budget makes long shares that cross requests; a large one cuts at every step. */
static void check_edges(const Entry *entry) {
  const int step = entry->tile_tokens, heads = entry->tile_rows;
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
}

/* Requests of equal steps, in equal parts and whole, where the last share has fewer of them. */
static void check_even_shares(const Entry *entry, int queries) {
  const int step = entry->tile_tokens;
  int lengths[7];
  for (int i = 0; i < COUNT(lengths); ++i)
    lengths[i] = 4 * step + 1 + random_below(entry->random, step);
  AttentionSpec spec = {LENGTHS(lengths), .q_len = queries,        .kv_heads = 1, .q_per_kv = 2,
                        .page_size = 16,  .max_kv_len = 30 * step, .sm_budget = 2};
  run_case(entry, "whole requests in even shares", spec);
  spec.batch = 3;
  spec.sm_budget = 7;
  run_case(entry, "equal parts of requests", spec);
}

/* Requests in two splits, in a few, and in more than a warp has lanes to load at once. */
static void check_plain_splits(const Entry *entry) {
  const int step = entry->tile_tokens;
  const int lengths[] = {step + 1, 140 * step + 5, 0, 5 * step, 9 * step - 1, 33 * step};
  check_even_shares(entry, 1);
  run_case(entry, "long request",
           (AttentionSpec){LENGTHS(lengths), .kv_heads = 1, .q_per_kv = 3, .page_size = 544});
  run_case(entry, "one request in many splits",
           (AttentionSpec){.batch = 1,
                           .lengths = lengths + 5,
                           .kv_heads = 1,
                           .q_per_kv = 2,
                           .page_size = 16,
                           .max_kv_len = 131072,
                           .sm_budget = 26});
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
  check_plain_prefixes(entry);
}

static void check_splits_with_options(const Entry *entry) {
  const int step = entry->tile_tokens, lengths[] = {0, 5 * step, 9 * step - 1};
  run_case(entry, "batch-invariant",
           (AttentionSpec){.batch = 3,
                           .lengths = lengths,
                           .kv_heads = 1,
                           .q_per_kv = 3,
                           .page_size = 32,
                           .sm_budget = 2,
                           .invariant = true,
                           .sinks = true});
  run_case(entry, "long drafts",
           (AttentionSpec){.batch = 2,
                           .lengths = lengths + 1,
                           .q_len = 5,
                           .kv_heads = 2,
                           .q_per_kv = 3,
                           .page_size = 16,
                           .sm_budget = 6,
                           .causal = true,
                           .alibi = true,
                           .scales = PER_TOKEN,
                           .out_dtype = CUBINET_E4M3});
}

static void check_splits_with_common_options(const Entry *entry) {
  const int step = entry->tile_tokens, lengths[] = {9 * step - 1, 0, 5 * step};
  check_even_shares(entry, 2);
  run_case(entry, "drafts in a window",
           (AttentionSpec){LENGTHS(lengths), .queries = (int[]){3, 0, 2}, .kv_heads = 2,
                           .q_per_kv = 3, .page_size = 16, .sm_budget = 6, .window = 7 * step,
                           .causal = true, .sinks = true, .peaked = true});
}

static void check_splits(const Entry *entry) {
  check_plain_splits(entry);
  check_splits_with_common_options(entry);
  check_splits_with_options(entry);
  check_prefixes_with_common_options(entry);
  check_prefixes_with_any_options(entry);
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

void check_decode(int index, Random *random, Verdict *verdict) {
  Entry entry = make_entry(index, random, verdict);
  check_edges(&entry);
  check_splits(&entry);
  if (!leaves_to_twin(&entry, 1))
    check_large_batch(&entry);
  check_bounds(&entry);
  check_long_contexts(&entry);
  check_shared_cases(&entry);
  entry.rows = entry.tile_rows + 3;
  check_shared_cases(&entry);
}

/* Every SM goes through several items of many steps, where a fault in a pipeline shows. That is
 * too much for the simulated driver, which has no timing to get wrong. */
static void check_at_scale(const Entry *entry) {
  int lengths[300], queries[COUNT(lengths)];
  for (int i = 0; i < COUNT(lengths); ++i) {
    lengths[i] = 1 + random_below(entry->random, i % 20 == 0 ? 20000 : 1500);
    queries[i] = 1 + random_below(entry->random, 2);
  }
  if (!gpu.is_slow)
    run_case(entry, "at scale",
             (AttentionSpec){LENGTHS(lengths), .queries = queries, .kv_heads = 1, .q_per_kv = 48,
                             .page_size = 16, .causal = true, .peaked = true, .timed = true});
}

void check_latent(int index, Random *random, Verdict *verdict) {
  const Entry entry = make_entry(index, random, verdict);
  check_decode(index, random, verdict);
  check_at_scale(&entry);
  const int step = entry.tile_tokens, lengths[] = {3 * step + 1, 9, step, 6 * step, 2 * step - 1};
  run_case(&entry, "laps",
           (AttentionSpec){LENGTHS(lengths), .queries = (int[]){8, 1, 0, 2, 5},
                           .q_per_kv = entry.tile_rows / 2 + 3, .page_size = 16, .sm_budget = 5,
                           .tree = true, .peaked = true});
  run_case(&entry, "a prompt among decodes",
           (AttentionSpec){LENGTHS(lengths), .queries = (int[]){1, 1, 40, 0, 1},
                           .q_per_kv = entry.tile_rows / 4 + 1, .page_size = 16, .sm_budget = 7,
                           .causal = true, .peaked = true});
  const int prompts[] = {step + 40, 37};
  run_case(&entry, "laps of prompts",
           (AttentionSpec){LENGTHS(prompts), .q_len = 37, .q_per_kv = entry.tile_rows / 2 - 1,
                           .page_size = 16, .sm_budget = 30, .causal = true, .peaked = true});
}

static void check_latent_splits(const Entry *entry) {
  const int lengths[] = {20 * entry->tile_tokens + 1, 3 * entry->tile_tokens,
                         6 * entry->tile_tokens};
  check_splits(entry);
  run_case(entry, "many rows",
           (AttentionSpec){LENGTHS(lengths), .queries = (int[]){1, 3, 2}, .kv_heads = 1,
                           .q_per_kv = 13, .page_size = 16, .causal = true, .alibi = true,
                           .peaked = true});
}

void check_latent_combine(int index, Random *random, Verdict *verdict) {
  check_helper(index, "latent", check_latent_splits, random, verdict);
}

void check_combine(int index, Random *random, Verdict *verdict) {
  check_helper(index, "decode", check_plain_splits, random, verdict);
}

void check_common_combine(int index, Random *random, Verdict *verdict) {
  check_helper(index, "decode", check_splits_with_common_options, random, verdict);
}

void check_shared_common_combine(int index, Random *random, Verdict *verdict) {
  check_helper(index, "decode", check_prefixes_with_common_options, random, verdict);
}

void check_shared_options_combine(int index, Random *random, Verdict *verdict) {
  check_helper(index, "decode", check_prefixes_with_any_options, random, verdict);
}

void check_options_combine(int index, Random *random, Verdict *verdict) {
  check_helper(index, "decode", check_splits_with_options, random, verdict);
}

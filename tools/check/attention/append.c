/* The cases that every append entry must pass, derived from its row of the table. */
#include "check/attention/entry.h"

/* Rows below, at and above a tile and half of one, against keys below, at and above a step. One SM
 * takes all items in turn. */
static void check_edges(const Entry *entry) {
  const int step = entry->tile_tokens, rows = entry->tile_rows;
  const int queries[] = {rows - 1, rows, rows + 1, 1, 0, rows / 2, rows / 2 + 1, 17, 3};
  const int lengths[] = {rows - 1, rows + step, rows + 1,      step + 1, 5,
                         step,     step - 1,    2 * step + 17, 0};
  run_case(entry, "edges",
           (AttentionSpec){LENGTHS(lengths), .queries = queries, .kv_heads = 1, .q_per_kv = 1,
                           .page_size = 16, .sm_budget = 1, .causal = true, .peaked = true});

  const int prefixed[] = {3 * step + 1, step - 1};
  run_case(entry, "a group across tiles",
           (AttentionSpec){LENGTHS(prefixed), .q_len = rows / 7 + 2, .kv_heads = 1, .q_per_kv = 7,
                           .page_size = 1, .layout = JOINT_ROWS, .lse = BASE2_LSE, .padded = true,
                           .causal = true});
  run_case(entry, "a wide tree",
           (AttentionSpec){LENGTHS(prefixed), .queries = (int[]){70, 33}, .kv_heads = 1,
                           .q_per_kv = 1, .page_size = 48, .tree = true, .causal = true,
                           .peaked = true});

  run_case(entry, "a wide tree with a window and ALiBi",
           (AttentionSpec){LENGTHS(prefixed), .queries = (int[]){70, 33}, .kv_heads = 1,
                           .q_per_kv = 2, .tree = true, .window = 37, .alibi = true});
  const int fewer[] = {14, 30};
  run_case(entry, "a tree with more queries than keys",
           (AttentionSpec){LENGTHS(fewer), .q_len = 37, .kv_heads = 1, .q_per_kv = 2, .tree = true,
                           .window = 9, .alibi = true});

  const int brief[] = {9};
  run_case(entry, "many heads",
           (AttentionSpec){LENGTHS(brief), .q_len = rows / 14 + 1, .kv_heads = 11, .q_per_kv = 14,
                           .layout = HEAD_MAJOR, .scales = PER_HEAD, .lse = NO_LSE,
                           .sm_budget = 2});
  run_case(entry, "largest group",
           (AttentionSpec){LENGTHS(brief), .q_len = 2, .kv_heads = 1,
                           .q_per_kv = property(entry, "q_per_kv"), .page_size = 128,
                           .max_kv_len = 131072, .scales = NO_SCALES, .causal = true});
}

/* One item of many steps, in which the largest scores rise less and less often. */
static void check_many_steps(const Entry *entry) {
  const int lengths[] = {9 * entry->tile_tokens + 3};
  for (int peaked = 0; peaked < 2; ++peaked)
    run_case(entry, "many steps",
             (AttentionSpec){LENGTHS(lengths), .q_len = 9, .kv_heads = 1, .q_per_kv = 2,
                             .page_size = 16, .causal = true, .invariant = true, .peaked = peaked});
}

/* So few items that the blocks find them without a schedule: in one wave, and in several. */
static void check_unscheduled(const Entry *entry) {
  const int rows = entry->tile_rows, lengths[] = {2 * entry->tile_tokens, 5, 20};
  run_case(entry, "one wave",
           (AttentionSpec){LENGTHS(lengths), .queries = (int[]){rows / 4 + 1, 0, 3}, .kv_heads = 2,
                           .q_per_kv = 4, .page_size = 16, .causal = true});
  run_case(entry, "several waves",
           (AttentionSpec){.batch = 1,
                           .lengths = lengths + 2,
                           .q_len = 17,
                           .kv_heads = 3,
                           .q_per_kv = rows / 8,
                           .page_size = 16,
                           .sm_budget = 2,
                           .causal = true});
}

/* Too few tiles for the blocks, so they are cut. With the window, some splits are empty. */
static void check_splits(const Entry *entry) {
  const int step = entry->tile_tokens;
  const int lengths[] = {2, 24 * step + 5, 7 * step};
  run_case(entry, "few long tiles",
           (AttentionSpec){LENGTHS(lengths), .queries = (int[]){3, 2, entry->tile_rows / 4 + 1},
                           .kv_heads = 1, .q_per_kv = 4, .page_size = 544, .sm_budget = 12,
                           .causal = true, .sinks = true, .alibi = true, .scales = PER_CHANNEL});
  run_case(entry, "uneven splits",
           (AttentionSpec){.batch = 1,
                           .lengths = lengths + 2,
                           .positions = (int[]){7 * step - 2},
                           .q_len = entry->tile_rows + 1,
                           .kv_heads = 1,
                           .q_per_kv = 1,
                           .page_size = 16,
                           .sm_budget = 16,
                           .chunk = 7 * step,
                           .scales = PER_TOKEN,
                           .out_dtype = CUBINET_INT8,
                           .peaked = true});
}

/* More entries than a warp reads at once, in several classes. The first request is always long
 * enough for the call to need its combining kernel. */
static void check_schedule(const Entry *entry) {
  int lengths[90], queries[COUNT(lengths)];
  for (int i = 0; i < COUNT(lengths); ++i) {
    lengths[i] = random_below(entry->random, i % 30 == 0 ? 20 * entry->tile_tokens : 20);
    queries[i] = random_below(entry->random, 4);
  }
  lengths[0] = 20 * entry->tile_tokens - 1;
  run_case(entry, "large batch",
           (AttentionSpec){LENGTHS(lengths), .queries = queries, .kv_heads = 1, .q_per_kv = 2,
                           .page_size = 3, .sm_budget = 20, .causal = true, .peaked = true});
  check_splits(entry);
}

/* Every SM goes through many items of many steps, where a fault in a pipeline shows. That is too
 * much for the simulated driver, which has no timing to get wrong. */
static void check_at_scale(const Entry *entry) {
  const int lengths[] = {1500, 4000, 700, 2100}, queries[] = {1500, 300, 9, 1};
  if (!gpu.is_slow)
    run_case(entry, "at scale",
             (AttentionSpec){LENGTHS(lengths), .queries = queries, .kv_heads = 4, .q_per_kv = 6,
                             .page_size = 16, .causal = true, .peaked = true, .timed = true});
}

void check_append(int index, Random *random, Verdict *verdict) {
  Entry entry = make_entry(index, random, verdict);
  check_edges(&entry);
  check_many_steps(&entry);
  check_unscheduled(&entry);
  check_splits(&entry);
  check_at_scale(&entry);
  check_bounds(&entry);
  check_long_contexts(&entry);
  entry.rows = entry.tile_rows / 2 + 9;
  check_shared_cases(&entry);
}

void check_append_helper(int index, Random *random, Verdict *verdict) {
  check_helper(index, "append", check_schedule, random, verdict);
}

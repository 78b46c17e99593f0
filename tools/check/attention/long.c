/* Contexts of over a million keys, whose values have a mean far from zero. The page table repeats
 * one period of pages, so the reference has only that period to read. */
#include "check/attention/entry.h"

enum { PAGE_SIZE = 16, PERIOD_PAGES = 257, PERIOD = PAGE_SIZE * PERIOD_PAGES, REPEATS = 256 };

static void repeat_period(AttentionCase *test) {
  int *table = (int *)test->tables.host;
  for (int i = PERIOD_PAGES; i < PERIOD_PAGES * test->spec.repeats; ++i)
    table[i] = table[i - PERIOD_PAGES];
  *(int *)test->lengths.host = test->spec.max_kv_len;
  upload(&test->tables);
  upload(&test->lengths);
  /* Scores then rise all the way, and what was summed earlier has to shrink again and again. */
  for (int head = 0; head < test->laid.q_heads && test->spec.alibi; ++head)
    ((float *)test->slopes.host)[head] = 12.0F / (float)test->spec.max_kv_len;
  if (test->spec.alibi)
    upload(&test->slopes);
}

static void run_long_case(const Entry *entry, const char *name, AttentionSpec spec) {
  const bool appends = has_role(entry, "append");
  spec.batch = spec.kv_heads = 1;
  spec.lengths = (int[]){PERIOD};
  spec.page_size = PAGE_SIZE;
  spec.max_kv_len = PERIOD * spec.repeats;
  spec.biased = true;
  spec.q_len = appends ? 3 : 1;
  /* With two blocks for a head, a budget of one SM leaves room for a single share. */
  spec.q_per_kv = appends ? entry->tile_rows / 3 : entry->tile_rows + 1;
  spec.invariant = appends && spec.sm_budget == 1;
  run_changed_case(entry, name, spec, repeat_period, entry->tile_rows > 16);
}

void check_long_contexts(const Entry *entry) {
  if (leaves_to_twin(entry, 0))
    return;
  if (gpu.is_slow) {
    /* Just enough for each accumulator to start afresh twice: decode's warps share the keys. */
    const int sharers = has_role(entry, "decode") ? entry->tile_tokens / 16 : 1;
    run_long_case(entry, "a long context",
                  (AttentionSpec){.repeats = 8 * sharers + 1, .sm_budget = 1, .alibi = true});
    return;
  }
  run_long_case(entry, "a million keys in one split",
                (AttentionSpec){.repeats = REPEATS, .sm_budget = 1});
  run_long_case(
      entry, "a million keys with rising scores",
      (AttentionSpec){.repeats = REPEATS, .sm_budget = 1, .alibi = true, .scales = PER_TOKEN});
  run_long_case(entry, "four million keys in many splits",
                (AttentionSpec){.repeats = 4 * REPEATS, .scales = PER_CHANNEL});
}

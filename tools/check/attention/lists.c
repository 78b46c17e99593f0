/* Attention over lists of keys in the usual caches: the lists of a case, and the list kernel's
 * cases.
 */
#include "check/attention/entry.h"
#include "check/sparse/rows.h"

static int lists_of(const AttentionSpec *spec) {
  return spec->own_lists ? spec->kv_heads : 1;
}

static int block_of(const AttentionSpec *spec) {
  return spec->selected_block != 0 ? spec->selected_block : 1;
}

/* Unless it is timed, it has holes, and positions also lie past the request's end. */
static void fill_list(AttentionCase *test, int request, size_t first, Random *random) {
  const AttentionSpec *spec = &test->spec;
  const int block = block_of(spec);
  const int blocks = spec->lengths[request] / block + (spec->timed || spec->slots ? 0 : 3);
  Buffer order = create_shuffled(blocks + 1, random);
  for (int i = 0, at = 0; i < spec->selected && at < blocks; ++i) {
    if (!spec->timed && one_in(random, 5))
      continue;
    at += integers(&order)[at] == blocks;
    const int entry = integers(&test->listed)[first + (size_t)i] = integers(&order)[at++];
    integers(&test->lists)[first + (size_t)i] =
        spec->slots ? (int)(cache_slot(test, false, request, entry * block) / block) : entry;
  }
  destroy_buffer(&order);
}

void make_lists(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  const int lists = lists_of(spec);
  test->lists = create_input(sizeof(int) * (size_t)(args->q_count * lists * spec->selected));
  test->listed = create_input(test->lists.bytes);
  for (int request = 0; request < spec->batch; ++request)
    for (int list = first_query_of(test, request) * lists;
         list < first_query_of(test, request + 1) * lists; ++list)
      fill_list(test, request, (size_t)list * (size_t)spec->selected, random);
  upload(&test->lists);
  if (spec->short_lists) {
    test->list_lens = create_input(sizeof(int) * (size_t)args->q_count);
    for (int i = 0; i < args->q_count; ++i)
      integers(&test->list_lens)[i] = random_below(random, spec->selected + 3) - 1;
    upload(&test->list_lens);
  }
  args->flags |= spec->slots ? CUBINET_ATTENTION_SELECTED_SLOTS : 0U;
  args->selected = device_pointer(&test->lists, 0);
  args->selected_lens = device_pointer(&test->list_lens, 0);
  args->selected_head_stride = spec->own_lists ? spec->selected : 0;
  args->selected_count = spec->selected;
  args->selected_block = spec->selected_block;
}

void restrict_to_list(const AttentionCase *test, int row, int kv_head, ReferenceMask *mask) {
  const AttentionSpec *spec = &test->spec;
  const int length = spec->short_lists ? integers(&test->list_lens)[row] : spec->selected;
  mask->list = integers(&test->listed) +
               ((ptrdiff_t)row * lists_of(spec) + kv_head % lists_of(spec)) * spec->selected;
  mask->list_count = length < spec->selected ? length : spec->selected;
  mask->block = block_of(spec);
}

static void lose_a_list(AttentionCase *test) {
  integers(&test->lists)[test->spec.selected + 1] = CUBINET_SELECTED_LOST;
  upload(&test->lists);
  test->spoilt = 1;
}

static void check_cases(const Entry *entry) {
  static const int lengths[] = {150, 1, 40, 0, 77}, queries[] = {3, 1, 0, 0, 2},
                   first_keys[] = {20, 0, 3, 0, 76}, one_long[] = {2300};
  if (find_property(&entry->kernel, "scale_mode")->min == CUBINET_SCALE_PER_TOKEN)
    return; /* which lists rule out */
  const AttentionSpec usual = {LENGTHS(lengths), .kv_heads = 2,  .q_per_kv = 3,
                               .page_size = 16,  .selected = 50, .peaked = true};
  for (int turn = 0; turn < 2 * LAYOUT_COUNT; ++turn) {
    AttentionSpec spec = usual;
    spec.layout = (CacheLayout)(turn % LAYOUT_COUNT % ONE_POOL);
    spec.slots = turn % 3 == 0;
    spec.own_lists = turn >= LAYOUT_COUNT;
    spec.selected_block = one_in(entry->random, 2) ? 0 : spec.slots ? 8 : 11;
    spec.selected = spec.selected_block != 0 ? 7 : 50;
    spec.short_lists = one_in(entry->random, 3);
    spec.queries = one_in(entry->random, 2) ? queries : NULL;
    spec.padded = spec.split_queries = !spec.own_lists && turn % 2 == 0;
    spec.sinks = !spec.own_lists && spec.queries == NULL;
    spec.scales = spec.own_lists ? PER_TENSOR : PER_HEAD;
    spec.symmetric = spec.own_lists;
    spec.soft_cap = turn % 4 == 1 ? 5 : 0;
    if (!spec.slots) {
      spec.page_size = turn % 4 == 0 ? 0 : 1 + random_below(entry->random, 20);
      spec.addressing = (Addressing)random_below(entry->random, BY_OFFSET_ALONE + 1);
      spec.causal = true;
      spec.window = turn % 4 == 3 ? 60 : 0;
      spec.first_keys = turn % 2 == 0 ? first_keys : NULL;
    }
    run_case(entry, "lists at random", spec);
  }
  run_case(entry, "a list of two rounds",
           (AttentionSpec){LENGTHS(one_long), .kv_heads = 1, .q_per_kv = 2, .page_size = 64,
                           .selected = 2200});
  run_changed_case(entry, "a lost list", usual, lose_a_list, 0);
}

void check_lists(int index, Random *random, Verdict *verdict) {
  check_helper(index, "decode", check_cases, random, verdict);
  check_helper(index, "latent", check_cases, random, verdict);
}

/* Batches whose requests share their first pages. Small SM budgets make that pay at these sizes. */
#include "attention/params.h"
#include "check/attention/entry.h"

/* Two groups that alternate, one of them with a longer prefix inside, and requests that share
 * nothing, are empty, or end with their prefix. */
static void check_groups(const Entry *entry, bool has_options) {
  enum { SHORT = SHORTEST_PREFIX + 64, LONG = 2 * SHORTEST_PREFIX + 128 };
  const int lengths[] = {LONG + 1,  SHORT + 70, LONG + 200, SHORT,     0,         LONG,
                         SHORT + 3, 700,        LONG + 17,  SHORT + 9, LONG + 64, SHORT + 40};
  const int queries[] = {1, 1, 1, 1, 1, 1, 2, 0, 1, 1, 1, 1};
  const Prefix prefixes[] = {{0},        {0}, {0, LONG}, {1, SHORT}, {0},       {0, LONG},
                             {1, SHORT}, {0}, {0, LONG}, {1, SHORT}, {0, LONG}, {0, SHORT}};
  AttentionSpec spec = {LENGTHS(lengths), .prefixes = prefixes, .kv_heads = 1, .q_per_kv = 3,
                        .page_size = 16,  .sm_budget = 2,       .peaked = true};
  if (has_options) {
    spec.queries = queries;
    spec.kv_heads = spec.q_per_kv = 2;
    spec.head_dim = property(entry, "head_dim") - 16;
    spec.page_size = 4;
    spec.addressing = BY_OFFSET;
    spec.scales = PER_TOKEN;
    spec.soft_cap = 20;
    spec.causal = spec.sinks = spec.shaped = spec.padded = true;
  }
  run_case(entry, "groups with shared prefixes", spec);
}

/* More requests than a window holds, in several tiles. Some tables differ where no probe looks. */
static void check_tiles(const Entry *entry, bool has_options) {
  int lengths[38];
  Prefix prefixes[COUNT(lengths)];
  for (int i = 0; i < COUNT(lengths); ++i) {
    lengths[i] = SHORTEST_PREFIX + random_below(entry->random, 40);
    prefixes[i] = (Prefix){0, i > 0 ? SHORTEST_PREFIX : 0,
                           i % 13 == 3 ? 1 + random_below(entry->random, 400) : 0};
  }
  run_case(entry, "tiles of members",
           (AttentionSpec){LENGTHS(lengths), .prefixes = prefixes, .kv_heads = 1,
                           .q_per_kv = property(entry, "prefix_rows") / 12 + 1,
                           .page_size = has_options ? 1 : 32, .sm_budget = 3, .layout = ONE_POOL,
                           .addressing = has_options ? BY_ROW : BY_REQUEST, .wide = has_options,
                           .scales = PER_HEAD, .peaked = true});
}

/* Random trees of prefixes on the whole GPU, and a split longer than a stretch. */
static void check_at_scale(const Entry *entry) {
  Random *random = entry->random;
  int lengths[150];
  Prefix prefixes[COUNT(lengths)];
  for (int i = 0; i < COUNT(lengths); ++i) {
    const int source = i > 0 ? random_below(random, i < 3 ? i : 3) : 0;
    prefixes[i] = (Prefix){source, i > 0 ? lengths[source] >> random_below(random, 2) : 0,
                           one_in(random, 20) ? 100 : 0};
    lengths[i] = (i > 0 ? prefixes[i].tokens : 9000) + random_below(random, 300);
  }
  run_case(entry, "shared prefixes at scale",
           (AttentionSpec){LENGTHS(lengths), .prefixes = prefixes, .kv_heads = 2,
                           .q_per_kv = 1 + random_below(random, 5), .page_size = 16, .peaked = true,
                           .timed = true});
  const int vast[] = {70000, 70100, 70001, 70050};
  run_case(entry, "a long shared prefix",
           (AttentionSpec){
               LENGTHS(vast), .prefixes = (Prefix[]){{0}, {0, 69000}, {0, 69000}, {0, 69000}},
               .kv_heads = 1, .q_per_kv = 1, .page_size = 64, .sm_budget = 1, .timed = true});
}

static bool shares_pages(const Entry *entry) {
  return property(entry, "prefix_rows") > 0;
}

void check_plain_prefixes(const Entry *entry) {
  if (!shares_pages(entry))
    return;
  check_groups(entry, false);
  check_tiles(entry, false);
  if (!gpu.is_slow)
    check_at_scale(entry);
}

void check_prefixes_with_common_options(const Entry *entry) {
  if (shares_pages(entry))
    check_tiles(entry, true);
}

void check_prefixes_with_any_options(const Entry *entry) {
  if (shares_pages(entry))
    check_groups(entry, true);
}

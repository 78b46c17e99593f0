/* Requests that share their first pages, and calls that start under the previous kernel. */
#include <string.h>

#include "scenarios/scenario.h"

enum { BATCH = 12, PREFIX = 1088, LENGTH = PREFIX + 20 };

/* Request i is in group i modulo their number. */
static AttentionSpec in_groups(int groups) {
  static int lengths[BATCH];
  static Prefix prefixes[BATCH];
  for (int i = 0; i < BATCH; ++i) {
    lengths[i] = LENGTH;
    prefixes[i] = (Prefix){i % groups, i < groups ? 0 : PREFIX};
  }
  AttentionSpec spec = base_spec();
  spec.batch = BATCH;
  spec.lengths = lengths;
  spec.prefixes = prefixes;
  spec.q_per_kv = 4;
  spec.sm_budget = 3;
  return spec;
}

/* The last tile of a request repeats its last token. */
SCENARIO("sharing/each-page-is-read-once", read_once, COLD_SIM) {
  EXPECT(open_gpu());
  for (int groups = 1; groups <= BATCH; groups *= groups == 1 ? 3 : 4) {
    AttentionCase test = make_case(in_groups(groups));
    const long before = gpu.sim->counts().copied_bytes;
    expect_right(&test);
    EXPECT(gpu.sim->counts().copied_bytes - before ==
           ((long)groups * PREFIX + BATCH * 32L) * 2 * 128 * 2);
    destroy_attention_case(&test);
  }
}

SCENARIO("sharing/a-bad-page-spoils-its-members", bad_page, OPEN_GPU) {
  AttentionCase test = make_case(in_groups(2));
  for (int i = 1; i < BATCH; i += 2)
    ((int *)test.tables.host)[i * test.laid.page_table_stride + 7] = test.laid.page_count;
  upload(&test.tables);
  EXPECT(launch_attention_case(&test, verdict));
  await_attention_case(&test);
  EXPECT(download(&test.out));
  for (size_t i = 0; i < test.out.bytes / 2; ++i) {
    double value = 0;
    read_values(&test.out, CUBINET_FP16, i, 1, &value);
    EXPECT((isnan(value) != 0) == (i / (size_t)test.laid.out_token_stride % 2 == 1));
  }
  destroy_attention_case(&test);
}

SCENARIO("sharing/batch-invariance-stays", invariance, OPEN_GPU) {
  AttentionSpec spec = in_groups(1);
  spec.queries = (int[BATCH]){1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  spec.invariant = true;
  expect_batch_invariance(spec);
}

SCENARIO("launch/only-the-flag-starts-the-first-kernel-early", starts_early, COLD_SIM) {
  EXPECT(open_gpu());
  for (int overlaps = 0; overlaps < 2; ++overlaps) {
    AttentionSpec spec = in_groups(1);
    spec.overlaps = overlaps;
    AttentionCase test = make_case(spec);
    const long before = gpu.sim->counts().dependent_launches;
    expect_right(&test);
    EXPECT(gpu.sim->counts().dependent_launches - before ==
           (gpu.device.sm >= 90 ? test.plan.launch_count - 1 + overlaps : 0));
    destroy_attention_case(&test);
  }
}

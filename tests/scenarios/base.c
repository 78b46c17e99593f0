/* The small request that most scenarios vary, and what they expect of it. */
#include <stdlib.h>
#include <string.h>

#include "cli/rows.h"
#include "scenarios/scenario.h"

AttentionSpec base_spec(void) {
  static const int length = 17;
  return (AttentionSpec){.dtype = CUBINET_FP16,
                         .kv_dtype = CUBINET_FP16,
                         .head_dim = 128,
                         .kv_heads = 1,
                         .q_per_kv = 1,
                         .page_size = 16,
                         .batch = 1,
                         .lengths = &length,
                         .scales = NO_SCALES,
                         .peaked = true};
}

void on_each_kernel(void (*body)(AttentionSpec)) {
  AttentionSpec spec = base_spec();
  body(spec);
  cubinet_attention_args args = {.size = sizeof args,
                                 .dtype = spec.dtype,
                                 .batch = 1,
                                 .q_heads = 1,
                                 .kv_heads = 1,
                                 .head_dim = spec.head_dim,
                                 .max_q_len = 1000,
                                 .max_kv_len = 1000};
  for (int portable = 0; portable < 2; ++portable) {
    cubinet_plan plan = {.size = sizeof plan};
    args.flags = portable ? CUBINET_ATTENTION_PORTABLE : 0;
    EXPECT(cubinet_attention_match(&args, &gpu.device, &plan) == CUBINET_OK);
    spec.kernel_name = main_kernel(&plan).name;
    body(spec);
  }
}

AttentionCase make_case(AttentionSpec spec) {
  AttentionCase test;
  EXPECT(create_attention_case(&test, &spec, &draws, verdict));
  return test;
}

void make_ramp(const AttentionCase *test, double start, double step) {
  const AttentionSpec *spec = &test->spec;
  memset(test->q.host, 0, test->q.bytes);
  for (int request = 0; request < spec->batch; ++request) {
    for (int token = 0; token < spec->lengths[request]; ++token)
      for (int head = 0; head < spec->kv_heads && key_is_seen(spec, request, token); ++head)
        set_values(&test->pool, spec->kv_dtype, cache_row(test, true, request, token, head),
                   (size_t)spec->head_dim_v, start + step * token + 32 * head);
  }
  upload(&test->q);
  upload(&test->pool);
}

void expect_right(const AttentionCase *test) {
  fill_device(&test->out, POISON);
  fill_device(&test->lse, POISON);
  EXPECT(launch_attention_case(test, verdict) && verify_attention_case(test, 0, verdict));
}

void expect_row(const AttentionCase *test, int token, int head, double value) {
  const int64_t row = token * test->laid.out_token_stride + head * test->laid.out_head_stride;
  for (int channel = 0; channel < test->spec.head_dim_v; ++channel) {
    double actual = 0;
    read_values(&test->out, test->spec.dtype, (size_t)(row + channel), 1, &actual);
    EXPECT(fabs(actual - value) <= 1e-3 * value);
  }
}

void expect_mean(AttentionSpec spec) {
  AttentionCase test = make_case(spec);
  expect_right(&test);
  make_ramp(&test, 0, 1);
  expect_right(&test);
  const int length = spec.lengths[0];
  for (int head = 0; head < test.laid.q_heads; ++head) {
    const int kv_head = head / spec.q_per_kv;
    expect_row(&test, 0, head, (length - 1) / 2.0 + 32 * kv_head);
    EXPECT(fabs(((const float *)test.lse.host)[head] - log(length)) < 1e-4);
  }
  destroy_attention_case(&test);
}

void expect_untouched(const AttentionCase *test) {
  await_attention_case(test);
  const Buffer *const outputs[] = {&test->out, &test->lse};
  for (int i = 0; i < 2; ++i) {
    EXPECT(download(outputs[i]));
    for (size_t at = 0; at < outputs[i]->bytes; ++at)
      EXPECT(outputs[i]->host[at] == POISON);
  }
}

void expect_batch_invariance(AttentionSpec spec) {
  spec.invariant = true;
  AttentionCase test = make_case(spec);
  expect_right(&test);
  unsigned char *among = allocate(test.out.bytes, 1);
  memcpy(among, test.out.host, test.out.bytes);
  fill_device(&test.out, POISON);
  for (int request = 0; request < spec.batch; ++request) {
    cubinet_attention_args args = test.laid;
    const int first = first_query_of(&test, request);
    args.batch = spec.queries[request] > 0;
    args.q_offsets = NULL;
    args.q_count = 0;
    args.max_q_len = spec.queries[request];
    args.max_kv_len = spec.lengths[request] + (spec.lengths[request] == 0);
    args.sm_budget = 1 + request;
    args.kv_lens += request;
    args.k.page_table += request * args.page_table_stride;
    args.q = device_pointer(&test.q, 2 * (size_t)(first * args.q_token_stride));
    args.out = device_pointer(&test.out, 2 * (size_t)(first * args.out_token_stride));
    args.lse = NULL;
    EXPECT(cubinet_attention(&args, gpu.stream) == CUBINET_OK);
  }
  await_attention_case(&test);
  EXPECT(download(&test.out) && memcmp(among, test.out.host, test.out.bytes) == 0);
  free(among);
  destroy_attention_case(&test);
}

bool launches_role(const cubinet_plan *plan, const char *role) {
  for (int i = 0; i < plan->launch_count; ++i)
    if (strcmp(kernel_at(plan->launches[i].kernel).role, role) == 0)
      return true;
  return false;
}

bool error_names(const char *words) {
  return strstr(cubinet_last_error(), words) != NULL;
}

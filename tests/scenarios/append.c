/* Whole steps of a continuous batch, with the library's own choice of kernels. */
#include <stdlib.h>
#include <string.h>

#include "check/cache_write/case.h"
#include "scenarios/scenario.h"

/* Prefills, decodes, a draft and an idle request. */
static AttentionSpec mixed_spec(void) {
  static const int lengths[] = {900, 70, 0, 2000, 33, 1300}, queries[] = {1, 70, 1, 20, 0, 2};
  AttentionSpec spec = base_spec();
  spec.batch = COUNT(lengths);
  spec.lengths = lengths;
  spec.queries = queries;
  spec.kv_heads = 2;
  spec.q_per_kv = 4;
  spec.causal = true;
  return spec;
}

/* The graph is captured while the requests have each other's parts. */
SCENARIO("append/mixed-batch", mixed_batch, OPEN_GPU) {
  AttentionSpec spec = mixed_spec();
  for (int i = 0; i < 2;
       ++i, spec.kv_dtype = CUBINET_E4M3, spec.scales = PER_TOKEN, spec.tree = true) {
    AttentionCase test = make_case(spec);
    EXPECT(launches_role(&test.plan, "append") && launches_role(&test.plan, "decode"));
    expect_right(&test);

    static const int other_offsets[] = {0, 70, 71, 72, 73, 74, 94};
    GPU_CALL(cuMemcpyHtoD_v2, test.q_offsets.device, other_offsets, sizeof other_offsets);
    begin_capture();
    EXPECT(launch_attention_case(&test, verdict));
    DriverGraphExec graph = end_capture();
    GPU_CALL(cuGraphLaunch, graph, gpu.stream);
    await_attention_case(&test);
    upload(&test.q_offsets);
    fill_device(&test.out, POISON);
    fill_device(&test.lse, POISON);
    GPU_CALL(cuGraphLaunch, graph, gpu.stream);
    EXPECT(verify_attention_case(&test, 0, verdict));
    GPU_CALL(cuGraphExecDestroy, graph);
    destroy_attention_case(&test);
  }
}

SCENARIO("append/batch-invariance", batch_invariance, OPEN_GPU) {
  expect_batch_invariance(mixed_spec());
}

/* Writes tokens `first` to `end` of the one request, and attends to all up to them. */
static void run_step(const WriteCase *test, int first, int end) {
  const AttentionCase *layer = &test->layer;
  cubinet_cache_write_args write = test->args;
  cubinet_attention_args args = layer->laid;
  await_attention_case(layer);
  GPU_CALL(cuMemcpyHtoD_v2, layer->lengths.device, &end, sizeof end);
  cubinet_projection *const inputs[] = {&write.new_q, &write.new_k, &write.new_v};
  for (int i = 0; i < SECTIONS; ++i)
    inputs[i]->data = (const char *)inputs[i]->data + 2 * (size_t)first * test->token_strides[i];
  write.q_count = args.q_count = write.max_q_len = args.max_q_len = end - first;
  args.q = write.q = device_pointer(&layer->q, 2 * (size_t)(first * args.q_token_stride));
  args.out = device_pointer(&layer->out, 2 * (size_t)(first * args.out_token_stride));
  args.lse += first * args.lse_token_stride;
  EXPECT(cubinet_cache_write(&write, gpu.stream) == CUBINET_OK);
  EXPECT(cubinet_attention(&args, gpu.stream) == CUBINET_OK);
}

/* A prompt whole, in chunks and token by token, each time into a cache of NaN. All must store the
 * same bits, and meet the same reference. */
SCENARIO("append/prefill-in-any-steps", prefill_in_any_steps, OPEN_GPU) {
  enum { TOKENS = 150 };
  static const int chunks[] = {TOKENS, 64, 37, 3, 1};
  WriteSpec spec = {base_spec(),   .rope_dim = 128, .neox = true,
                    .fused = true, .bias = true,    .norm = true};
  spec.layer.lengths = (int[]){TOKENS};
  spec.layer.q_len = TOKENS;
  spec.layer.q_per_kv = 4;
  spec.layer.causal = true;
  for (int format = 0; format < 2;
       ++format, spec.layer.kv_dtype = CUBINET_E4M3, spec.layer.scales = PER_TOKEN) {
    WriteCase test;
    AttentionCase *layer = &test.layer;
    EXPECT(create_write_case(&test, &spec, &draws, verdict) && launch_write_case(&test, verdict) &&
           verify_write_case(&test, verdict));
    Buffer stored = layer->pool;
    stored.host = allocate(stored.bytes, 1);
    for (int i = 0; i < COUNT(chunks); ++i) {
      const Buffer *const targets[] = {&layer->pool, &layer->scales, &layer->q,
                                       &layer->out,  &layer->lse,    NULL};
      for (const Buffer *const *target = targets; *target != NULL; ++target)
        fill_device(*target, POISON);
      for (int first = 0; first < TOKENS; first += chunks[i])
        run_step(&test, first, first + chunks[i] < TOKENS ? first + chunks[i] : TOKENS);
      EXPECT(verify_attention_case(layer, 0, verdict));
      EXPECT(download(&stored) && memcmp(stored.host, layer->pool.host, stored.bytes) == 0);
    }
    free(stored.host);
    destroy_write_case(&test);
  }
}

/* Keys 0 to 15, and key 16. */
SCENARIO("append/merged-parts", merged_parts, OPEN_GPU) {
  AttentionCase test = make_case(base_spec());
  Buffer out = create_output(test.out.bytes), lse = create_output(test.lse.bytes),
         cut = create_input(sizeof(int));
  *(int *)cut.host = 16;
  upload(&cut);
  cubinet_attention_args early = test.args, late = test.args;
  early.kv_lens = late.first_keys = device_pointer(&cut, 0);
  late.out = device_pointer(&out, 0);
  late.lse = device_pointer(&lse, 0);
  const cubinet_partial parts[] = {{.out = early.out, .lse = early.lse},
                                   {.out = late.out, .lse = late.lse}};
  cubinet_merge_args merge = {.size = sizeof merge,
                              .dtype = CUBINET_FP16,
                              .part_count = COUNT(parts),
                              .q_heads = 1,
                              .head_dim = 128,
                              .q_count = 1,
                              .parts = parts,
                              .result = parts[0]};
  for (int ramp = 0; ramp < 2; ++ramp) {
    if (ramp)
      make_ramp(&test, 0, 1);
    EXPECT(cubinet_attention(&early, gpu.stream) == CUBINET_OK &&
           cubinet_attention(&late, gpu.stream) == CUBINET_OK);
    EXPECT(cubinet_merge(&merge, gpu.stream) == CUBINET_OK &&
           verify_attention_case(&test, 0, verdict));
  }
  expect_row(&test, 0, 0, 8);

  merge.parts = (cubinet_partial[]){parts[0], {.out = late.out}};
  EXPECT(cubinet_merge(&merge, gpu.stream) == CUBINET_INVALID_ARGUMENT &&
         error_names("parts[1].lse"));
  destroy_buffer(&out);
  destroy_buffer(&lse);
  destroy_buffer(&cut);
  destroy_attention_case(&test);
}

/* The token goes to page 1, which lies over 2^32 elements from page 0. Q turns in place. */
SCENARIO("append/far-write", far_write, OPEN_GPU) {
  const int64_t far = (1LL << 32) + 4096;
  WriteSpec spec = {base_spec(), .rope_dim = 64, .neox = true, .first_position = 9};
  spec.layer.lengths = (int[]){1};
  spec.layer.layout = HEAD_MAJOR;
  spec.layer.page_order = (int[]){1, 0, 2};
  WriteCase test;
  EXPECT(create_write_case(&test, &spec, &draws, verdict));
  const size_t page_bytes = test.layer.pool.bytes / 3;
  const DriverAddress near_page = test.layer.pool.device + page_bytes;
  DriverAddress pool = 0;
  GPU_CALL(cuMemAlloc_v2, &pool, 2 * (size_t)far + page_bytes);
  GPU_CALL(cuMemcpyDtoD_v2, pool + 2 * (size_t)far, near_page, page_bytes);
  GPU_CALL(cuMemcpyDtoD_v2, test.layer.q.device, test.input.device, test.layer.q.bytes);
  test.args.new_q.data = test.args.q;
  test.args.k.data = (void *)(uintptr_t)pool;
  test.args.v.data = (void *)(uintptr_t)(pool + page_bytes / 2);
  test.args.k.page_stride = test.args.v.page_stride = far;
  EXPECT(launch_write_case(&test, verdict));
  await_attention_case(&test.layer);
  GPU_CALL(cuMemcpyDtoD_v2, near_page, pool + 2 * (size_t)far, page_bytes);
  EXPECT(verify_write_case(&test, verdict));
  GPU_CALL(cuMemFree_v2, pool);
  destroy_write_case(&test);
}

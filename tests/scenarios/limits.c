/* Inputs at the edge of what the host declared, or of what fp32 sums can hold. */
#include <stdlib.h>
#include <string.h>

#include "check/cache_write/case.h"
#include "check/formats.h"
#include "check/quantize/case.h"
#include "scenarios/scenario.h"

static bool row_is_nan(const Buffer *buffer, cubinet_dtype dtype, size_t first, size_t count) {
  bool all = true;
  for (size_t i = first; i < first + count; ++i) {
    double value = 0;
    read_values(buffer, dtype, i, 1, &value);
    all &= isnan(value) != 0;
  }
  return all;
}

static WriteCase make_write(WriteSpec spec) {
  WriteCase test;
  EXPECT(create_write_case(&test, &spec, &draws, verdict));
  return test;
}

static void expect_attention_nan(AttentionCase *layer) {
  fill_device(&layer->out, 0);
  EXPECT(launch_attention_case(layer, verdict) && download(&layer->out));
  EXPECT(row_is_nan(&layer->out, layer->spec.dtype, 0, (size_t)layer->spec.head_dim));
}

/* One more token for a request whose only page is full, in each kind of table. */
SCENARIO("limits/full-page", full_page, OPEN_GPU) {
  for (int i = 0; i < 6; ++i) {
    AttentionSpec layer = base_spec();
    layer.lengths = (int[]){16};
    layer.page_size = i % 2 * 16;
    layer.addressing = (Addressing)(i / 2);
    WriteCase test = make_write((WriteSpec){layer, .no_q = true});
    make_ramp(&test.layer, 0, 1);
    *(int *)test.layer.lengths.host = 17;
    upload(&test.layer.lengths);
    const Buffer *pool = &test.layer.pool;
    unsigned char *before = memcpy(allocate(pool->bytes, 1), pool->host, pool->bytes);
    EXPECT(launch_write_case(&test, verdict) && download(pool));
    EXPECT(memcmp(before, pool->host, pool->bytes) == 0);
    expect_attention_nan(&test.layer);
    free(before);
    destroy_write_case(&test);
  }
}

/* Bounds on lengths and on queries decide nothing about where a token goes. */
SCENARIO("limits/write-beyond-bounds", write_beyond_bounds, OPEN_GPU) {
  AttentionSpec layer = base_spec();
  layer.batch = 2;
  layer.lengths = (int[]){70, 9};
  layer.queries = (int[]){40, 2};
  WriteCase test = make_write((WriteSpec){layer, .rope_dim = 128});
  test.args.page_table_stride = test.layer.laid.page_table_stride;
  test.args.max_kv_len = test.args.max_q_len = 3;
  EXPECT(launch_write_case(&test, verdict) && verify_write_case(&test, verdict));
  destroy_write_case(&test);
}

/* TensorRT-LLM's table of [batch][2][pages]: past K's part of a row come V's pages. */
SCENARIO("limits/interleaved-tables", interleaved_tables, OPEN_GPU) {
  AttentionSpec spec = base_spec();
  spec.lengths = (int[]){32};
  spec.layout = ONE_POOL;
  AttentionCase test = make_case(spec);
  test.args.page_table_stride = 4;
  test.args.max_kv_len = 1;
  expect_right(&test);
  *(int *)test.lengths.host = 33;
  upload(&test.lengths);
  expect_attention_nan(&test);
  destroy_attention_case(&test);
}

SCENARIO("limits/outside-rope-table", position_outside_rope_table, OPEN_GPU) {
  WriteCase test = make_write((WriteSpec){base_spec(), .rope_dim = 128, .tables = true});
  test.args.rope_table_rows = 16;
  EXPECT(launch_write_case(&test, verdict) && download(&test.layer.q));
  EXPECT(row_is_nan(&test.layer.q, CUBINET_FP16, 0, 128));
  destroy_write_case(&test);
}

/* The bound is the whole table's size, as it is where a caller knows no better. */
SCENARIO("limits/many-short-requests", many_short_requests, OPEN_GPU) {
  enum { BATCH = 32768 };
  int *lengths = allocate(BATCH, sizeof *lengths);
  lengths[0] = lengths[BATCH - 1] = 8 * 16;
  AttentionSpec spec = base_spec();
  spec.head_dim = 8;
  spec.batch = BATCH;
  spec.lengths = lengths;
  spec.addressing = BY_OFFSET;
  spec.sm_budget = 2;
  AttentionCase test = make_case(spec);
  test.args.max_kv_len = BATCH * 8 * 16;
  expect_right(&test);
  destroy_attention_case(&test);
  free(lengths);
}

/* The root, two twins under it, and a child of the second twin. Each must get what it would as the
 * end of a chain of its ancestors, which for these values a sum over positions gives. */
static void tree_depths_with(AttentionSpec spec) {
  static const uint32_t rows[] = {0x1, 0x3, 0x5, 0xd};
  static const int depths[] = {0, 1, 1, 2};
  enum { PREFIX = 6 };
  spec.lengths = (int[]){PREFIX + COUNT(rows)};
  spec.q_len = COUNT(rows);
  spec.tree = true;
  for (int option = 0; option < 4; ++option) {
    spec.window = option < 2 ? 2 + 2 * option : 0;
    spec.chunk = option == 2 ? PREFIX + 1 : 0;
    spec.alibi = option == 3;
    AttentionCase test = make_case(spec);
    make_ramp(&test, 0, 1);
    memcpy(test.tree.host, rows, sizeof rows);
    for (int i = 0; i < COUNT(rows); ++i)
      set_values(&test.pool, spec.dtype, cache_row(&test, true, 0, PREFIX + i, 0), 128,
                 PREFIX + depths[i]);
    upload(&test.tree);
    upload(&test.pool);
    expect_right(&test);
    for (int i = 0; i < COUNT(rows); ++i) {
      const int own = PREFIX + depths[i];
      const int first = spec.window  ? own - spec.window + 1
                        : spec.chunk ? own / spec.chunk * spec.chunk
                                     : 0;
      double sum = 0, weights = 0;
      for (int position = first; position <= own; ++position) {
        const double weight = exp(float_at(&test.slopes, 0, 0) * (position - own));
        sum += weight * position;
        weights += weight;
      }
      expect_row(&test, i, 0, sum / weights);
    }
    destroy_attention_case(&test);
  }
}

SCENARIO("limits/tree-depths", tree_depths, OPEN_GPU) {
  on_each_kernel(tree_depths_with);
}

/* No key repeats. int4's codes lie around their zero points, so their mean all but cancels. */
SCENARIO("limits/long-context", long_context, OPEN_GPU) {
  for (int i = 0; i < 4; ++i) {
    const bool nibbles = i >= 2;
    AttentionSpec spec = base_spec();
    spec.kv_dtype = nibbles ? CUBINET_INT4 : CUBINET_FP16;
    spec.head_dim = nibbles ? 64 : 16;
    spec.lengths = (int[]){nibbles ? 131072 : 1000000};
    spec.q_len = i % 2 ? 33 : 1;
    spec.scales = PER_HEAD;
    spec.sm_budget = 1;
    spec.invariant = i % 2;
    spec.biased = true;
    spec.peaked = false;
    AttentionCase test = make_case(spec);
    EXPECT(launch_attention_case(&test, verdict) && verify_attention_case(&test, 1, verdict));
    destroy_attention_case(&test);
  }
}

/* It must spoil its own block's scale and no other. */
SCENARIO("limits/nan-in-activations", nan_in_activations, OPEN_GPU) {
  for (int i = 0; i < 6; ++i) {
    const bool nvfp4 = i / 2 == 2;
    const cubinet_quantize_args shape = {.size = sizeof shape,
                                         .flags = i / 2 == 1 ? CUBINET_QUANTIZE_POWERS_OF_TWO : 0,
                                         .dtype = CUBINET_BF16,
                                         .out_dtype = nvfp4 ? CUBINET_NVFP4 : CUBINET_E4M3,
                                         .m = 1,
                                         .k = 256,
                                         .x_stride = 256,
                                         .out_stride = 256,
                                         .scales = {NULL, 0, !nvfp4}};
    QuantizeCase test;
    create_quantize_case(&test, &shape, 0, &draws);
    ((uint16_t *)test.x.host)[37] = i % 2 ? 0x7f80 : 0x7fc0;
    upload(&test.x);
    fill_device(&test.scales, 0);
    launch_quantize_case(&test, verdict);
    EXPECT(download(&test.scales));
    for (size_t block = 0; block < (nvfp4 ? 16U : 2U); ++block)
      EXPECT((nvfp4 ? row_is_nan(&test.scales, CUBINET_E4M3, block, 1)
                    : isnan(float_at(&test.scales, block, 0)) != 0) == (block == (nvfp4 ? 2 : 0)));
    destroy_quantize_case(&test);
  }
}

/* In K and in V, with scales that the write makes and, for e4m3, with the caller's. */
SCENARIO("limits/nan-in-new-token", nan_in_new_token, OPEN_GPU) {
  for (int i = 0; i < 6; ++i) {
    AttentionSpec layer = base_spec();
    layer.kv_dtype = i < 2 ? CUBINET_INT8 : CUBINET_E4M3;
    layer.scales = i < 4 ? PER_TOKEN : PER_TENSOR;
    WriteCase test = make_write((WriteSpec){layer, .no_q = true});
    ((uint16_t *)test.input.host)[test.starts[1 + i % 2] + 77] = 0x7e00;
    upload(&test.input);
    fill_device(&test.layer.out, 0);
    EXPECT(launch_write_case(&test, verdict) && launch_attention_case(&test.layer, verdict));
    EXPECT(download(&test.layer.out) && row_is_nan(&test.layer.out, CUBINET_FP16, 77, 1));
    destroy_write_case(&test);
  }
}

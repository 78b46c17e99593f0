/* Latent attention, with the library's own choice of kernels. */
#include <string.h>

#include "check/cache_write/case.h"
#include "scenarios/scenario.h"

enum { LATENT = 512, ROTARY = 64, EXPANDED = 128 };

static AttentionSpec latent_spec(int heads) {
  AttentionSpec spec = base_spec();
  spec.head_dim = LATENT + ROTARY;
  spec.head_dim_v = LATENT;
  spec.q_per_kv = heads;
  spec.latent = true;
  return spec;
}

/* A head's matrix from the latent channels to those of K or V. With a few terms of 1 or -1 in each
 * row, every product with the case's coarse values is exact in fp16. */
enum { TERMS = 4 };
typedef struct Expansion {
  int channel[EXPANDED][TERMS];
  int sign[EXPANDED][TERMS];
} Expansion;

static void draw_expansion(Expansion *matrix) {
  for (int row = 0; row < EXPANDED; ++row)
    for (int term = 0; term < TERMS; ++term) {
      matrix->channel[row][term] = random_below(&draws, LATENT);
      matrix->sign[row][term] = 2 * random_below(&draws, 2) - 1;
    }
}

static void expand(const Expansion *matrix, const double *latent, double *expanded) {
  memset(expanded, 0, EXPANDED * sizeof *expanded);
  for (int row = 0; row < EXPANDED; ++row)
    for (int term = 0; term < TERMS; ++term)
      expanded[row] += matrix->sign[row][term] * latent[matrix->channel[row][term]];
}

static void absorb(const Expansion *matrix, const double *query, double *absorbed) {
  memset(absorbed, 0, LATENT * sizeof *absorbed);
  for (int row = 0; row < EXPANDED; ++row)
    for (int term = 0; term < TERMS; ++term)
      absorbed[matrix->channel[row][term]] += matrix->sign[row][term] * query[row];
}

static void draw_row(double *row, int channels) {
  for (int i = 0; i < channels; ++i)
    row[i] = (random_below(&draws, 33) - 16) / 8.0;
}

static void store_row(const Buffer *buffer, size_t first, const double *row, int channels) {
  for (int i = 0; i < channels; ++i)
    set_values(buffer, CUBINET_FP16, first + (size_t)i, 1, row[i]);
}

SCENARIO("latent/absorbed-equals-expanded", absorbed_equals_expanded, OPEN_GPU) {
  enum { HEADS = 16, TOKENS = 333 };
  static Expansion to_keys[HEADS], to_values[HEADS];
  AttentionSpec spec = latent_spec(HEADS);
  spec.lengths = (int[]){TOKENS};
  spec.softmax_scale = 1 / sqrtf(EXPANDED + ROTARY);
  AttentionCase absorbed = make_case(spec);
  EXPECT(launches_role(&absorbed.plan, "latent"));
  spec.latent = false;
  spec.kv_heads = HEADS;
  spec.q_per_kv = 1;
  spec.head_dim = EXPANDED + ROTARY;
  spec.head_dim_v = EXPANDED;
  AttentionCase expanded = make_case(spec);

  double wide[LATENT + ROTARY], narrow[EXPANDED + ROTARY];
  for (size_t head = 0; head < HEADS; ++head) {
    draw_expansion(&to_keys[head]);
    draw_expansion(&to_values[head]);
    draw_row(narrow, COUNT(narrow));
    absorb(&to_keys[head], narrow, wide);
    memcpy(wide + LATENT, narrow + EXPANDED, sizeof(double[ROTARY]));
    store_row(&absorbed.q, head * COUNT(wide), wide, COUNT(wide));
    store_row(&expanded.q, head * COUNT(narrow), narrow, COUNT(narrow));
  }
  for (int token = 0; token < TOKENS; ++token) {
    draw_row(wide, COUNT(wide));
    store_row(&absorbed.pool, cache_row(&absorbed, false, 0, token, 0), wide, COUNT(wide));
    memcpy(narrow + EXPANDED, wide + LATENT, sizeof(double[ROTARY]));
    for (int i = 0; i < 2 * HEADS; ++i) {
      const bool values = i % 2 != 0;
      expand(&(values ? to_values : to_keys)[i / 2], wide, narrow);
      store_row(&expanded.pool, cache_row(&expanded, values, 0, token, i / 2), narrow,
                values ? EXPANDED : COUNT(narrow));
    }
  }
  const AttentionCase *const both[] = {&absorbed, &expanded};
  for (int i = 0; i < 2; ++i) {
    upload(&both[i]->q);
    upload(&both[i]->pool);
    expect_right(both[i]);
  }

  /* Each of the two is within 1e-3 of the truth. */
  for (size_t head = 0; head < HEADS; ++head) {
    double direct[EXPANDED], difference = 0, norm = 0;
    read_values(&absorbed.out, CUBINET_FP16, head * LATENT, LATENT, wide);
    read_values(&expanded.out, CUBINET_FP16, head * EXPANDED, EXPANDED, direct);
    expand(&to_values[head], wide, narrow);
    for (int i = 0; i < EXPANDED; ++i) {
      difference += (narrow[i] - direct[i]) * (narrow[i] - direct[i]);
      norm += direct[i] * direct[i];
    }
    EXPECT(sqrt(difference / norm) <= 2e-3);
    EXPECT(fabs(float_at(&absorbed.lse, head, NAN) - float_at(&expanded.lse, head, NAN)) <= 1e-2);
  }
  destroy_attention_case(&absorbed);
  destroy_attention_case(&expanded);
}

/* With V of its own and, where it fits, as the start of K. */
SCENARIO("latent/every-pair-of-dims", every_pair_of_dims, OPEN_GPU) {
  static const int dims[] = {128, 192, 512, 576};
  AttentionSpec spec = latent_spec(5);
  spec.lengths = (int[]){70};
  for (int i = 0; i < 4 * 4 * 2 * 2; ++i) {
    spec.head_dim = dims[i % 4];
    spec.head_dim_v = dims[i / 4 % 4];
    spec.latent = i / 16 % 2 != 0;
    spec.kv_dtype = i < 32 ? CUBINET_FP16 : CUBINET_E4M3;
    spec.scales = i % 3 == 0 ? PER_TENSOR : i % 3 == 1 ? PER_CHANNEL : PER_TOKEN;
    if (spec.latent && spec.head_dim_v > spec.head_dim)
      continue;
    AttentionCase test = make_case(spec);
    expect_right(&test);
    destroy_attention_case(&test);
  }
}

/* A prompt, drafts, decodes and an idle request. */
static AttentionSpec mixed_spec(int heads) {
  static const int lengths[] = {1200, 40, 0, 600, 33, 130}, queries[] = {1, 33, 1, 3, 0, 8};
  AttentionSpec spec = latent_spec(heads);
  spec.batch = COUNT(lengths);
  spec.lengths = lengths;
  spec.queries = queries;
  spec.causal = true;
  return spec;
}

/* Only a batch-invariant call leaves the prompt to an append kernel. */
SCENARIO("latent/write-and-attend", write_and_attend, OPEN_GPU) {
  for (int invariant = 0; invariant < 2; ++invariant) {
    WriteSpec spec = {mixed_spec(8), .rope_dim = ROTARY, .norm = true, .joined = true};
    spec.layer.invariant = invariant;
    WriteCase test;
    EXPECT(create_write_case(&test, &spec, &draws, verdict) && launch_write_case(&test, verdict) &&
           verify_write_case(&test, verdict));
    EXPECT(launches_role(&test.layer.plan, "latent"));
    EXPECT(launches_role(&test.layer.plan, "append") == spec.layer.invariant);
    expect_right(&test.layer);
    destroy_write_case(&test);
  }
}

SCENARIO("latent/batch-invariance", batch_invariance, OPEN_GPU) {
  expect_batch_invariance(mixed_spec(8));
  expect_batch_invariance(mixed_spec(24));
}

/* Page 1 lies over 2^32 elements from page 0. Then the table names pages outside the pool. */
SCENARIO("latent/far-and-missing-pages", far_and_missing_pages, OPEN_GPU) {
  const int64_t far = (1LL << 32) + 4096;
  for (int heads = 16; heads <= 64; heads *= 4) {
    AttentionSpec spec = latent_spec(heads);
    spec.page_size = 32;
    spec.page_order = (int[]){1, 0, 2};
    AttentionCase test = make_case(spec);
    const size_t page_bytes = 2 * (size_t)test.laid.k.page_stride;
    DriverAddress pool = 0;
    GPU_CALL(cuMemAlloc_v2, &pool, 2 * (size_t)far + page_bytes);
    GPU_CALL(cuMemcpyDtoD_v2, pool + 2 * (size_t)far, test.pool.device + page_bytes, page_bytes);
    test.args.k = test.laid.k;
    test.args.k.data = (void *)(uintptr_t)pool;
    test.args.k.page_stride = far;
    test.args.page_count = 2;
    expect_right(&test);
    for (int page = -1; page <= 2; page += 3) {
      *(int *)test.tables.host = page;
      upload(&test.tables);
      EXPECT(cubinet_attention_validate(&test.args, gpu.stream) == CUBINET_INVALID_ARGUMENT);
      test.spoilt = 0;
      expect_right(&test);
    }
    GPU_CALL(cuMemFree_v2, pool);
    destroy_attention_case(&test);
  }
}

/* The cases that the sampler's kernels must pass, and its benchmark.
 *
 * The draw without filters is held to its distribution. A filtered draw must then be the very token
 * that the same seed gives with no filter, once the reference has taken out what they drop. */
#include <stdlib.h>
#include <string.h>

#include "check/formats.h"
#include "check/rows/case.h"

enum { LOGITS, TEMPERATURES, TOP_K, TOP_P, MIN_P, SEEDS, POSITIONS, INPUTS };

#define ITEMS(type, test, input) ((type *)(test)->inputs[input].host)

static cubinet_status launch(const RowCase *test) {
  return cubinet_sample(&test->sample, gpu.stream);
}

static size_t place_of(const RowCase *test, int row, int token) {
  return (size_t)(row * test->sample.logits_stride + token);
}

static double logit_at(const RowCase *test, int row, int token) {
  double logit = 0;
  if (test->sample.dtype == CUBINET_FP32)
    logit = float_at(&test->inputs[LOGITS], place_of(test, row, token), 0);
  else
    read_values(&test->inputs[LOGITS], test->sample.dtype, place_of(test, row, token), 1, &logit);
  return isnan(logit) ? -INFINITY : logit;
}

static void set_logit(const RowCase *test, int row, int token, double logit) {
  const cubinet_dtype dtype = test->sample.dtype;
  const uint16_t unusual = isnan(logit) ? 0x7fff : dtype == CUBINET_FP16 ? 0xfc00 : 0xff80;
  if (dtype == CUBINET_FP32)
    ITEMS(float, test, LOGITS)[place_of(test, row, token)] = (float)logit;
  else
    ITEMS(uint16_t, test, LOGITS)
  [place_of(test, row, token)] = isfinite(logit) ? encode_value(dtype, logit) : unusual;
}

static int64_t token_at(const RowCase *test, int row) {
  return test->sample.flags & CUBINET_SAMPLE_INT64_TOKENS ? ((int64_t *)test->out.host)[row]
                                                          : ((int32_t *)test->out.host)[row];
}

static void verify(const RowCase *test, Verdict *verdict) {
  const cubinet_sample_args *args = &test->sample;
  for (int row = 0; row < args->m && verdict->outcome != FAILED; ++row) {
    const int64_t token = token_at(test, row);
    int best = 0;
    double mass = 0, peak = -INFINITY;
    for (int i = 0; i < args->n; ++i)
      if (logit_at(test, row, i) > peak)
        peak = logit_at(test, row, best = i);
    for (int i = 0; i < args->n; ++i)
      mass += exp(logit_at(test, row, i) - peak);
    const bool is_greedy =
        args->temperatures == NULL || isinf(peak) || ITEMS(float, test, TEMPERATURES)[row] <= 0;
    if (token < 0 || token >= args->n || (is_greedy && token != best)) {
      fail(verdict, "row %d of %d logits gave the token %lld", row, args->n, (long long)token);
      return;
    }
    const double right = logit_at(test, row, (int)token) - peak - log(mass),
                 actual = float_at(&test->second_out, (size_t)row, 0);
    if (isinf(peak) ? !isnan(actual) : !(fabs(actual - right) <= 1e-4))
      fail(verdict, "row %d of %d logits has a log-probability of %g, not %g", row, args->n, actual,
           right);
  }
}

/* Its logits are normal, at a temperature of 1 with no filter. Nothing is uploaded yet. Each row
 * has `same_row`, unless that is null. */
static cubinet_status create(RowCase *test, cubinet_sample_args shape, const double *same_row,
                             Random *random, cubinet_plan *plan) {
  *test = (RowCase){.sample = shape, .launch = launch, .verify = verify};
  cubinet_sample_args *args = &test->sample;
  const size_t m = (size_t)args->m;
  const bool has_wide_positions = (args->flags & CUBINET_SAMPLE_INT64_POSITIONS) != 0;
  test->inputs[LOGITS] =
      create_input(place_of(test, args->m - 1, args->n) * (args->dtype == CUBINET_FP32 ? 4 : 2));
  memset(test->inputs[LOGITS].host, 0x7b, test->inputs[LOGITS].bytes); /* gaps would win */
  for (int i = TEMPERATURES; i < INPUTS; ++i)
    test->inputs[i] =
        create_input(m * (i == SEEDS || (i == POSITIONS && has_wide_positions) ? 8 : 4));
  for (int row = 0; row < args->m; ++row) {
    for (int token = 0; token < args->n; ++token)
      set_logit(test, row, token, same_row != NULL ? same_row[token] : 2 * random_normal(random));
    ITEMS(float, test, TEMPERATURES)[row] = ITEMS(float, test, TOP_P)[row] = 1;
    ITEMS(float, test, MIN_P)[row] = 0;
    ITEMS(uint64_t, test, SEEDS)[row] = random_bits(random);
  }
  test->out = create_output(m * (args->flags & CUBINET_SAMPLE_INT64_TOKENS ? 8 : 4));
  test->second_out = create_output(m * sizeof(float));
  args->logits = device_pointer(&test->inputs[LOGITS], 0);
  args->temperatures = device_pointer(&test->inputs[TEMPERATURES], 0);
  args->top_k = device_pointer(&test->inputs[TOP_K], 0);
  args->top_p = device_pointer(&test->inputs[TOP_P], 0);
  args->min_p = device_pointer(&test->inputs[MIN_P], 0);
  args->seeds = device_pointer(&test->inputs[SEEDS], 0);
  args->positions = device_pointer(&test->inputs[POSITIONS], 0);
  args->tokens = device_pointer(&test->out, 0);
  args->logprobs = device_pointer(&test->second_out, 0);
  const cubinet_status status = cubinet_sample_match(args, &gpu.device, plan);
  test->workspace = create_scratch(plan->workspace_bytes);
  args->workspace = device_pointer(&test->workspace, 0);
  args->workspace_bytes = plan->workspace_bytes;
  return status;
}

static void upload_inputs(const RowCase *test) {
  for (int i = 0; i < INPUTS; ++i)
    upload(&test->inputs[i]);
}

static int descending(const void *a, const void *b) {
  return (*(const double *)a < *(const double *)b) - (*(const double *)a > *(const double *)b);
}

/* The last of the `count` sorted logits that equal that at `rank`. */
static int last_tie(const double *sorted, int count, int rank) {
  while (rank + 1 < count && sorted[rank + 1] == sorted[rank])
    ++rank;
  return rank;
}

/* Sets the row's filters, and returns the lowest logit that they keep. A threshold lies halfway
 * between two tokens', so that no rounding can move one across it. */
static double draw_filters(const RowCase *test, int row, Random *random) {
  const int n = test->sample.n;
  const double temperature = ITEMS(float, test, TEMPERATURES)[row];
  double *sorted = allocate(2 * (size_t)n + 1, sizeof *sorted), *above = sorted + n;
  for (int i = 0; i < n; ++i)
    sorted[i] = logit_at(test, row, i);
  qsort(sorted, (size_t)n, sizeof *sorted, descending);
  for (int i = 0; i < n; ++i)
    above[i + 1] = above[i] + exp((sorted[i] - sorted[0]) / temperature);
  int last = n - 1;
  if (one_in(random, 2)) {
    const int k = ITEMS(int32_t, test, TOP_K)[row] =
        1 + random_below(random, one_in(random, 4) ? n + 2 : 6);
    last = last_tie(sorted, n, k <= n ? k - 1 : n - 1);
  }
  const double total = above[last + 1];
  const int rank =
      last_tie(sorted, n, random_below(random, one_in(random, 4) || last < 6 ? last + 1 : 6));
  const double weight = above[rank + 1] - above[rank];
  if (one_in(random, 2) && weight > 1e-4 * total) {
    ITEMS(float, test, TOP_P)
    [row] = rank == 0 ? 0 : (float)((above[rank + 1] - weight / 2) / total);
    last = rank;
  }
  const int edge = last_tie(sorted, n, random_below(random, n < 8 ? n : 8));
  const double next = edge + 1 < n ? above[edge + 2] - above[edge + 1] : 0,
               own = above[edge + 1] - above[edge];
  if (one_in(random, 3) && own > 1e-6 && own > 1.001 * next) {
    ITEMS(float, test, MIN_P)[row] = (float)((own + next) / 2);
    last = edge < last ? edge : last;
  }
  const double floor = sorted[last];
  free(sorted);
  return floor;
}

/* Rows with ties and both zeros, with masked tokens, with nothing else, and far from zero. */
static void roughen(const RowCase *test, int row, Random *random) {
  const int kind = random_below(random, 8);
  for (int i = 0; i < test->sample.n && kind < 4; ++i) {
    const double logit = logit_at(test, row, i);
    set_logit(test, row, i,
              kind == 0   ? fmin(round(logit / 2), one_in(random, 2) ? 0.0 : -0.0)
              : kind == 1 ? logit - 300
              : kind == 2 && one_in(random, 8)       ? logit
              : kind == 3 && row % 2 && i % 700 == 0 ? logit
              : one_in(random, 2)                    ? NAN
                                                     : -INFINITY);
  }
}

static void check_filters(cubinet_sample_args shape, Random *random, Verdict *verdict) {
  static const float temperatures[] = {0, 0.01F, 0.7F, 1, 5, 50};
  RowCase test;
  create(&test, shape, NULL, random, &(cubinet_plan){.size = sizeof(cubinet_plan)});
  double *floors = allocate((size_t)shape.m, sizeof *floors);
  for (int row = 0; row < shape.m; ++row) {
    roughen(&test, row, random);
    const float temperature = temperatures[random_below(random, COUNT(temperatures))];
    ITEMS(float, &test, TEMPERATURES)[row] = temperature;
    floors[row] = temperature > 0 ? draw_filters(&test, row, random) : -INFINITY;
  }
  upload_inputs(&test);
  run_row_case(&test, verdict);
  unsigned char *filtered = memcpy(allocate(test.out.bytes, 1), test.out.host, test.out.bytes);
  for (int row = 0; row < shape.m; ++row)
    for (int i = 0; i < shape.n; ++i)
      if (logit_at(&test, row, i) < floors[row])
        set_logit(&test, row, i, -INFINITY);
  upload_inputs(&test);
  test.sample.top_k = NULL;
  test.sample.top_p = test.sample.min_p = NULL;
  run_row_case(&test, verdict);
  if (memcmp(filtered, test.out.host, test.out.bytes) != 0)
    fail(verdict, "with %d logits, the filters do not keep what the reference does", shape.n);
  free(filtered);
  free(floors);
  destroy_row_case(&test);
}

/* Pearson's test, with rows that differ by consecutive seeds or positions. Every 64th token is
 * likely, and the others share the last bin. A fair sampler fails it once in 10^9 runs. */
static void check_distribution(cubinet_sample_args shape, Random *random, Verdict *verdict) {
  enum { BINS = 11, APART = 64 };
  const double temperature = 0.8, most_of_chi_squared = 63;
  double expected[BINS] = {0}, counts[BINS] = {0}, total = 0, chi_squared = 0;
  RowCase test;
  shape.m = gpu.is_slow ? 1000 : 50000;
  shape.logits_stride = shape.n = APART * (BINS - 1);
  create(&test, shape, NULL, random, &(cubinet_plan){.size = sizeof(cubinet_plan)});
  const uint64_t seed = random_bits(random);
  for (int row = 0; row < shape.m; ++row) {
    for (int i = 0; i < shape.n; ++i)
      set_logit(&test, row, i, i % APART == 0 ? 4 + i / 400.0 : i % 2);
    ITEMS(float, &test, TEMPERATURES)[row] = (float)temperature;
    ITEMS(uint64_t, &test, SEEDS)[row] = seed + (uint64_t)row / 50;
    ITEMS(int32_t, &test, POSITIONS)[row] = row % 50;
  }
  upload_inputs(&test);
  run_row_case(&test, verdict);
  for (int i = 0; i < shape.n; ++i) {
    const double weight = exp(logit_at(&test, 0, i) / temperature);
    expected[i % APART == 0 ? i / APART : BINS - 1] += weight;
    total += weight;
  }
  for (int row = 0; row < shape.m && verdict->outcome != FAILED; ++row)
    ++counts[token_at(&test, row) % APART == 0 ? token_at(&test, row) / APART : BINS - 1];
  for (int bin = 0; bin < BINS; ++bin) {
    const double mean = expected[bin] / total * shape.m;
    chi_squared += (counts[bin] - mean) * (counts[bin] - mean) / mean;
  }
  if (chi_squared > most_of_chi_squared)
    fail(verdict, "the tokens are not distributed as they should be: chi squared is %.0f",
         chi_squared);
  destroy_row_case(&test);
}

static void check_sample(int index, Random *random, Verdict *verdict) {
  static const struct {
    int m, n;
  } shapes[] = {{4, 1},    {40, 7},    {20, 511},  {20, 512},
                {20, 513}, {30, 4001}, {6, 50257}, {2, 300000}};
  const cubinet_kernel kernel = kernel_at(index);
  cubinet_sample_args shape = {.size = sizeof shape,
                               .dtype = find_property(&kernel, "dtype")->max,
                               .kernel_name = kernel.name};
  check_distribution(shape, random, verdict);
  for (int i = 0; i < COUNT(shapes); ++i) {
    shape.flags = (uint32_t)i & (CUBINET_SAMPLE_INT64_TOKENS | CUBINET_SAMPLE_INT64_POSITIONS);
    shape.m = shapes[i].m;
    shape.n = shapes[i].n;
    shape.logits_stride = shape.n + random_below(random, 3);
    check_filters(shape, random, verdict);
  }
}

static cubinet_status create_timed(RowCase *test, RowShape shape, Random *random,
                                   cubinet_plan *plan) {
  enum { GREEDY = 1, K50, P90, BOTH };
  enum { DRAWN = 1 << 20 }; /* once, since the copies have a hundred million logits */
  static double logits[DRAWN];
  for (int i = logits[0] == 0 ? 0 : DRAWN; i < DRAWN; ++i)
    logits[i] = 2 * random_normal(random);
  const cubinet_status status = create(test,
                                       (cubinet_sample_args){.size = sizeof test->sample,
                                                             .dtype = CUBINET_FP32,
                                                             .m = shape.m,
                                                             .n = shape.n,
                                                             .logits_stride = shape.n,
                                                             .kernel_name = shape.kernel_name},
                                       shape.n <= DRAWN ? logits : NULL, random, plan);
  for (int row = 0; row < shape.m; ++row) {
    ITEMS(float, test, TEMPERATURES)[row] = shape.option == GREEDY ? 0 : 1;
    ITEMS(int32_t, test, TOP_K)[row] = shape.option == K50 || shape.option == BOTH ? 50 : 0;
    ITEMS(float, test, TOP_P)[row] = shape.option >= P90 ? 0.9F : 1;
  }
  upload_inputs(test);
  return status;
}

static const Role roles[] = {{"summarise", check_sample}, {"choose", check_sample}, {NULL}};
static const char *const usual_cases[] = {"sample/1x128256/greedy",
                                          "sample/1x128256",
                                          "sample/1x128256/k50p90",
                                          "sample/128x128256/greedy",
                                          "sample/128x128256",
                                          "sample/128x128256/k50p90",
                                          NULL};
static const RowBench family = {
    "sample", (const char *const[]){"/greedy", "/k50", "/p90", "/k50p90", NULL}, create_timed};

DEFINE_ROW_CHECKS(sample);

/* The cases that the router must pass. A choice may differ from fp64's only where fp32 cannot tell.
 */
#include <stdlib.h>

#include "check/busy.h"
#include "check/nonlinearity.h"
#include "check/operator.h"

enum { TABLE_ROWS = 5 };

static const double slack = 2e-6;

typedef struct RouteCase {
  cubinet_route_args args;
  Buffer logits, bias, scales, table, tokens, ids, weights;
} RouteCase;

static int64_t integer_at(const RouteCase *test, const Buffer *buffer, int64_t index) {
  return test->args.flags & CUBINET_ROUTE_INT64_LOOKUP ? ((const int64_t *)buffer->host)[index]
                                                       : ((const int32_t *)buffer->host)[index];
}

static Buffer create_numbers(cubinet_dtype dtype, int count, double spread, Random *random) {
  return dtype == CUBINET_FP32 ? create_floats((size_t)count, -2 * spread, 2 * spread, random)
                               : create_matrix(dtype, 1, count, 0, spread, random);
}

/* From -1 to `end`, both of which are out of range. */
static Buffer create_integers(const RouteCase *test, int count, int end, Random *random) {
  const bool is_wide = (test->args.flags & CUBINET_ROUTE_INT64_LOOKUP) != 0;
  const Buffer buffer = create_input((size_t)count * (is_wide ? 8 : 4));
  for (int i = 0; i < count; ++i)
    if (is_wide)
      ((int64_t *)buffer.host)[i] = random_below(random, end + 2) - 1;
    else
      ((int32_t *)buffer.host)[i] = random_below(random, end + 2) - 1;
  upload(&buffer);
  return buffer;
}

static void read_scores(const RouteCase *test, int token, double *scores) {
  const cubinet_route_args *args = &test->args;
  double sum = 0;
  for (int i = 0; i < args->experts; ++i) {
    const double logit =
        number_at(&test->logits, args->dtype, (size_t)(token * args->logits_stride + i), 0);
    sum += scores[i] = args->score == CUBINET_SCORE_SOFTMAX   ? exp(logit)
                       : args->score == CUBINET_SCORE_SIGMOID ? logistic(logit)
                                                              : sqrt(log1p(exp(logit)));
  }
  for (int i = 0; i < args->experts && args->score == CUBINET_SCORE_SOFTMAX; ++i)
    scores[i] /= sum;
}

/* Sets the keys of losing groups to minus infinity. False if the last winner is too close to call.
 */
static bool drop_groups(const cubinet_route_args *args, double *keys) {
  const int size = args->experts / args->groups;
  double merits[32] = {0}, last_winner = INFINITY, first_loser = -INFINITY;
  for (int group = 0; group < args->groups; ++group) {
    double best = -INFINITY, second = -INFINITY;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = fmax(second, fmin(best, keys[i]));
      best = fmax(best, keys[i]);
    }
    merits[group] = best + (args->flags & CUBINET_ROUTE_GROUPS_BY_MAX || size == 1 ? 0 : second);
  }
  for (int group = 0; group < args->groups; ++group) {
    int rank = 0;
    for (int other = 0; other < args->groups; ++other)
      rank += merits[other] > merits[group] || (merits[other] == merits[group] && other < group);
    last_winner = rank == args->top_groups - 1 ? merits[group] : last_winner;
    first_loser = rank == args->top_groups ? merits[group] : first_loser;
    for (int i = 0; i < size && rank >= args->top_groups; ++i)
      keys[group * size + i] = -INFINITY;
  }
  return last_winner == first_loser || last_winner - first_loser > 2 * slack * fabs(last_winner);
}

static bool is_choice_right(const RouteCase *test, const double *scores, const int *ids,
                            double *keys) {
  const cubinet_route_args *args = &test->args;
  for (int i = 0; i < args->experts; ++i)
    keys[i] = scores[i] + number_at(&test->bias, args->vector_dtype, (size_t)i, 0);
  const bool is_decided = args->groups == 0 || drop_groups(args, keys);
  for (int choice = 0; choice < args->top_k; ++choice) {
    int best = 0;
    const int id = ids[choice];
    for (int i = 0; i < args->experts; ++i)
      best = keys[i] > keys[best] ? i : best;
    if (id < 0 || id >= args->experts)
      return false;
    const double gap = keys[best] - keys[id];
    if (is_decided && id != best &&
        !(gap > 0 && gap < slack * fmax(scores[best], fabs(keys[best]))))
      return false;
    keys[id] = -INFINITY;
  }
  return true;
}

static bool is_lookup_right(const RouteCase *test, int token, const int *ids) {
  const int64_t row = integer_at(test, &test->tokens, token);
  bool right = true;
  for (int choice = 0; choice < test->args.top_k; ++choice) {
    const int64_t id = row >= 0 && row < TABLE_ROWS
                           ? integer_at(test, &test->table, row * test->args.top_k + choice)
                           : -1;
    right &= ids[choice] == (id < test->args.experts ? id : -1);
  }
  return right;
}

static bool are_weights_right(const RouteCase *test, const double *scores, const int *ids,
                              const float *weights) {
  const cubinet_route_args *args = &test->args;
  double sum = 1e-20;
  bool right = true;
  for (int choice = 0; choice < args->top_k; ++choice)
    sum += ids[choice] >= 0 ? scores[ids[choice]] : 0;
  for (int choice = 0; choice < args->top_k; ++choice) {
    const int id = ids[choice];
    const double wanted = id < 0 ? 0
                                 : scores[id] / (args->flags & CUBINET_ROUTE_NORMALIZE ? sum : 1) *
                                       (args->scale != 0 ? args->scale : 1) *
                                       number_at(&test->scales, args->vector_dtype, (size_t)id, 1);
    right &= fabs(weights[choice] - wanted) <= 1e-5 * fabs(wanted);
  }
  return right;
}

static void verify(const RouteCase *test, Verdict *verdict) {
  const cubinet_route_args *args = &test->args;
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  if (!download(&test->ids) || !download(&test->weights))
    fail(verdict, "guard bytes were overwritten");
  double *scores = allocate(2 * (size_t)args->experts, sizeof *scores);
  for (int token = 0; token < args->m; ++token) {
    const size_t first = (size_t)token * (size_t)args->top_k;
    const int *ids = (const int *)test->ids.host + first;
    read_scores(test, token, scores);
    const char *wrong =
        !(args->table_rows != 0 ? is_lookup_right(test, token, ids)
                                : is_choice_right(test, scores, ids, scores + args->experts))
            ? "ids"
        : !are_weights_right(test, scores, ids, (const float *)test->weights.host + first)
            ? "weights"
            : NULL;
    if (wrong != NULL)
      fail(verdict,
           "token %d has wrong %s, with %d of %d experts, score %d, %d groups and flags 0x%x",
           token, wrong, args->top_k, args->experts, args->score, args->groups, args->flags);
  }
  free(scores);
}

static void queue(const void *args, Verdict *verdict) {
  if (cubinet_route(args, gpu.stream) != CUBINET_OK)
    fail(verdict, "%s", cubinet_last_error());
}

static void run(cubinet_route_args shape, Random *random, Verdict *verdict) {
  RouteCase test = {shape};
  cubinet_route_args *args = &test.args;
  test.logits = create_numbers(args->dtype, args->m * (int)args->logits_stride,
                               one_in(random, 2) ? 1 : 3, random);
  if (args->table_rows != 0) {
    test.table = create_integers(&test, TABLE_ROWS * args->top_k, args->experts, random);
    test.tokens = create_integers(&test, args->m, TABLE_ROWS, random);
  } else if (one_in(random, 2)) {
    test.bias = create_numbers(args->vector_dtype, args->experts, 0.5, random);
  }
  if (one_in(random, 3))
    test.scales = create_numbers(args->vector_dtype, args->experts, 1, random);
  test.ids = create_output(4 * (size_t)args->m * (size_t)args->top_k);
  test.weights = create_output(test.ids.bytes);
  args->logits = device_pointer(&test.logits, 0);
  args->bias = device_pointer(&test.bias, 0);
  args->expert_scales = device_pointer(&test.scales, 0);
  args->id_table = device_pointer(&test.table, 0);
  args->tokens = device_pointer(&test.tokens, 0);
  args->ids = device_pointer(&test.ids, 0);
  args->weights = device_pointer(&test.weights, 0);
  check_when_busy(&(Call){"route", queue, args, &args->flags, {&test.ids, &test.weights}}, verdict);
  queue(args, verdict);
  verify(&test, verdict);
  Buffer *buffers[] = {&test.logits, &test.bias, &test.scales,  &test.table,
                       &test.tokens, &test.ids,  &test.weights, NULL};
  for (int i = 0; buffers[i] != NULL; ++i)
    destroy_buffer(buffers[i]);
}

static void check_route(int index, Random *random, Verdict *verdict) {
  static const struct {
    int experts, top_k, groups, top_groups;
  } shapes[] = {{1, 1, 1, 1},   {16, 1, 16, 3},   {32, 32, 2, 2},  {33, 5, 3, 1},
                {256, 8, 8, 4}, {896, 22, 32, 2}, {4096, 32, 4, 1}};
  static const cubinet_dtype dtypes[] = {CUBINET_FP16, CUBINET_BF16, CUBINET_FP32};
  for (int turn = 0; turn < 12 * COUNT(shapes); ++turn) {
    const int shape = turn / 12, way = turn % 4;
    const bool has_groups = way == 1 || way == 2;
    run((cubinet_route_args){.size = sizeof(cubinet_route_args),
                             .flags =
                                 (one_in(random, 2) ? CUBINET_ROUTE_NORMALIZE : 0U) |
                                 (way == 2 ? CUBINET_ROUTE_GROUPS_BY_MAX : 0U) |
                                 (way == 3 && one_in(random, 2) ? CUBINET_ROUTE_INT64_LOOKUP : 0U),
                             .dtype = dtypes[random_below(random, 3)],
                             .m = 1 + random_below(random, 20),
                             .experts = shapes[shape].experts,
                             .top_k = shapes[shape].top_k,
                             .logits_stride = shapes[shape].experts + random_below(random, 3),
                             .score = turn % 3,
                             .scale = one_in(random, 2) ? 0 : 2.5F,
                             .groups = has_groups ? shapes[shape].groups : 0,
                             .top_groups = has_groups ? shapes[shape].top_groups : 0,
                             .vector_dtype = dtypes[random_below(random, 3)],
                             .table_rows = way == 3 ? TABLE_ROWS : 0,
                             .kernel_name = kernel_at(index).name},
        random, verdict);
  }
}

const Checks route_checks = {(const Role[]){{"route", check_route}, {NULL}}};

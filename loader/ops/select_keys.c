/* The indexer of sparse attention. Its requests and cache are checked as those of attention. */
#include "cubinet/select_keys.h"

#include "match.h"
#include "operator.h"
#include "ops/shared/layer.h"
#include "ops/shared/matrix.h"
#include "ops/shared/row_formats.h"
#include "select/params.h"

typedef cubinet_select_keys_args Args;

enum { MOST_TOKENS = 1 << 24, MOST_TOKENS_PER_KEY = 1 << 10 };

/* All queries' scores get room up to the first; the rows of the blocks at work, up to the second.
 */
enum { SCORES_BYTES = 256 << 20, MOST_WORKSPACE_BYTES = 900 << 20 };

/* What starting a block costs, in keys. On an H100 that is 3 us. */
enum { START_KEYS = 512 };

/* A block of a team that makes one list has at least so many units. */
enum { FEWEST_TOP_UNITS = 4 * TOP_THREADS };

/* Its lengths and pages count tokens. Without q there is no cache, only room for the scores. */
static cubinet_attention_args as_layer(const Args *args) {
  const int group = args->tokens_per_key != 0 ? args->tokens_per_key : 1;
  return (cubinet_attention_args){.flags = CUBINET_ATTENTION_CAUSAL | CUBINET_ATTENTION_LATENT,
                                  .dtype = args->dtype == CUBINET_E4M3 ? CUBINET_BF16 : args->dtype,
                                  .kv_dtype = args->dtype,
                                  .batch = args->batch,
                                  .q_heads = args->q_heads,
                                  .kv_heads = 1,
                                  .head_dim = args->head_dim,
                                  .max_q_len = args->max_q_len,
                                  .max_kv_len = args->max_kv_len,
                                  .page_size = args->page_size * group,
                                  .page_count = args->page_count,
                                  .k = args->k,
                                  .kv_lens = args->kv_lens,
                                  .page_table_stride = args->page_table_stride,
                                  .kv_offsets = args->kv_offsets,
                                  .first_keys = args->first_keys,
                                  .q_offsets = args->q_offsets,
                                  .q_count = args->q_count};
}

static int lists_of(const Args *args) {
  return args->flags & CUBINET_SELECT_KEYS_EACH_HEAD ? args->q_heads : 1;
}

static int units_of(const Args *args) {
  const int units = divide_up(args->max_kv_len / args->tokens_per_key, args->block);
  return units > 0 ? units : 1;
}

static cubinet_status resolve_units(Args *args) {
  args->tokens_per_key += args->tokens_per_key == 0;
  args->block += args->block == 0;
  TRY(check_range("max_kv_len", args->max_kv_len, 1, MOST_TOKENS));
  TRY(check_range("tokens_per_key", args->tokens_per_key, 1, MOST_TOKENS_PER_KEY));
  TRY(check_range("page_size", args->page_size, 0, ATTENTION_MAX_INDEX / args->tokens_per_key));
  TRY(check_range("block", args->block, 1, SCORE_LARGEST_BLOCK));
  if (args->block != 1 && args->block % SCORE_TILE_KEYS != 0)
    return FAIL(CUBINET_UNSUPPORTED, "block is %d; accepted: 1, or multiples of %d", args->block,
                SCORE_TILE_KEYS);
  if (args->tokens_per_key > 1 && args->kv_offsets != NULL)
    return FAIL(CUBINET_UNSUPPORTED, "tokens_per_key and kv_offsets are both set; accepted: one");
  TRY(check_unset("CUBINET_SELECT_KEYS_OPEN_GROUP",
                  args->flags & CUBINET_SELECT_KEYS_OPEN_GROUP && args->block != 1,
                  "blocks compete"));
  return check_range("keep_last", args->keep_last, 0, MOST_TOKENS);
}

static cubinet_status resolve_results(Args *args) {
  const int64_t rows = args->q_count * lists_of(args);
  if (args->flags & CUBINET_SELECT_KEYS_EACH_HEAD)
    TRY(check_range("q_heads", args->q_heads, 1, SCORE_MOST_LISTS));
  if (args->scores == NULL)
    TRY(CHECK_UNSET(args, scores_stride, "scores is null"));
  TRY(resolve_stride("scores_stride", &args->scores_stride, rows, units_of(args), 1));
  if (args->selected == NULL && args->scores != NULL && args->q != NULL) {
    TRY(CHECK_UNSET(args, selected_stride, "selected is null"));
    return CHECK_UNSET(args, selected_count, "selected is null");
  }
  TRY(check_range("selected_count", args->selected_count,
                  args->flags & CUBINET_SELECT_KEYS_OPEN_GROUP ? 2 : 1, MOST_TOKENS));
  return resolve_stride("selected_stride", &args->selected_stride, rows, args->selected_count, 1);
}

/* A query for a plan has no pointers. So the scores count as given only if they are there alone. */
static bool has_given_scores(const Args *args) {
  return args->q == NULL && args->scores != NULL;
}

static cubinet_status resolve_index_rows(Args *args) {
  static const char reason[] = "row_format says how the rows lie";
  TRY(check_range("row_format", args->row_format, CUBINET_ROWS_INDEX, CUBINET_ROWS_INDEX));
  if (args->dtype != CUBINET_E4M3 || args->head_dim != SCORE_HEAD_DIM || args->page_size == 0)
    return FAIL(CUBINET_UNSUPPORTED, "row_format needs pages, dtype e4m3 and head_dim %d",
                SCORE_HEAD_DIM);
  TRY(CHECK_UNSET(args, k.token_stride, reason));
  TRY(CHECK_UNSET(args, k.scales, reason));
  TRY(CHECK_UNSET(args, k.scale_mode, reason));
  return resolve_row_pages("k.page_stride", &args->k.page_stride, args->row_format, args->page_size,
                           args->page_count);
}

/* Strides count keys, so a layer whose pages do too resolves them. */
static cubinet_status resolve_keys(Args *args, cubinet_attention_args layer) {
  if (args->row_format != 0)
    return resolve_index_rows(args);
  if (args->k.scales != NULL && args->k.scale_mode != CUBINET_SCALE_PER_TOKEN)
    return FAIL(CUBINET_UNSUPPORTED, "k.scale_mode is %d; accepted: CUBINET_SCALE_PER_TOKEN",
                (int)args->k.scale_mode);
  layer.page_size = args->page_size;
  layer.max_kv_len = units_of(
      &(Args){.max_kv_len = args->max_kv_len, .tokens_per_key = args->tokens_per_key, .block = 1});
  TRY(resolve_cache_strides(&layer));
  args->k = layer.k;
  return CUBINET_OK;
}

static cubinet_status resolve(void *given, bool *is_empty) {
  Args *args = given;
  *is_empty = args->batch == 0;
  TRY(check_flags(args->flags, 2 * CUBINET_SELECT_KEYS_PORTABLE - 1));
  if (has_given_scores(args)) {
    static const char reason[] = "q is null, so the scores are given";
    TRY(CHECK_UNSET(args, weights, reason));
    TRY(CHECK_UNSET(args, k.data, reason));
    TRY(CHECK_UNSET(args, page_size, reason));
    TRY(CHECK_UNSET(args, keep_last, reason));
    args->dtype = CUBINET_BF16;
    args->head_dim = SCORE_HEAD_DIM;
    args->q_heads += args->q_heads == 0;
  }
  TRY(resolve_units(args));
  cubinet_attention_args layer = as_layer(args);
  TRY(resolve_layer(&layer));
  TRY(resolve_page_table(&layer));
  args->q_count = layer.q_count;
  args->max_q_len = layer.max_q_len;
  args->page_table_stride = layer.page_table_stride;
  if (args->head_dim % 16 != 0)
    return FAIL(CUBINET_UNSUPPORTED, "head_dim is %d; accepted: multiples of 16", args->head_dim);
  TRY(resolve_keys(args, layer));
  TRY(RESOLVE_ROWS(args, q_, args->q_count, args->q_heads, args->head_dim,
                   aligned_elements(args->dtype)));
  TRY(resolve_stride("weights_stride", &args->weights_stride, args->q_count, args->q_heads, 1));
  return resolve_results(args);
}

static cubinet_status check_launch(const void *resolved) {
  const Args *args = resolved;
  cubinet_attention_args layer = as_layer(args);
  layer.v = layer.k;
  TRY(check_request_memory(&layer));
  if (args->selected_count != 0)
    TRY(check_required("selected", args->selected, 1));
  if (has_given_scores(args))
    return CUBINET_OK;
  TRY(check_required("q", args->q, 1));
  return check_cache_memory(&layer);
}

static void fill_params(const Args *args, SelectParams *params) {
  cubinet_attention_args layer = as_layer(args);
  const bool adds_open_group = args->flags & CUBINET_SELECT_KEYS_OPEN_GROUP;
  *params = (SelectParams){.weights_stride = args->weights_stride,
                           .scores_stride = args->scores_stride,
                           .selected_stride = args->selected_stride,
                           .tokens_per_key = divisor(args->tokens_per_key),
                           .block = divisor(args->block),
                           .unit_room = units_of(args),
                           .lists = lists_of(args),
                           .sums_heads = !(args->flags & CUBINET_SELECT_KEYS_EACH_HEAD),
                           .has_relu = !(args->flags & CUBINET_SELECT_KEYS_NO_RELU),
                           .keep_last = args->keep_last,
                           .winners = (int)args->selected_count - adds_open_group,
                           .adds_open_group = adds_open_group,
                           .wants_all_scores = args->scores != NULL};
  AttentionParams *call = &params->call;
  fill_layer_params(&layer, call);
  call->q = row_strides(args->q_token_stride, args->q_head_stride, dtype_bits(args->dtype) / 8);
  if (args->row_format == 0)
    return;
  const RowPages pages = row_pages(args->row_format, args->k.page_stride, args->page_size);
  call->k.token_stride = pages.token_stride;
  call->k_fine =
      (FineScaleParams){.page_stride = pages.page_stride, .token_stride = pages.scale_stride};
}

static int64_t bytes_of_query(const Args *args) {
  return (int64_t)sizeof(float) * lists_of(args) * (units_of(args) + 31);
}

/* The number of shares of a query's keys with which the last wave of blocks ends first. */
static int best_shares(const Args *args, int64_t groups, int sm_count) {
  const int keys = args->max_kv_len / args->tokens_per_key;
  int best = 1;
  int64_t least = INT64_MAX;
  for (int shares = 1; shares <= sm_count; ++shares) {
    const int64_t time =
        (int64_t)divide_up(groups * shares, sm_count) * (keys / shares + START_KEYS);
    best = time < least ? shares : best;
    least = time < least ? time : least;
  }
  return best;
}

static cubinet_status match_role(const Args *args, const Plan *plan, KernelQuery query,
                                 const KernelRow **row) {
  query.op = "select_keys";
  query.portable_only = args->flags & CUBINET_SELECT_KEYS_PORTABLE;
  query.forced_name = forced_in_role(args->kernel_name, query.op, query.role);
  return match_kernel(&query, plan->device, row);
}

static float score_cost(const KernelRow *row, const void *work) {
  (void)work;
  return 1.0F / (float)PROPERTIES(Score, row)->queries.max;
}

static cubinet_status plan_scores(const Args *args, Plan *plan, SelectParams *params) {
  const ScoreRequest request = {args->dtype,         args->head_dim,
                                args->q_heads,       args->kv_offsets != NULL ? 1 : args->page_size,
                                !params->sums_heads, args->block};
  const KernelRow *row = NULL;
  TRY(match_role(args, plan, (KernelQuery){.role = "score", &request, .cost = score_cost}, &row));
  const int sms = plan->device->sm_count;
  const int64_t bytes = bytes_of_query(args), rows = MOST_WORKSPACE_BYTES / bytes;
  const int64_t workers = smaller(sms, rows);
  params->group = (int)smaller(PROPERTIES(Score, row)->queries.max, args->max_q_len);
  params->selects =
      args->scores == NULL && args->q_count > workers && args->q_count * bytes > SCORES_BYTES;
  if (params->selects)
    params->group = (int)smaller(params->group, smaller(rows, args->q_count) / workers);
  const int groups = params->selects ? (int)workers : divide_up(args->q_count, params->group);
  if (args->scores == NULL)
    reserve(plan, (size_t)(smaller(args->q_count, (int64_t)groups * params->group) * bytes));
  add_launch(plan, row, params, groups, params->selects ? 1 : best_shares(args, groups, sms), 1);
  return CUBINET_OK;
}

/* The smallest team that is as large as is wanted, or else the largest. */
static float top_cost(const KernelRow *row, const void *wanted) {
  const int blocks = PROPERTIES(Top, row)->blocks.max;
  return blocks >= *(const int *)wanted ? (float)blocks : 2 * TOP_MOST_BLOCKS;
}

static cubinet_status plan_top(const Args *args, Plan *plan, SelectParams *params) {
  int blocks = TOP_MOST_BLOCKS;
  while (blocks > 1 && (args->q_count * lists_of(args) * blocks > plan->device->sm_count ||
                        units_of(args) < blocks * FEWEST_TOP_UNITS))
    blocks /= 2;
  const KernelRow *row = NULL;
  TRY(match_role(args, plan,
                 (KernelQuery){.role = "top", &(TopRequest){1}, .cost = top_cost, &blocks}, &row));
  int most = PROPERTIES(Top, row)->blocks.max;
  const bool has_clusters = most > 1;
  if (has_clusters && plan->scope != NULL)
    TRY(largest_cluster(row, plan->scope, &most));
  blocks = (int)smaller(blocks, most);
  add_launch(plan, row, params, (int)args->q_count, blocks, lists_of(args))->cluster =
      has_clusters ? (uint32_t)blocks : 0;
  return CUBINET_OK;
}

static cubinet_status plan_select(void *resolved, Plan *plan) {
  const Args *args = resolved;
  SelectParams *params = store(plan, sizeof *params);
  fill_params(args, params);
  if (!has_given_scores(args))
    TRY(plan_scores(args, plan, params));
  return params->selects || args->selected_count == 0 ? CUBINET_OK : plan_top(args, plan, params);
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  const cubinet_attention_args layer = as_layer(args);
  SelectParams *params = (SelectParams *)plan->storage;
  bind_layer(&layer, &params->call);
  if (args->row_format != 0)
    params->call.k_fine.of_tokens =
        (const char *)args->k.data + params->call.k.token_stride * args->page_size;
  params->call.q.data = (char *)args->q;
  params->weights = args->weights;
  params->scores = args->scores != NULL ? args->scores : args->workspace;
  params->selected = args->selected;
  return CUBINET_OK;
}

static size_t workspace_bound(const void *resolved, const cubinet_device *device) {
  const Args *args = resolved;
  const int64_t bytes = bytes_of_query(args),
                of_workers = bytes * device->sm_count * SCORE_MOST_QUERIES;
  return args->scores != NULL
             ? 0
             : (size_t)smaller(smaller(args->q_count * bytes, MOST_WORKSPACE_BYTES),
                               of_workers > SCORES_BYTES ? of_workers : SCORES_BYTES);
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const Args *args = resolved;
  (void)plan;
  phrase_add(&said->request, "%d of up to %d for %d queries with %d heads of %s",
             (int)args->selected_count, units_of(args), (int)args->q_count, args->q_heads,
             cubinet_dtype_name(args->dtype));
}

const Operator select_keys_operator = {
    .name = "select_keys",
    OPERATOR_ARGS(cubinet_select_keys_args, kernel_name),
    .workspace = offsetof(Args, workspace),
    .operands = (const Operand[]){OPTIONAL(kv_lens, 4),
                                  OPTIONAL(kv_offsets, 4),
                                  OPTIONAL(q, 16),
                                  OPTIONAL(weights, 4),
                                  OPTIONAL(q_offsets, 4),
                                  CACHE_OPERANDS(k),
                                  OPTIONAL(first_keys, 4),
                                  OPTIONAL(selected, 4),
                                  OPTIONAL(scores, 4),
                                  OPTIONAL(workspace, 16),
                                  {0}},
    .resolve = resolve,
    .plan = plan_select,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
    .workspace_bound = workspace_bound,
};

cubinet_status cubinet_select_keys_workspace(const Args *args, const cubinet_device *device,
                                             size_t *bytes) {
  return workspace_call(&select_keys_operator, args, device, bytes);
}

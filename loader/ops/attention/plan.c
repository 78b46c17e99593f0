/* Sizes the grids and the workspace of an attention call. */
#include "compatibility.h"
#include "match.h"
#include "ops/attention/attention.h"

/* Up to this many steps, a block that takes a whole request is done before a second kernel could
 * have combined its splits: on an H200, a step takes 0.6 us and combining 1.4. */
enum { WHOLE_REQUEST_STEPS = 4 };
_Static_assert(WHOLE_REQUEST_STEPS <= 1 << SPLIT_STEPS_SHIFT, "such a request is one split");

/* Up to this many, items whose lengths only fall go to the blocks in a fixed order, which on an
 * H100 saves 3 to 6 us. */
enum { UNSCHEDULED_WAVES = 8 };

/* With more for each request, combining them takes longer than a few more steps. */
enum { MANY_SPLITS = 48 };

/* Of K and V, what blocks all over the GPU can share in L2. An H100 has 50 MB, in two halves that
 * each keep a copy. */
enum { CACHED_BYTES = 20 << 20 };

enum { MOST_BLOCKS_Z = 65535 };

/* Rows of partial results for each SM. Decode has at most 32 rows on one and a latent kernel 64,
 * each with two slots. Append has room to cut three splits of 128 rows. */
enum { DECODE_PARTIAL_ROWS = 64, LATENT_PARTIAL_ROWS = 128, APPEND_PARTIAL_ROWS = 384 };

/* Where requests may share pages, each SM also has room for its blocks' splits of a prefix, and
 * there are two rows for each head of the first requests, up to these limits. */
enum { PREFIX_PARTIAL_ROWS = 128, MOST_SHARER_ROWS = 96, MOST_SHARERS = 1024 };

typedef struct Planner {
  const cubinet_attention_args *args;
  AttentionChoice choice;
  AttentionParams *params;
  Plan *plan;
  int q_per_kv;
  int sms;
  bool invariant;
  int64_t partial_rows; /* that the workspace needs so far */
  int combined;         /* z of the grid that combines decode's splits; 0 if there are none */
} Planner;

static int step_tokens(const KernelRow *row) {
  return PROPERTIES(Attention, row)->tile_tokens.max;
}

static void need_partial_rows(Planner *planner, int64_t rows) {
  if (rows > planner->partial_rows)
    planner->partial_rows = rows;
}

/* The most steps over the keys that so many adjacent queries see, of a request that has `keys`. */
static int most_steps(const cubinet_attention_args *args, const KernelRow *row, int queries,
                      int64_t keys) {
  if (args->window != 0 && args->span_offsets == NULL)
    keys = smaller(keys, (int64_t)args->window + args->lookahead + queries - 1);
  if (args->chunk != 0 && args->span_offsets == NULL)
    keys =
        smaller(keys, (int64_t)args->chunk + smaller(args->lookahead, args->chunk) + queries - 1);
  return divide_up(keys, step_tokens(row));
}

static cubinet_status add_helper(const Planner *planner, const KernelRow *main, const char *role,
                                 int x, int y, int z) {
  const KernelRow *helper = NULL;
  TRY(find_helper(main, role, planner->plan->device, &helper));
  add_launch(planner->plan, helper, planner->params, x, y, z);
  return CUBINET_OK;
}

static cubinet_status plan_append(Planner *planner) {
  const cubinet_attention_args *args = planner->args;
  const KernelRow *row = planner->choice.append;
  Plan *plan = planner->plan;
  const int64_t rows = (int64_t)args->max_q_len * planner->q_per_kv;
  const int64_t request_tiles = ((rows - 1) / tile_rows(row) + 1) * args->kv_heads;
  if (rows > ATTENTION_MAX_INDEX || args->batch > ATTENTION_MAX_INDEX / request_tiles)
    return FAIL(
        CUBINET_UNSUPPORTED,
        "batch %d times max_q_len %d is too many queries for %d heads; accepted: up to 2^30 "
        "rows of a KV head in a request, and 2^30 tiles of %d in all",
        args->batch, args->max_q_len, args->q_heads, tile_rows(row));

  /* The schedule splits either all of a request's tiles or none. */
  const int steps = most_steps(args, row, args->max_q_len, args->max_kv_len);
  const int64_t room = planner->invariant ? 0 : (int64_t)planner->sms * APPEND_PARTIAL_ROWS;
  const int64_t slots = room / tile_rows(row);
  const int64_t fewest_tiles = args->q_offsets != NULL ? args->kv_heads : request_tiles;
  need_partial_rows(planner, room);
  AppendParams *append = &planner->params->append;
  append->shapes_scores = args->soft_cap != 0 || args->alibi_slopes || args->q_scales.data ||
                          !(planner->params->score_scale > 0x1p-100F);
  append->is_plain = !append->shapes_scores && !args->tree_mask && !args->span_offsets &&
                     args->chunk == 0 && planner->params->shaping.scale == 0;
  append->kv_heads = args->kv_heads;
  append->cached_keys =
      CACHED_BYTES / ((args->head_dim + args->head_dim_v) * dtype_bits(args->kv_dtype) / 8);
  append->tile_shift = __builtin_ctz((unsigned)tile_rows(row));
  append->step_shift = __builtin_ctz((unsigned)step_tokens(row));
  append->step_mask = args->flags & CUBINET_ATTENTION_CHUNK_INVARIANT ? step_tokens(row) - 1 : 0;
  append->slots = steps > WHOLE_REQUEST_STEPS && 2 * fewest_tiles <= slots ? (int)slots : 0;
  append->blocks = (int)smaller((int64_t)planner->sms * resident_blocks(row, plan->device),
                                args->batch * request_tiles * (append->slots > 0 ? steps : 1));

  const bool falls = args->batch == 1 && args->kv_heads <= APPEND_HEADS_AT_ONCE;
  const int waves = falls ? UNSCHEDULED_WAVES : 1;
  if (append->slots == 0 && args->batch * request_tiles <= (int64_t)waves * append->blocks)
    append->request_items = (int)request_tiles;
  else
    TRY(add_helper(planner, row, "schedule", 1, 1, 1));
  plan->main_launch = plan->launch_count;
  add_launch(plan, row, planner->params, append->blocks, 1, 1);
  return append->slots > 0 ? add_helper(planner, row, "append_combine", append->slots, 1, 1)
                           : CUBINET_OK;
}

static cubinet_status cut_by_length(Planner *planner, int request_steps) {
  const cubinet_attention_args *args = planner->args;
  AttentionParams *params = planner->params;
  if (args->batch > MOST_BLOCKS_Z)
    return FAIL(CUBINET_UNSUPPORTED,
                "no attention kernel serves batch %d with CUBINET_ATTENTION_BATCH_INVARIANT; "
                "accepted: up to %d",
                args->batch, MOST_BLOCKS_Z);
  const int splits = divide_up(request_steps, 1 << SPLIT_STEPS_SHIFT);
  if (params->cut != CUT_NOWHERE)
    params->cut = CUT_BY_LENGTH;
  params->slots_per_request = splits == 1 ? 0 : (int)smaller(splits, 1 << SPLIT_COUNT_SHIFT);
  planner->combined = splits > 1 ? args->batch : 0;
  need_partial_rows(planner, (int64_t)args->batch * params->slots_per_request * args->q_heads *
                                 planner->choice.decode_queries);
  return CUBINET_OK;
}

/* Latent requests go in laps; see decode/schedule.cuh. Ragged ones have laps of the tiles that one
 * query needs. Others have so few tiles in a lap that whole shares nearly fill the GPU. */
static void plan_laps(const Planner *planner) {
  enum { MOST_LAP_TILES = 8 };
  AttentionParams *params = planner->params;
  const int rows = planner->choice.decode_queries * planner->q_per_kv,
            tile = tile_rows(planner->choice.decode);
  const int lap_rows =
      tile *
      (planner->args->q_offsets != NULL
           ? divide_up(planner->q_per_kv, tile)
           : divide_up(rows, (int64_t)tile * divide_up(rows, (int64_t)tile * MOST_LAP_TILES)));
  const bool laps = planner->choice.is_latent && !planner->invariant && rows > lap_rows;
  params->group_rows = laps ? lap_rows : rows;
  while (params->group_rows << params->lap_shift < rows)
    ++params->lap_shift;
}

static int options_of(const Planner *planner) {
  const cubinet_attention_args *args = planner->args;
  const bool several_queries =
      planner->choice.append != NULL || args->max_q_len > 1 || args->q_offsets;
  const bool tables = args->page_table_rows || args->page_table_offsets || args->kv_offsets ||
                      planner->params->ranges.wide_lengths;
  /* The int4 kernels always expect them, and latent ones have variants for them. */
  const bool fine_scales = args->kv_dtype != CUBINET_INT4 && !planner->choice.is_latent &&
                           finest_scales(args) > CUBINET_SCALE_PER_HEAD;
  if (args->first_positions || args->first_keys || args->chunk || fine_scales ||
      args->span_offsets || args->q_scales.data || args->alibi_slopes || args->soft_cap != 0 ||
      planner->params->shaping.scale != 0 || planner->params->cut == CUT_BY_LENGTH)
    return ANY_OPTIONS;
  if (several_queries || tables || args->window || args->tree_mask || args->sinks)
    return COMMON_OPTIONS;
  return NO_OPTIONS;
}

/* The kernels count a batch's steps in 32 bits, which limits the room of each request. With offsets
 * the bound is often the whole table's size, which no request has if there are so many. */
static cubinet_status limit_room(const Planner *planner, int64_t requests) {
  const cubinet_attention_args *args = planner->args;
  const int64_t steps = ATTENTION_MAX_INDEX / (requests > 0 ? requests : 1);
  const int step = step_tokens(planner->choice.decode);
  int *room = &planner->params->kv_room;
  if (most_steps(args, planner->choice.decode, planner->choice.decode_queries, *room) <= steps)
    return CUBINET_OK;
  *room = (int)(steps * step);
  if (*room >= args->max_kv_len || (has_key_offsets(args) && steps > 0))
    return CUBINET_OK;
  return FAIL(CUBINET_UNSUPPORTED,
              "batch %d times max_kv_len %d is too many tokens; accepted: up to %lld", args->batch,
              args->max_kv_len,
              (long long)(ATTENTION_MAX_INDEX >> planner->params->lap_shift) * step);
}

/* For a latent kernel, as many blocks as run at once divide the rows, but none has fewer than its
 * threads can load. */
static cubinet_status plan_combine(const Planner *planner) {
  enum { FEWEST_ROWS = 8 };
  static const char *const roles[][2] = {
      [NO_OPTIONS] = {"combine", "combine"},
      [COMMON_OPTIONS] = {"common_combine", "shared_common_combine"},
      [ANY_OPTIONS] = {"options_combine", "shared_options_combine"}};
  AttentionParams *params = planner->params;
  const KernelRow *main = planner->choice.decode, *helper = NULL;
  const int rows = params->group_rows;
  if (!planner->choice.is_latent)
    return add_helper(planner, main, roles[params->has_options][params->sharers > 0],
                      divide_up(rows, tile_rows(main)), planner->args->kv_heads, planner->combined);
  TRY(find_helper(main, "latent_combine", planner->plan->device, &helper));
  const int fitting =
      planner->sms * resident_blocks(helper, planner->plan->device) / planner->combined;
  params->combined_rows =
      divide_up(rows, (int64_t)FEWEST_ROWS * (fitting > 1 ? fitting : 1)) * FEWEST_ROWS;
  add_launch(planner->plan, helper, params, divide_up(rows, params->combined_rows), 1,
             planner->combined);
  return CUBINET_OK;
}

/* Equal shares ignore what a request costs to start, so those with a prompt's first, short lists
 * would end long after the others. Over many waves, the GPU balances blocks better. */
static bool has_waves_of_lists(const Planner *planner, int wave) {
  enum { FEWEST_WAVES = 12 };
  const int batch = planner->args->batch;
  return planner->params->page_count == LISTS_PAGE_COUNT && planner->choice.is_latent &&
         !planner->invariant && planner->params->lap_shift == 0 && batch >= FEWEST_WAVES * wave &&
         batch <= MOST_BLOCKS_Z;
}

/* On an H200, a block takes about 2 us to move on to another request, in which its SM would have
 * read 64 KB. A latent kernel takes 5 to 7. */
static int switch_steps(const Planner *planner) {
  const cubinet_attention_args *args = planner->args;
  const KernelRow *row = planner->choice.decode;
  const int blocks = resident_blocks(row, planner->plan->device);
  if (planner->choice.is_latent)
    return blocks == 1 ? 3 : 1;
  const int step_bytes = blocks * step_tokens(row) * (args->head_dim + args->head_dim_v) *
                         dtype_bits(args->kv_dtype) / 8;
  return clamped(((64 << 10) + step_bytes / 2) / step_bytes, 1, 3);
}

/* See decode/schedule.cuh. A share of one step never moves on, and the steps of a vast batch
 * leave no room for those of its switches. */
static void plan_switches(const Planner *planner, int shares, int request_steps) {
  AttentionParams *params = planner->params;
  const int batch = planner->args->batch;
  if (params->cut != CUT_AT_SHARES || params->lap_shift != 0 || batch < 2 ||
      batch > ATTENTION_MAX_INDEX / 8 || (int64_t)batch * request_steps <= shares)
    return;
  params->switch_steps = switch_steps(planner);
  params->even_requests = divide_up(batch, shares);
  params->even_splits = divisor(shares > batch ? shares / batch : 1);
}

static cubinet_status plan_decode(Planner *planner) {
  const cubinet_attention_args *args = planner->args;
  const AttentionChoice *choice = &planner->choice;
  const KernelRow *row = choice->decode;
  AttentionParams *params = planner->params;
  plan_laps(planner);
  const int blocks_per_head = divide_up(params->group_rows, tile_rows(row));
  const int64_t requests = (int64_t)args->batch << params->lap_shift;
  TRY(limit_room(planner, requests));
  /* A longer request than was planned for only takes longer, unless its length decides its cuts. */
  const int request_steps =
      most_steps(args, row, choice->decode_queries,
                 planner->invariant ? params->kv_room : smaller(args->max_kv_len, params->kv_room));

  /* As many shares as keep every SM full in a single wave; see attention/decode/schedule.cuh. */
  const int fitting = planner->sms * resident_blocks(row, planner->plan->device) /
                      (blocks_per_head * args->kv_heads);
  const int most = fitting > 1 ? fitting : 1;
  const bool whole = (requests <= most && request_steps <= WHOLE_REQUEST_STEPS) ||
                     has_waves_of_lists(planner, most);
  const int shares = (int)(whole ? requests : smaller(requests * request_steps, most));
  const bool sparing = !choice->is_latent && shares > MANY_SPLITS * requests;
  params->cut = whole ? CUT_NOWHERE : sparing ? CUT_SPARINGLY : CUT_AT_SHARES;
  planner->combined = !whole && shares > 1 ? shares : 0;
  /* Otherwise the workspace depends on neither batch nor lengths, so one query serves a model. */
  if (planner->invariant)
    TRY(cut_by_length(planner, request_steps));
  else if (choice->is_latent)
    need_partial_rows(planner, (int64_t)planner->sms * LATENT_PARTIAL_ROWS);
  else if (args->max_q_len > 1)
    need_partial_rows(planner, (int64_t)planner->sms * DECODE_PARTIAL_ROWS);
  else
    need_partial_rows(planner, most > 1 ? 2 * (int64_t)most * args->q_heads : 0);

  /* Then it was planned only for the workspace to suffice for a smaller max_q_len too. */
  if (choice->append != NULL && args->q_offsets == NULL) {
    params->cut = params->group_rows = params->lap_shift = params->slots_per_request = 0;
    planner->combined = 0;
    return CUBINET_OK;
  }
  params->step_shift = __builtin_ctz((unsigned)step_tokens(row));
  params->shares = divisor(shares);
  plan_switches(planner, shares, request_steps);
  params->rows_per_block =
      choice->is_latent ? tile_rows(row) : divide_up(params->group_rows, blocks_per_head);
  params->slot_rows = params->group_rows * args->kv_heads;
  params->queries.decode_limit = choice->decode_queries;
  add_launch(planner->plan, row, params, blocks_per_head, args->kv_heads, shares);
  return CUBINET_OK;
}

/* How many of the first requests may share pages, as far as the options decide it. A prefix has no
 * mask, and nothing that differs between its members but their queries. */
static int most_sharers(const Planner *planner) {
  const cubinet_attention_args *args = planner->args;
  const bool masks = args->window || args->chunk || args->first_positions || args->first_keys ||
                     args->span_offsets || args->tree_mask || args->alibi_slopes;
  const bool scales = args->q_scales.data || args->kv_dtype == CUBINET_INT4 ||
                      args->k.scale_mode == CUBINET_SCALE_PER_CHANNEL ||
                      args->v.scale_mode == CUBINET_SCALE_PER_CHANNEL;
  if (masks || scales || planner->invariant || planner->choice.has_lists || args->page_size == 0 ||
      args->batch < 2 || args->head_dim > PREFIX_LARGEST_HEAD_DIM ||
      args->head_dim_v > PREFIX_LARGEST_HEAD_DIM)
    return 0;
  return (int)smaller(smaller(args->batch, MOST_SHARERS),
                      (int64_t)planner->sms * MOST_SHARER_ROWS / args->q_heads);
}

/* See attention/decode/sharing.cuh. On an H200 a step over a prefix takes 2.0 to 2.8 us. A
 * request's own takes about 1.1 if it finds the shared pages in L2, and under 1 over an 8-bit
 * cache. */
static void plan_sharing(Planner *planner, int sharers) {
  const cubinet_attention_args *args = planner->args;
  AttentionParams *params = planner->params;
  const int64_t room = (int64_t)planner->sms * (DECODE_PARTIAL_ROWS + PREFIX_PARTIAL_ROWS) +
                       2 * (int64_t)sharers * args->q_heads;
  need_partial_rows(planner, room);
  if (planner->combined == 0 || args->max_kv_len < SHORTEST_PREFIX ||
      params->kv_room < SHORTEST_PREFIX || (args->max_q_len > 1 && args->q_offsets == NULL))
    return;
  const KernelRow *row = planner->choice.decode;
  const int rows = PROPERTIES(Attention, row)->prefix_rows.max,
            cost = dtype_bits(args->kv_dtype) == 8 ? 7 : 4;
  const int workers = planner->combined * divide_up(params->group_rows, tile_rows(row));
  const SharingParams sharing = {.tile_rows = rows,
                                 .tile_members = rows / planner->q_per_kv,
                                 .first_row = 2 * planner->combined * params->slot_rows,
                                 .head_rows = workers * rows + 2 * sharers * planner->q_per_kv};
  if (2 * smaller(sharers, sharing.tile_members) <= cost ||
      sharing.first_row + (int64_t)args->kv_heads * sharing.head_rows > room)
    return;
  params->sharers = sharers;
  params->prefix_cost = cost;
  params->sharing = sharing;
}

cubinet_status plan_attention_launches(const cubinet_attention_args *args, AttentionChoice choice,
                                       AttentionCall *call, Plan *plan) {
  Planner planner = {
      .args = args,
      .choice = choice,
      .params = &call->params,
      .plan = plan,
      .q_per_kv = args->q_heads / args->kv_heads,
      .sms = usable_sms(plan, args->sm_budget),
      .invariant = (args->flags & CUBINET_ATTENTION_BATCH_INVARIANT) != 0,
  };
  if (choice.append != NULL)
    TRY(plan_append(&planner));
  if (choice.decode != NULL)
    TRY(plan_decode(&planner));
  const int sharers = most_sharers(&planner);
  if (sharers > 0)
    plan_sharing(&planner, sharers);
  call->params.has_options = options_of(&planner);
  if (planner.combined > 0)
    TRY(plan_combine(&planner));

  if (planner.partial_rows > INT32_MAX)
    return FAIL(CUBINET_UNSUPPORTED, "batch %d with q_heads %d needs too large a workspace",
                args->batch, args->q_heads);
  const size_t rows = (size_t)planner.partial_rows;
  call->values_offset = reserve(plan, rows * (size_t)args->head_dim_v * sizeof(float));
  call->stats_offset = reserve(plan, rows * 2 * sizeof(float));
  call->schedule_offset = reserve(
      plan,
      choice.append != NULL ? sizeof(Schedule) + (size_t)args->batch * sizeof(ScheduleEntry) : 0);
  call->prefixes_offset = reserve(plan, (size_t)sharers * sizeof(SharedPrefix));
  return CUBINET_OK;
}

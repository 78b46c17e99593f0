#include "ops/attention/attention.h"

#include "compatibility.h"
#include "dtype.h"
#include "match.h"
#include "ops/attention/choice.h"
#include "ops/shared/layer_args.h"

/* Up to this many steps, a block that takes a whole request is done before a second kernel could
 * have combined its pieces: on an H200, a step takes 0.6 us and combining 1.4. */
enum { WHOLE_REQUEST_STEPS = 4 };
_Static_assert(WHOLE_REQUEST_STEPS <= 1 << PIECE_STEPS_SHIFT, "such a request is one piece");

/* Up to this many, items whose lengths only fall go to the blocks in a fixed order, which on an
 * H100 saves 3 to 6 us. */
enum { UNSCHEDULED_WAVES = 8 };

/* With more for each request, combining them takes longer than a few more steps. */
enum { MANY_PIECES = 48 };

enum { MOST_BLOCKS_Z = 65535 };

/* Rows of partial results for each SM. Decode has at most 32 rows on one and a latent kernel 64,
 * each with two slots. Append has room to cut three pieces of 128 rows. */
enum { DECODE_PARTIAL_ROWS = 64, LATENT_PARTIAL_ROWS = 128, APPEND_PARTIAL_ROWS = 384 };

typedef struct Planner {
  const cubinet_attention_args *args;
  const cubinet_device *device;
  int q_per_kv;
  int sms;
  bool invariant;
  int64_t partial_rows; /* that the workspace needs so far */
  int combined;         /* z of the grid that combines decode's pieces; 0 if there are none */
  AttentionPlan *result;
} Planner;

static void need_partial_rows(Planner *planner, int64_t rows) {
  if (rows > planner->partial_rows)
    planner->partial_rows = rows;
}

/* The most steps over the keys that so many adjacent queries see, of a request that has `keys`. */
static int most_steps(const cubinet_attention_args *args, const KernelRow *row, int queries,
                      int64_t keys) {
  if (args->window != 0)
    keys = smaller(keys, (int64_t)args->window + queries - 1);
  if (args->chunk != 0)
    keys = smaller(keys, (int64_t)args->chunk + queries - 1);
  return divide_up(keys, row->properties[ATTENTION_TILE_TOKENS].max);
}

static cubinet_status add_helper(Plan *plan, const KernelRow *main, const char *role, int x, int y,
                                 int z) {
  const KernelRow *helper = NULL;
  TRY(find_helper(main, role, &helper));
  add_launch(plan, helper, x, y, z);
  return CUBINET_OK;
}

static cubinet_status plan_append(Planner *planner) {
  const cubinet_attention_args *args = planner->args;
  AppendPlan *append = &planner->result->append;
  const int64_t rows = (int64_t)args->max_q_len * planner->q_per_kv;
  const int64_t request_tiles = ((rows - 1) / tile_rows(append->row) + 1) * args->kv_heads;
  if (rows > ATTENTION_MAX_INDEX || args->batch > ATTENTION_MAX_INDEX / request_tiles)
    return FAIL(
        CUBINET_UNSUPPORTED,
        "batch %d times max_q_len %d is too many queries for %d heads; accepted: up to 2^30 "
        "rows of a KV head in a request, and 2^30 tiles of %d in all",
        args->batch, args->max_q_len, args->q_heads, tile_rows(append->row));

  /* The schedule cuts either all of a request's tiles or none. */
  const int steps = most_steps(args, append->row, args->max_q_len, args->max_kv_len);
  const int64_t room = planner->invariant ? 0 : (int64_t)planner->sms * APPEND_PARTIAL_ROWS;
  const int64_t slots = room / tile_rows(append->row);
  const int64_t fewest_tiles = args->q_offsets != NULL ? args->kv_heads : request_tiles;
  need_partial_rows(planner, room);
  append->slots = steps > WHOLE_REQUEST_STEPS && 2 * fewest_tiles <= slots ? (int)slots : 0;
  append->blocks =
      (int)smaller((int64_t)planner->sms * resident_blocks(append->row, planner->device),
                   args->batch * request_tiles * (append->slots > 0 ? steps : 1));

  Plan *plan = &planner->result->plan;
  const bool falls = args->batch == 1 && args->kv_heads <= APPEND_HEADS_AT_ONCE;
  const int waves = falls ? UNSCHEDULED_WAVES : 1;
  if (append->slots == 0 && args->batch * request_tiles <= (int64_t)waves * append->blocks)
    append->request_items = (int)request_tiles;
  else
    TRY(add_helper(plan, append->row, "schedule", 1, 1, 1));
  plan->main_launch = plan->launch_count;
  add_launch(plan, append->row, append->blocks, 1, 1);
  return append->slots > 0 ? add_helper(plan, append->row, "append_combine", append->slots, 1, 1)
                           : CUBINET_OK;
}

static cubinet_status cut_by_length(Planner *planner, int request_steps) {
  const cubinet_attention_args *args = planner->args;
  DecodePlan *decode = &planner->result->decode;
  if (args->batch > MOST_BLOCKS_Z)
    return FAIL(CUBINET_UNSUPPORTED,
                "no attention kernel serves batch %d with CUBINET_ATTENTION_BATCH_INVARIANT; "
                "accepted: up to %d",
                args->batch, MOST_BLOCKS_Z);
  const int pieces = divide_up(request_steps, 1 << PIECE_STEPS_SHIFT);
  if (decode->cut != CUT_NOWHERE)
    decode->cut = CUT_BY_LENGTH;
  decode->slots_per_request = pieces == 1 ? 0 : (int)smaller(pieces, 1 << PIECE_COUNT_SHIFT);
  planner->combined = pieces > 1 ? args->batch : 0;
  need_partial_rows(planner, (int64_t)args->batch * decode->slots_per_request * args->q_heads *
                                 decode->most_queries);
  return CUBINET_OK;
}

/* Latent requests go in laps; see decode/schedule.cuh. Ragged ones have laps of the tiles that one
 * query needs. Others have so few tiles in a lap that whole shares nearly fill the GPU. */
static void plan_laps(const Planner *planner) {
  enum { MOST_LAP_TILES = 8 };
  DecodePlan *decode = &planner->result->decode;
  const int rows = decode->most_queries * planner->q_per_kv, tile = tile_rows(decode->row);
  const int lap_rows =
      tile *
      (planner->args->q_offsets != NULL
           ? divide_up(planner->q_per_kv, tile)
           : divide_up(rows, (int64_t)tile * divide_up(rows, (int64_t)tile * MOST_LAP_TILES)));
  const bool laps = decode->latent && !planner->invariant && rows > lap_rows;
  decode->group_rows = laps ? lap_rows : rows;
  while (decode->group_rows << decode->lap_shift < rows)
    ++decode->lap_shift;
}

static int options_of(const cubinet_attention_args *args, const AttentionPlan *plan) {
  const bool several_queries = plan->append.row != NULL || args->max_q_len > 1 || args->q_offsets;
  const bool tables = args->page_table_rows || args->page_table_offsets || args->kv_offsets;
  /* The int4 kernels always expect them. */
  const bool fine_scales = args->kv_dtype != CUBINET_INT4 && has_fine_scales(args);
  if (args->first_positions || args->first_keys || args->chunk || fine_scales ||
      args->alibi_slopes || args->soft_cap != 0 || shapes_output(args) ||
      plan->decode.cut == CUT_BY_LENGTH)
    return ANY_OPTIONS;
  if (several_queries || tables || args->window || args->tree_mask || args->sinks)
    return dtype_bits(args->kv_dtype) == 8 ? COMMON_OPTIONS : ANY_OPTIONS;
  return NO_OPTIONS;
}

/* The kernels count a batch's steps in 32 bits, which limits the room of each request. With offsets
 * the bound is often the whole table's size, which no request has if there are so many. */
static cubinet_status limit_room(const Planner *planner, int64_t requests) {
  const cubinet_attention_args *args = planner->args;
  const DecodePlan *decode = &planner->result->decode;
  const int64_t steps = ATTENTION_MAX_INDEX / (requests > 0 ? requests : 1);
  const int step = decode->row->properties[ATTENTION_TILE_TOKENS].max;
  int *room = &planner->result->kv_room;
  if (most_steps(args, decode->row, decode->most_queries, *room) <= steps)
    return CUBINET_OK;
  *room = (int)(steps * step);
  if (*room >= args->max_kv_len || (has_key_offsets(args) && steps > 0))
    return CUBINET_OK;
  return FAIL(CUBINET_UNSUPPORTED,
              "batch %d times max_kv_len %d is too many tokens; accepted: up to %lld", args->batch,
              args->max_kv_len, (long long)(ATTENTION_MAX_INDEX >> decode->lap_shift) * step);
}

static cubinet_status plan_decode(Planner *planner) {
  const cubinet_attention_args *args = planner->args;
  DecodePlan *decode = &planner->result->decode;
  plan_laps(planner);
  const int rows = decode->group_rows;
  const int blocks_per_head = divide_up(rows, tile_rows(decode->row));
  decode->rows_per_block =
      decode->latent ? tile_rows(decode->row) : divide_up(rows, blocks_per_head);

  const int64_t requests = (int64_t)args->batch << decode->lap_shift;
  TRY(limit_room(planner, requests));
  /* A longer request than was planned for only takes longer, unless its length decides its cuts. */
  const int room = planner->result->kv_room;
  const int request_steps = most_steps(args, decode->row, decode->most_queries,
                                       planner->invariant ? room : smaller(args->max_kv_len, room));
  const int64_t steps = requests * request_steps;

  /* As many shares as keep every SM full in a single wave; see attention/decode/schedule.cuh. */
  const int fitting = planner->sms * resident_blocks(decode->row, planner->device) /
                      (blocks_per_head * args->kv_heads);
  const int most = fitting > 1 ? fitting : 1;
  const bool whole = requests <= most && request_steps <= WHOLE_REQUEST_STEPS;
  decode->shares = (int)(whole ? requests : smaller(steps, most));
  const bool sparing = !decode->latent && decode->shares > MANY_PIECES * requests;
  decode->cut = whole ? CUT_NOWHERE : sparing ? CUT_SPARINGLY : CUT_AT_SHARES;
  planner->combined = !whole && decode->shares > 1 ? decode->shares : 0;
  /* Otherwise the workspace depends on neither batch nor lengths, so one query serves a model. */
  if (planner->invariant)
    TRY(cut_by_length(planner, request_steps));
  else if (decode->latent)
    need_partial_rows(planner, (int64_t)planner->sms * LATENT_PARTIAL_ROWS);
  else if (args->max_q_len > 1)
    need_partial_rows(planner, (int64_t)planner->sms * DECODE_PARTIAL_ROWS);
  else
    need_partial_rows(planner, most > 1 ? 2 * (int64_t)most * args->q_heads : 0);

  /* Then it was planned only for the workspace to suffice for a smaller max_q_len too. */
  if (planner->result->append.row != NULL && args->q_offsets == NULL) {
    *decode = (DecodePlan){0};
    return CUBINET_OK;
  }
  add_launch(&planner->result->plan, decode->row, blocks_per_head, args->kv_heads, decode->shares);
  return CUBINET_OK;
}

/* For a latent kernel, as many blocks as run at once divide the rows, but none has fewer than its
 * threads can load. */
static cubinet_status plan_combine(const Planner *planner) {
  enum { FEWEST_ROWS = 8 };
  AttentionPlan *result = planner->result;
  DecodePlan *decode = &result->decode;
  const int rows = decode->group_rows;
  if (!decode->latent)
    return add_helper(&result->plan, decode->row,
                      result->has_options != NO_OPTIONS ? "options_combine" : "combine",
                      divide_up(rows, tile_rows(decode->row)), planner->args->kv_heads,
                      planner->combined);
  const KernelRow *helper = NULL;
  TRY(find_helper(decode->row, "latent_combine", &helper));
  const int fitting = planner->sms * resident_blocks(helper, planner->device) / planner->combined;
  decode->combined_rows =
      divide_up(rows, (int64_t)FEWEST_ROWS * (fitting > 1 ? fitting : 1)) * FEWEST_ROWS;
  add_launch(&result->plan, helper, divide_up(rows, decode->combined_rows), 1, planner->combined);
  return CUBINET_OK;
}

static cubinet_status lay_out_workspace(const Planner *planner) {
  const cubinet_attention_args *args = planner->args;
  AttentionPlan *result = planner->result;
  if (planner->partial_rows > INT32_MAX)
    return FAIL(CUBINET_UNSUPPORTED, "batch %d with q_heads %d needs too large a workspace",
                args->batch, args->q_heads);
  const size_t rows = (size_t)planner->partial_rows;
  result->stats_offset = rows * (size_t)args->head_dim_v * sizeof(float);
  result->schedule_offset = result->stats_offset + (rows + 1) / 2 * 4 * sizeof(float);
  result->plan.workspace_bytes = result->schedule_offset;
  if (result->append.row != NULL)
    result->plan.workspace_bytes += sizeof(Schedule) + (size_t)args->batch * sizeof(ScheduleEntry);
  return CUBINET_OK;
}

cubinet_status plan_attention(const cubinet_attention_args *args, const cubinet_device *device,
                              AttentionPlan *result) {
  *result = (AttentionPlan){.kv_room = kv_room(args)};
  TRY(choose_attention_kernels(args, device, result));
  Planner planner = {
      .args = args,
      .device = device,
      .q_per_kv = args->q_heads / args->kv_heads,
      .sms =
          args->sm_budget != 0 ? (int)smaller(args->sm_budget, device->sm_count) : device->sm_count,
      .invariant = (args->flags & CUBINET_ATTENTION_BATCH_INVARIANT) != 0,
      .result = result,
  };
  if (result->append.row != NULL)
    TRY(plan_append(&planner));
  if (result->decode.row != NULL)
    TRY(plan_decode(&planner));
  result->has_options = options_of(args, result);
  if (result->decode.row != NULL && planner.combined > 0)
    TRY(plan_combine(&planner));
  if (args->batch == 0)
    result->plan = (Plan){0};
  return lay_out_workspace(&planner);
}

void log_attention(const cubinet_attention_args *args, const AttentionPlan *plan) {
  static const char *const cuts[] = {
      [CUT_AT_SHARES] = "the batch's tokens are cut into equal shares",
      [CUT_SPARINGLY] =
          "the batch's tokens are cut into equal shares, half as many if they are few",
      [CUT_NOWHERE] = "requests are short, so each gets its own blocks",
      [CUT_BY_LENGTH] = "batch-invariant, so each request is cut by its own length",
  };
  Phrase request = {0}, reason = {0};
  phrase_add(
      &request,
      "attention, %s with a cache of %s, %d/%d heads of %d, pages of %d, %dx%d, max_q_len %d",
      cubinet_dtype_name(args->dtype), cubinet_dtype_name(args->kv_dtype), args->q_heads,
      args->kv_heads, args->head_dim, args->page_size, args->batch, args->max_kv_len,
      args->max_q_len);
  phrase_add(&reason, "%s",
             args->kernel_name != NULL ? "forced by kernel_name"
                                       : "the tile with the fewest blocks and the least padding");
  if (plan->append.row != NULL && plan->decode.row != NULL)
    phrase_add(&reason, "; decode takes the requests of up to %d queries",
               plan->decode.most_queries);
  if (plan->decode.row != NULL)
    phrase_add(&reason, "; %s", cuts[plan->decode.cut]);
  log_plan(&plan->plan, &request, &reason);
}

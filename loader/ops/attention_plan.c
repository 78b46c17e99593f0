#include "ops/attention_plan.h"

#include "compatibility.h"
#include "match.h"

/* Up to this many steps, a block that takes a whole request is done before a second kernel could
 * have combined its pieces: on an H200, a step takes 0.6 us and combining 1.4. */
enum { WHOLE_REQUEST_STEPS = 4 };
_Static_assert(WHOLE_REQUEST_STEPS <= 1 << PIECE_STEPS_SHIFT, "such a request is one piece");

enum { MOST_BLOCKS_Z = 65535 };

static int ceiling(int count, int size) {
  return (count - 1) / size + 1;
}

/* Each block of a KV head reads all its tokens, which costs about as much as 16 more heads, and
 * multiplies its padding too. */
static int decode_cost(const KernelRow *row, const int *demands) {
  const int tile_heads = row->properties[ATTENTION_TILE_HEADS].max;
  const int q_per_kv = demands[ATTENTION_Q_PER_KV];
  const int blocks = q_per_kv <= tile_heads ? 1 : ceiling(q_per_kv, tile_heads);
  return blocks * (16 + tile_heads) * row->properties[ATTENTION_HEAD_DIM].max;
}

static cubinet_status choose_decode(const cubinet_attention_args *args,
                                    const cubinet_device *device, const KernelRow **row) {
  const int demands[] = {
      [ATTENTION_HEAD_DIM] = args->head_dim,
      [ATTENTION_KV_DTYPE] = args->kv_dtype,
      [ATTENTION_DTYPE] = args->dtype,
      [ATTENTION_HEAD_DIM_V] = args->head_dim_v,
      [ATTENTION_Q_LEN] = args->max_q_len,
      [ATTENTION_Q_PER_KV] = args->q_heads / args->kv_heads,
      [ATTENTION_PAGE_SIZE] = args->page_size,
  };
  const KernelQuery query = {
      .op = "attention",
      .role = "decode",
      .demands = demands,
      .demand_count = sizeof demands / sizeof *demands,
      .forced_name = args->kernel_name,
      .portable_only = (args->flags & CUBINET_ATTENTION_PORTABLE) != 0,
      .cost = decode_cost,
  };
  return match_kernel(&query, device, row);
}

/* As many shares as keep every SM full in a single wave; see attention/schedule.cuh. */
static int most_shares(const cubinet_attention_args *args, const cubinet_device *device,
                       const KernelRow *decode, int blocks_per_share) {
  const bool budgeted = args->sm_budget != 0 && args->sm_budget < device->sm_count;
  const int sms = budgeted ? args->sm_budget : device->sm_count;
  const int shares = sms * resident_blocks(decode, device) / blocks_per_share;
  return shares > 1 ? shares : 1;
}

static cubinet_status size_workspace(const cubinet_attention_args *args, int64_t slots,
                                     AttentionPlan *result) {
  const int64_t rows = slots * args->q_heads;
  if (rows > INT32_MAX)
    return FAIL(CUBINET_UNSUPPORTED, "batch %d with q_heads %d needs too large a workspace",
                args->batch, args->q_heads);
  result->stats_offset = (size_t)rows * (size_t)args->head_dim_v * sizeof(float);
  result->plan.workspace_bytes = result->stats_offset + (size_t)rows * 2 * sizeof(float);
  return CUBINET_OK;
}

/* The most keys that one request can see. */
static int visible_bound(const cubinet_attention_args *args) {
  int keys = args->max_kv_len;
  if (args->window != 0 && args->window < keys)
    keys = args->window;
  return args->chunk != 0 && args->chunk < keys ? args->chunk : keys;
}

/* Sets `combined` to the z of the combining kernel's grid, or to 0 if there is no need for it. */
static cubinet_status cut_by_length(const cubinet_attention_args *args, int request_steps,
                                    AttentionPlan *result, int *combined) {
  if (args->batch > MOST_BLOCKS_Z)
    return FAIL(CUBINET_UNSUPPORTED,
                "no attention kernel serves batch %d with CUBINET_ATTENTION_BATCH_INVARIANT; "
                "accepted: up to %d",
                args->batch, MOST_BLOCKS_Z);
  const int pieces = ceiling(request_steps, 1 << PIECE_STEPS_SHIFT), most = 1 << PIECE_COUNT_SHIFT;
  if (result->cut != CUT_NOWHERE)
    result->cut = CUT_BY_LENGTH;
  result->slots_per_request = pieces == 1 ? 0 : pieces < most ? pieces : most;
  *combined = pieces > 1 ? args->batch : 0;
  return size_workspace(args, (int64_t)args->batch * result->slots_per_request, result);
}

cubinet_status plan_attention(const cubinet_attention_args *args, const cubinet_device *device,
                              AttentionPlan *result) {
  const KernelRow *decode = NULL;
  TRY(choose_decode(args, device, &decode));
  const int q_per_kv = args->q_heads / args->kv_heads;
  const int blocks_per_head = ceiling(q_per_kv, decode->properties[ATTENTION_TILE_HEADS].max);
  result->heads_per_block = ceiling(q_per_kv, blocks_per_head);
  result->step_tokens = decode->properties[ATTENTION_TILE_TOKENS].max;
  result->slots_per_request = 0;

  const int request_steps = ceiling(visible_bound(args), result->step_tokens);
  const int64_t steps = (int64_t)args->batch * request_steps;
  if (steps > ATTENTION_MAX_INDEX)
    return FAIL(CUBINET_UNSUPPORTED,
                "batch %d times max_kv_len %d is too many tokens; accepted: up to %lld",
                args->batch, args->max_kv_len,
                (long long)ATTENTION_MAX_INDEX * result->step_tokens);

  const int most = most_shares(args, device, decode, blocks_per_head * args->kv_heads);
  const bool whole = args->batch <= most && request_steps <= WHOLE_REQUEST_STEPS;
  const int shares = whole ? args->batch : steps < most ? (int)steps : most;
  result->cut = whole ? CUT_NOWHERE : CUT_AT_SHARES;
  int combined = !whole && shares > 1 ? shares : 0;
  /* Otherwise the workspace depends on neither batch nor lengths, so one query serves a model. */
  if (args->flags & CUBINET_ATTENTION_BATCH_INVARIANT)
    TRY(cut_by_length(args, request_steps, result, &combined));
  else
    TRY(size_workspace(args, most > 1 ? 2 * (int64_t)most : 0, result));

  Plan *plan = &result->plan;
  const uint32_t x = (uint32_t)blocks_per_head, y = (uint32_t)args->kv_heads;
  plan->launches[0] = (Launch){decode, {x, y, (uint32_t)shares}};
  plan->launches[1] = (Launch){NULL, {x, y, (uint32_t)combined}};
  plan->launch_count = (args->batch > 0) + (combined > 0);
  return combined > 0 ? find_helper(decode, "combine", &plan->launches[1].row) : CUBINET_OK;
}

void log_attention(const cubinet_attention_args *args, const AttentionPlan *plan) {
  static const char *const cuts[] = {
      [CUT_AT_SHARES] = "the batch's tokens are cut into equal shares",
      [CUT_NOWHERE] = "requests are short, so each gets its own blocks",
      [CUT_BY_LENGTH] = "batch-invariant, so each request is cut by its own length",
  };
  Phrase request = {0}, reason = {0};
  phrase_add(&request, "attention, %s with a cache of %s, %d/%d heads of %d, pages of %d, %dx%d",
             cubinet_dtype_name(args->dtype), cubinet_dtype_name(args->kv_dtype), args->q_heads,
             args->kv_heads, args->head_dim, args->page_size, args->batch, args->max_kv_len);
  phrase_add(&reason, "%s; %s",
             args->kernel_name != NULL ? "forced by kernel_name"
                                       : "the tile with the fewest blocks and the least padding",
             cuts[plan->cut]);
  log_plan(&plan->plan, &request, &reason);
}

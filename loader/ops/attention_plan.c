#include "ops/attention_plan.h"

#include <stdlib.h>

#include "compatibility.h"
#include "match.h"

/* Up to this many steps, a block that takes a whole request is done before a second kernel could
 * have combined its pieces. */
#define WHOLE_REQUEST_STEPS x_int("X_WHOLE", 4)
static int x_int(const char *name, int otherwise) {
  static const char *names[8];
  static int values[8];
  int i = 0;
  for (; names[i] != NULL; ++i)
    if (names[i] == name)
      return values[i];
  names[i] = name;
  return values[i] = getenv(name) ? atoi(getenv(name)) : otherwise;
}

static int ceiling(int count, int size) {
  return (count - 1) / size + 1;
}

/* Each block of a KV head reads all its tokens, which costs about as much as 16 more heads. */
static int decode_cost(const KernelRow *row, const int *demands) {
  const int tile_heads = row->properties[ATTENTION_TILE_HEADS].max;
  return ceiling(demands[ATTENTION_Q_PER_KV], tile_heads) * (16 + tile_heads);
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
  const int shares = sms * x_int("X_RESIDENT", resident_blocks(decode, device)) / blocks_per_share;
  return shares > 1 ? shares : 1;
}

/* The size depends on neither the batch nor the lengths, so one query serves a whole model. */
static void size_workspace(const cubinet_attention_args *args, int shares, AttentionPlan *result) {
  const size_t rows = shares > 1 ? 2 * (size_t)shares * (size_t)args->q_heads : 0;
  result->stats_offset = rows * (size_t)args->head_dim_v * sizeof(float);
  result->plan.workspace_bytes = result->stats_offset + rows * 2 * sizeof(float);
}

cubinet_status plan_attention(const cubinet_attention_args *args, const cubinet_device *device,
                              AttentionPlan *result) {
  const KernelRow *decode = NULL;
  TRY(choose_decode(args, device, &decode));
  const int q_per_kv = args->q_heads / args->kv_heads;
  const int blocks_per_head = ceiling(q_per_kv, decode->properties[ATTENTION_TILE_HEADS].max);
  result->heads_per_block = ceiling(q_per_kv, blocks_per_head);
  result->step_tokens = decode->properties[ATTENTION_TILE_TOKENS].max;

  const int request_steps = ceiling(args->max_kv_len, result->step_tokens);
  const int64_t steps = (int64_t)args->batch * request_steps;
  if (steps > ATTENTION_MAX_INDEX)
    return FAIL(CUBINET_UNSUPPORTED,
                "batch %d times max_kv_len %d is too many tokens; accepted: up to %lld",
                args->batch, args->max_kv_len,
                (long long)ATTENTION_MAX_INDEX * result->step_tokens);

  int shares = most_shares(args, device, decode, blocks_per_head * args->kv_heads);
  size_workspace(args, shares, result);
  result->whole_requests = args->batch <= shares && request_steps <= WHOLE_REQUEST_STEPS;
  if (result->whole_requests)
    shares = args->batch;
  else if (steps < shares)
    shares = (int)steps;

  Plan *plan = &result->plan;
  plan->launches[0] =
      (Launch){decode, {(uint32_t)blocks_per_head, (uint32_t)args->kv_heads, (uint32_t)shares}};
  plan->launch_count = args->batch > 0;
  if (shares > 1 && !result->whole_requests && !x_int("X_NOCOMBINE", 0)) {
    plan->launches[plan->launch_count++] = plan->launches[0];
    TRY(find_helper(decode, "combine", &plan->launches[1].row));
  }
  return CUBINET_OK;
}

void log_attention(const cubinet_attention_args *args, const AttentionPlan *plan) {
  Phrase request = {0}, reason = {0};
  phrase_add(&request, "attention, %s with a cache of %s, %d/%d heads of %d, pages of %d, %dx%d",
             cubinet_dtype_name(args->dtype), cubinet_dtype_name(args->kv_dtype), args->q_heads,
             args->kv_heads, args->head_dim, args->page_size, args->batch, args->max_kv_len);
  phrase_add(&reason, "%s; %s",
             args->kernel_name != NULL ? "forced by kernel_name"
                                       : "the tile that serves a KV head in the fewest blocks",
             plan->whole_requests ? "requests are short, so each gets its own blocks"
                                  : "the batch's tokens are cut into equal shares");
  log_plan(&plan->plan, &request, &reason);
}

#include "ops/attention/choice.h"

#include <string.h>

#include "dtype.h"
#include "match.h"

/* The queries of a request that a latent kernel takes in every call. */
enum { DRAFT_QUERIES = 8 };

typedef struct Chooser {
  const cubinet_attention_args *args;
  const cubinet_device *device;
  int q_per_kv;
  AttentionPlan *plan;
} Chooser;

/* Beyond this many, the best tile stays the same. */
static int rows_demanded(const int *demands) {
  return (int)smaller((int64_t)demands[ATTENTION_Q_LEN] * demands[ATTENTION_Q_PER_KV], 1 << 12);
}

/* Each block of a KV head reads all its tokens, which costs about as much as 16 more rows, and
 * multiplies its padding too. But two blocks both wait for a 16-bit cache's memory, and then leave
 * fewer pieces to combine than one. */
static int decode_cost(const KernelRow *row, const void *demands) {
  const int blocks = divide_up(rows_demanded(demands), tile_rows(row));
  const bool waits = blocks == 2 && dtype_bits(row->properties[ATTENTION_KV_DTYPE].max) == 16;
  return (waits ? 1 : blocks) * (16 + tile_rows(row)) * row->properties[ATTENTION_HEAD_DIM].max;
}

/* The same, with loads that cost as much as 32 rows. Warpgroup products are about twice as fast,
 * and take rows 64 at a time. */
static int append_cost(const KernelRow *row, const void *demands) {
  const int rows = rows_demanded(demands);
  const int work = row->features & KERNEL_PORTABLE
                       ? divide_up(rows, tile_rows(row)) * (32 + tile_rows(row))
                       : divide_up(rows, 64) * 40;
  return work *
         (row->properties[ATTENTION_HEAD_DIM].max + row->properties[ATTENTION_HEAD_DIM_V].max);
}

/* As decode's. Warpgroup products take 64 rows in the time that others take 24. */
static int latent_cost(const KernelRow *row, const void *demands) {
  return divide_up(rows_demanded(demands), tile_rows(row)) *
         (16 + (row->features & KERNEL_PORTABLE ? tile_rows(row) : 24));
}

static cubinet_status choose(const Chooser *chooser, const char *role,
                             int (*cost)(const KernelRow *, const void *), int queries,
                             const KernelRow **row) {
  const cubinet_attention_args *args = chooser->args;
  const int demands[] = {
      [ATTENTION_HEAD_DIM] = args->head_dim,
      [ATTENTION_KV_DTYPE] = args->kv_dtype,
      [ATTENTION_DTYPE] = args->dtype,
      [ATTENTION_HEAD_DIM_V] = args->head_dim_v,
      [ATTENTION_Q_LEN] = queries,
      [ATTENTION_Q_PER_KV] = chooser->q_per_kv,
      [ATTENTION_PAGE_SIZE] = args->page_size,
  };
  const KernelQuery query = {
      .op = "attention",
      .role = role,
      .demands = demands,
      .demand_count = sizeof demands / sizeof *demands,
      .forced_name = args->kernel_name,
      /* Hopper's own kernels take only scales of tensors and heads. */
      .portable_only = (args->flags & CUBINET_ATTENTION_PORTABLE) != 0 || has_fine_scales(args),
      .cost = cost,
      .work = demands,
  };
  return match_kernel(&query, chooser->device, row);
}

static cubinet_status choose_append(const Chooser *chooser, int queries) {
  return choose(chooser, "append", append_cost, queries, &chooser->plan->append.row);
}

static cubinet_status choose_decode(const Chooser *chooser, int queries) {
  DecodePlan *decode = &chooser->plan->decode;
  decode->most_queries = queries;
  return decode->latent ? choose(chooser, "latent", latent_cost, queries, &decode->row)
                        : choose(chooser, "decode", decode_cost, queries, &decode->row);
}

/* Beside an append kernel, decode takes the requests that fit its best tile for one query. */
static cubinet_status share_with_append(const Chooser *chooser) {
  DecodePlan *decode = &chooser->plan->decode;
  if (chooser->args->q_offsets == NULL || chooser->args->batch == 1)
    return CUBINET_OK;
  TRY(choose_decode(chooser, 1));
  if (tile_rows(decode->row) > chooser->q_per_kv)
    decode->most_queries = tile_rows(decode->row) / chooser->q_per_kv;
  return CUBINET_OK;
}

/* Decode takes the requests with few rows, which are bound by memory; in a batch-invariant call,
 * those with one query, whatever else the batch holds. */
static cubinet_status choose_usual(const Chooser *chooser, bool invariant) {
  const cubinet_attention_args *args = chooser->args;
  const bool wide =
      args->head_dim > DECODE_LARGEST_HEAD_DIM || args->head_dim_v > DECODE_LARGEST_HEAD_DIM;
  if (args->max_q_len == 1 && !wide)
    return choose_decode(chooser, 1);
  TRY(choose_append(chooser, invariant ? ATTENTION_MAX_INDEX : args->max_q_len));
  if (wide)
    return CUBINET_OK;
  if (invariant)
    return choose_decode(chooser, 1);

  /* Two decode blocks widen the same codes. Hopper's kernel does so once, and is up to a fifth
   * faster if it has a tile for each SM, and its groups do not both score the same rows. */
  const KernelRow **append = &chooser->plan->append.row;
  const bool widens_once = !((*append)->features & KERNEL_PORTABLE) &&
                           args->kv_dtype != args->dtype && tile_rows(*append) > 64 &&
                           (int64_t)args->batch * args->kv_heads >= chooser->device->sm_count;
  const int few_rows = widens_once ? DECODE_MOST_ROWS / 2 : DECODE_MOST_ROWS;
  if ((int64_t)args->max_q_len * chooser->q_per_kv > few_rows)
    return share_with_append(chooser);
  *append = NULL;
  return choose_decode(chooser, args->max_q_len);
}

/* Whether the steps of all laps (attention_plan.c) can be counted. */
static bool laps_fit(const cubinet_attention_args *args) {
  const int64_t laps = 2 * (int64_t)args->batch * args->max_q_len;
  return args->max_q_len <= LATENT_MOST_QUERIES &&
         laps <= ATTENTION_MAX_INDEX / divide_up(args->max_kv_len, LATENT_STEP_TOKENS);
}

/* Prompts are left to an append kernel only in a vast call or a batch-invariant one. The tile is
 * then chosen for one query. */
static cubinet_status choose_latent(const Chooser *chooser, bool invariant) {
  const cubinet_attention_args *args = chooser->args;
  if (!invariant && (args->max_q_len <= DRAFT_QUERIES || laps_fit(args)))
    return choose_decode(chooser, args->max_q_len);
  if (args->max_q_len > DRAFT_QUERIES)
    TRY(choose_append(chooser, ATTENTION_MAX_INDEX));
  TRY(choose_decode(chooser, 1));
  chooser->plan->decode.most_queries = (int)smaller(args->max_q_len, DRAFT_QUERIES);
  return CUBINET_OK;
}

/* The table has no property for these two. */
static const char *bars_latent_kernels(const cubinet_attention_args *args) {
  if (!(args->flags & CUBINET_ATTENTION_LATENT))
    return "a V of its own; accepted: CUBINET_ATTENTION_LATENT";
  if (args->k.scale_mode > CUBINET_SCALE_PER_HEAD)
    return "k.scale_mode per channel or token; accepted: per tensor or head";
  return NULL;
}

/* A forced kernel takes every request. */
static cubinet_status choose_forced(const Chooser *chooser) {
  const cubinet_attention_args *args = chooser->args;
  const KernelRow *forced = row_named(args->kernel_name);
  const char *role = forced != NULL ? forced->group->role : "";
  if (strcmp(role, "append") == 0 && !(forced->features & KERNEL_PORTABLE) && has_fine_scales(args))
    return FAIL(CUBINET_UNSUPPORTED,
                "kernel_name %s does not serve a scale_mode per channel or token; accepted: per "
                "tensor or head",
                args->kernel_name);
  if (strcmp(role, "append") == 0)
    return choose_append(chooser, args->max_q_len);
  chooser->plan->decode.latent = strcmp(role, "latent") == 0;
  if (chooser->plan->decode.latent && bars_latent_kernels(args) != NULL)
    return FAIL(CUBINET_UNSUPPORTED, "kernel_name %s does not serve %s", args->kernel_name,
                bars_latent_kernels(args));
  return choose_decode(chooser, args->max_q_len);
}

cubinet_status choose_attention_kernels(const cubinet_attention_args *args,
                                        const cubinet_device *device, AttentionPlan *plan) {
  const Chooser chooser = {args, device, args->q_heads / args->kv_heads, plan};
  if (args->kernel_name != NULL)
    return choose_forced(&chooser);
  const bool invariant = (args->flags & CUBINET_ATTENTION_BATCH_INVARIANT) != 0;
  plan->decode.latent = bars_latent_kernels(args) == NULL && args->head_dim == LATENT_HEAD_DIM &&
                        args->head_dim_v == LATENT_HEAD_DIM_V;
  return plan->decode.latent ? choose_latent(&chooser, invariant)
                             : choose_usual(&chooser, invariant);
}

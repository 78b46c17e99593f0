#include <string.h>

#include "match.h"
#include "ops/attention/attention.h"

/* The queries of a request that a latent kernel takes in every call. */
enum { DRAFT_QUERIES = 8 };

typedef struct Chooser {
  const cubinet_attention_args *args;
  const cubinet_device *device;
  int q_per_kv;
  AttentionChoice *choice;
} Chooser;

/* How fast a generation's tensor cores are, in the time that mma.sync takes for one row. */
typedef struct Backend {
  int sm;
  int mma_rows;      /* that go at a time; 0 for the whole tile, one by one */
  int append_cost;   /* of those, with their loads */
  int latent_cost;   /* of those alone */
  bool upcasts_once; /* an append kernel upcasts a quantised cache once for all its warps */
} Backend;

static const Backend *backend_of(const KernelRow *row) {
  static const Backend backends[] = {
      {.sm = 90, .mma_rows = 64, .append_cost = 40, .latent_cost = 24, .upcasts_once = true},
      {.sm = PORTABLE_BACKEND}};
  const Backend *backend = backends;
  while (backend->sm != row->backend && backend->sm != PORTABLE_BACKEND)
    ++backend;
  return backend;
}

/* Beyond this many, the best tile stays the same. */
static int rows_demanded(const AttentionRequest *request) {
  return (int)smaller((int64_t)request->q_len * request->q_per_kv, 1 << 12);
}

/* Each block of a KV head reads all its tokens, which costs about as much as 16 more rows, and
 * multiplies its padding too. But two blocks both wait for a 16-bit cache's memory, and then leave
 * fewer splits to combine than one. */
static float decode_cost(const KernelRow *row, const void *request) {
  const AttentionProperties *own = PROPERTIES(Attention, row);
  const int blocks = divide_up(rows_demanded(request), tile_rows(row));
  const bool waits = blocks == 2 && dtype_bits(own->kv_dtype.max) == 16;
  return (float)((waits ? 1 : blocks) * (16 + tile_rows(row)) * own->head_dim.max);
}

/* The same, with loads that cost as much as 32 rows. */
static float append_cost(const KernelRow *row, const void *request) {
  const AttentionProperties *own = PROPERTIES(Attention, row);
  const Backend *backend = backend_of(row);
  const int rows = rows_demanded(request);
  const int work = backend->mma_rows != 0
                       ? divide_up(rows, backend->mma_rows) * backend->append_cost
                       : divide_up(rows, tile_rows(row)) * (32 + tile_rows(row));
  return (float)(work * (own->head_dim.max + own->head_dim_v.max));
}

static float latent_cost(const KernelRow *row, const void *request) {
  const Backend *backend = backend_of(row);
  return (float)(divide_up(rows_demanded(request), tile_rows(row)) *
                 (16 + (backend->mma_rows != 0 ? backend->latent_cost : tile_rows(row))));
}

/* Dequantising the rows outweighs the MMAs, unless it runs beside them. */
static float scaled_rows_cost(const KernelRow *row, const void *request) {
  const int blocks = divide_up(rows_demanded(request), tile_rows(row));
  return latent_cost(row, request) + (backend_of(row)->upcasts_once ? 0 : 32.0F * (float)blocks);
}

static AttentionRequest request_of(const Chooser *chooser, int queries) {
  const cubinet_attention_args *args = chooser->args;
  return (AttentionRequest){.kv_dtype = args->kv_dtype,
                            .dtype = args->dtype,
                            .head_dim = args->head_dim,
                            .head_dim_v = args->head_dim_v,
                            .q_len = queries,
                            .q_per_kv = chooser->q_per_kv,
                            .page_size = args->page_size,
                            .latent = (args->flags & CUBINET_ATTENTION_LATENT) != 0,
                            .scale_mode = finest_scales(args)};
}

static cubinet_status choose(const Chooser *chooser, const char *role,
                             float (*cost)(const KernelRow *, const void *), int queries,
                             const KernelRow **row) {
  const AttentionRequest request = request_of(chooser, queries);
  const KernelQuery query = {.op = "attention",
                             .role = role,
                             .request = &request,
                             .forced_name = chooser->args->kernel_name,
                             .portable_only =
                                 (chooser->args->flags & CUBINET_ATTENTION_PORTABLE) != 0,
                             .cost = cost,
                             .work = &request};
  return match_kernel(&query, chooser->device, row);
}

static cubinet_status choose_append(const Chooser *chooser, int queries) {
  return choose(chooser, "append", append_cost, queries, &chooser->choice->append);
}

static cubinet_status choose_decode(const Chooser *chooser, int queries) {
  AttentionChoice *choice = chooser->choice;
  choice->decode_queries = queries;
  return choice->is_latent ? choose(chooser, "latent", latent_cost, queries, &choice->decode)
                           : choose(chooser, "decode", decode_cost, queries, &choice->decode);
}

/* Beside an append kernel, decode takes the requests that fit its best tile for one query. */
static cubinet_status share_with_append(const Chooser *chooser) {
  AttentionChoice *choice = chooser->choice;
  if (chooser->args->q_offsets == NULL || chooser->args->batch == 1)
    return CUBINET_OK;
  TRY(choose_decode(chooser, 1));
  if (tile_rows(choice->decode) > chooser->q_per_kv)
    choice->decode_queries = tile_rows(choice->decode) / chooser->q_per_kv;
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

  /* Two decode blocks upcast the same values. A kernel that does so once is up to a fifth
   * faster if it has a tile for each SM, and its groups do not both score the same rows. */
  const KernelRow **append = &chooser->choice->append;
  const bool upcasts_once = backend_of(*append)->upcasts_once && args->kv_dtype != args->dtype &&
                            tile_rows(*append) > 64 &&
                            (int64_t)args->batch * args->kv_heads >= chooser->device->sm_count;
  const int few_rows = upcasts_once ? DECODE_MOST_ROWS / 2 : DECODE_MOST_ROWS;
  if ((int64_t)args->max_q_len * chooser->q_per_kv > few_rows)
    return share_with_append(chooser);
  *append = NULL;
  return choose_decode(chooser, args->max_q_len);
}

/* Whether the steps of all laps (plan.c) can be counted. */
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
  chooser->choice->decode_queries = (int)smaller(args->max_q_len, DRAFT_QUERIES);
  return CUBINET_OK;
}

/* A forced kernel takes every request. */
static cubinet_status choose_forced(const Chooser *chooser) {
  const KernelRow *forced = row_named(chooser->args->kernel_name);
  const char *role = forced != NULL ? forced->group->role : "";
  chooser->choice->is_latent = strcmp(role, "latent") == 0;
  const bool appends =
      strcmp(role, "append") == 0 || (chooser->args->flags & CUBINET_ATTENTION_CHUNK_INVARIANT);
  return (appends ? choose_append : choose_decode)(chooser, chooser->args->max_q_len);
}

cubinet_status choose_attention_kernels(const cubinet_attention_args *args,
                                        const cubinet_device *device, AttentionChoice *choice) {
  const Chooser chooser = {args, device, args->q_heads / args->kv_heads, choice};
  *choice = (AttentionChoice){0};
  if (args->kernel_name != NULL)
    return choose_forced(&chooser);
  if (args->flags & CUBINET_ATTENTION_CHUNK_INVARIANT)
    return choose_append(&chooser, ATTENTION_MAX_INDEX);
  const bool invariant = (args->flags & CUBINET_ATTENTION_BATCH_INVARIANT) != 0;
  const AttentionRequest request = request_of(&chooser, 1);
  choice->is_latent = find_kernel(&(KernelQuery){"attention", "latent", &request}, device) != NULL;
  return (choice->is_latent ? choose_latent : choose_usual)(&chooser, invariant);
}

cubinet_status choose_sparse_latent_kernel(const cubinet_attention_args *args,
                                           const cubinet_device *device, AttentionChoice *choice) {
  *choice = (AttentionChoice){.decode_queries = 1, .is_latent = true};
  return choose(&(Chooser){args, device, args->q_heads, choice}, "sparse_latent",
                args->row_format != 0 ? scaled_rows_cost : latent_cost, 1, &choice->decode);
}

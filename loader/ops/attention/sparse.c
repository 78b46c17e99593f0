/* Plans a sparse call as two: the list kernel over the caller's requests, and then an inner call of
 * dense attention, whose requests are the lists. See attention/sparse/params.h. */
#include <string.h>

#include "match.h"
#include "ops/attention/attention.h"
#include "ops/shared/row_formats.h"

typedef cubinet_attention_args Args;

_Static_assert(sizeof(AttentionCall) + sizeof(ListCall) + PARAMS_ALIGNMENT <= PLAN_STORAGE_BYTES,
               "a plan has room");
_Static_assert(offsetof(AttentionCall, rows) == offsetof(SparseLatentParams, rows),
               "a call starts with those parameters");

static int lists_of_query(const Args *args) {
  return args->selected_head_stride != 0 ? args->kv_heads : 1;
}

/* Whether the call is for the kernels of attention/sparse/rows.cuh. */
static bool has_sparse_rows(const Args *args) {
  return args->row_format != 0 ||
         (args->flags & CUBINET_ATTENTION_LATENT && args->kv_dtype == args->dtype &&
          args->head_dim_v == LATENT_HEAD_DIM_V &&
          (args->head_dim == LATENT_HEAD_DIM_V ||
           (args->head_dim == LATENT_HEAD_DIM && args->second_cache != NULL)));
}

static int dense_room(const Args *args) {
  if (args->selected != NULL && args->second_cache == NULL)
    return 0;
  return args->window != 0 && args->span_offsets == NULL
             ? (int)smaller((int64_t)args->window + args->lookahead, kv_room(args))
             : args->max_kv_len;
}

static int tokens_of_page(const Args *args) {
  return args->kv_offsets != NULL ? 1 : args->page_size != 0 ? args->page_size : kv_room(args);
}

static cubinet_status check_reach(const Args *args, const AttentionParams *outer) {
  const int64_t pages = outer->page_count, tokens = tokens_of_page(args);
  if (has_sparse_rows(args))
    return check_range("the tokens in the cache", pages * tokens, 0, INT32_MAX);
  for (const CacheParams *cache = &outer->k; cache <= &outer->v; ++cache) {
    const int64_t bytes = (pages - 1) * cache->page_stride + (tokens - 1) * cache->token_stride +
                          (lists_of_query(args) - 1) * cache->head_stride;
    if (bytes / ENTRY_BYTES >= UINT32_MAX)
      return FAIL(CUBINET_UNSUPPORTED,
                  "selected leads into a cache of %" PRId64 " bytes; accepted: under 64 GiB",
                  bytes);
  }
  return CUBINET_OK;
}

/* The heads of a query become `lists` queries with fewer heads. */
static cubinet_status divide_heads(const char *name, int64_t *token_stride, int64_t head_stride,
                                   const Args *args) {
  if (args->q_count > 1 && *token_stride != args->q_heads * head_stride)
    return FAIL(CUBINET_UNSUPPORTED,
                "%s is %" PRId64 "; with a list for each KV head it must be that of a head times "
                "q_heads",
                name, *token_stride);
  *token_stride = args->q_heads / args->kv_heads * head_stride;
  return CUBINET_OK;
}

static cubinet_status give_heads_own_requests(const Args *args, Args *inner) {
  inner->kv_heads = 1;
  inner->q_heads = args->q_heads / args->kv_heads;
  inner->q_head_stride = args->head_dim;
  inner->q_token_stride = (int64_t)inner->q_heads * args->head_dim;
  TRY(divide_heads("out_token_stride", &inner->out_token_stride, args->out_head_stride, args));
  return divide_heads("lse_token_stride", &inner->lse_token_stride, args->lse_head_stride, args);
}

static cubinet_status describe_inner(const Args *args, int room, Args *inner) {
  enum {
    KEPT = CUBINET_ATTENTION_LSE_BASE2 | CUBINET_ATTENTION_PORTABLE | CUBINET_ATTENTION_LATENT |
           CUBINET_ATTENTION_BATCH_INVARIANT | CUBINET_ATTENTION_OUT_SCALES_DIVIDE
  };
  const int64_t lists = args->q_count * lists_of_query(args);
  TRY(check_range("the number of lists", lists, 0, ATTENTION_MAX_INDEX));
  *inner = *args;
  inner->flags &= KEPT;
  inner->q_count = inner->batch = (int32_t)lists;
  inner->max_q_len = inner->page_size = 1;
  inner->kv_capacity = inner->page_table_stride = inner->max_kv_len = room;
  inner->q_offsets = inner->kv_offsets = inner->page_table_rows = inner->page_table_offsets = NULL;
  inner->first_positions = inner->first_keys = inner->span_offsets = NULL;
  inner->window = inner->chunk = inner->lookahead = 0;
  inner->k.page_stride = inner->v.page_stride = aligned_elements(args->kv_dtype);
  if (has_sparse_rows(args))
    inner->kv_dtype = args->dtype;
  return lists_of_query(args) > 1 ? give_heads_own_requests(args, inner) : CUBINET_OK;
}

static cubinet_status describe_rows(Args *args, const AttentionParams *outer, SparseRows *rows) {
  const int format = args->row_format, size = args->second_page_size;
  if (format != 0) {
    TRY(resolve_row_pages("second_page_stride", &args->second_page_stride, format, size,
                          args->second_page_count));
    *rows = (SparseRows){row_format(format),
                         {row_pages(format, args->k.page_stride, args->page_size),
                          row_pages(format, args->second_page_stride, size)}};
    return CUBINET_OK;
  }
  if (args->second_page_stride == 0)
    args->second_page_stride = size * args->k.token_stride;
  TRY(check_stride("second_page_stride",
                   (Axis){args->second_page_stride, args->second_page_count, args->head_dim, 8}));
  const int64_t token_stride = outer->k.token_stride;
  *rows = (SparseRows){
      {.channels = args->head_dim},
      {{NULL, outer->k.page_stride, token_stride, .page_size = divisor(tokens_of_page(args))},
       {NULL, 2 * args->second_page_stride, token_stride, .page_size = divisor(size)}}};
  return CUBINET_OK;
}

static void describe_lists(const Args *args, ListParams *params) {
  const bool has_second = args->second_cache != NULL;
  fill_attention_params(args, &params->call);
  params->lists = row_strides(args->selected_token_stride, args->selected_head_stride, 4);
  params->list_count = args->selected_count;
  params->block = divisor(args->selected_block);
  params->has_slots = (args->flags & CUBINET_ATTENTION_SELECTED_SLOTS) != 0;
  params->has_requests = has_requests(args);
  params->dense_room = dense_room(args);
  params->gives_slots = has_sparse_rows(args);
  params->second_table_stride = args->second_page_table_stride;
  params->page_size = has_second ? divisor(args->second_page_size) : params->call.page_size;
  params->page_count = has_second ? (unsigned)args->second_page_count : params->call.page_count;
  params->first_page_size = (unsigned)tokens_of_page(args);
  params->has_second_cache = has_second;
  params->room = (int)smaller((int64_t)params->dense_room +
                                  (int64_t)args->selected_count * args->selected_block,
                              ATTENTION_MAX_INDEX);
}

static bool is_plain(const Args *args, const ListParams *params) {
  const bool tables = args->page_table_rows || args->page_table_offsets || args->kv_offsets ||
                      params->call.ranges.wide_lengths;
  const bool masks = args->window || args->chunk || args->lookahead || args->first_positions ||
                     args->first_keys || args->span_offsets;
  return params->has_requests && !params->has_slots && params->dense_room == 0 && !tables && !masks;
}

static void reserve_lists(const Args *args, const Args *inner, ListCall *lists, Plan *plan) {
  const AttentionParams *outer = &lists->params.call;
  const size_t count = (size_t)inner->batch, tables = 4 * count * (size_t)lists->params.room;
  const bool tables_differ =
      outer->k.page_stride != outer->v.page_stride ||
      outer->k.token_stride != outer->v.token_stride ||
      (lists_of_query(args) > 1 && outer->k.head_stride != outer->v.head_stride);
  lists->lengths = reserve(plan, 4 * count);
  lists->k_tables = reserve(plan, tables);
  if (tables_differ && !has_sparse_rows(args))
    lists->v_tables = reserve(plan, tables);
  lists->params.is_plain = lists->v_tables == 0 && is_plain(args, &lists->params);
  if (lists_of_query(args) > 1)
    lists->queries = reserve(plan, 2 * count * (size_t)inner->q_token_stride);
}

/* A forced kernel may be the list kernel. */
static cubinet_status choose(const Args *args, Args *inner, const Plan *plan,
                             AttentionChoice *choice, const KernelRow **lists) {
  const KernelRow *forced = args->kernel_name != NULL ? row_named(args->kernel_name) : NULL;
  const bool forces_lists = forced != NULL && strcmp(forced->group->role, "lists") == 0;
  inner->kernel_name = forces_lists ? NULL : args->kernel_name;
  TRY((has_sparse_rows(args) ? choose_sparse_latent_kernel
                             : choose_attention_kernels)(inner, plan->device, choice));
  choice->has_lists = true;
  if (forces_lists)
    return match_kernel(&(KernelQuery){"attention", "lists", NULL, forced->name}, plan->device,
                        lists);
  return find_helper(choice->decode != NULL ? choice->decode : choice->append, "lists",
                     plan->device, lists);
}

cubinet_status plan_sparse(Args *args, Plan *plan) {
  if (args->second_cache != NULL && !has_sparse_rows(args))
    return FAIL(CUBINET_UNSUPPORTED,
                "no attention kernel serves second_cache here; accepted: a latent cache of 512 or "
                "576 channels with a V of 512, in 16 bits or a row_format");
  if (args->v.page_table != NULL && !(args->flags & CUBINET_ATTENTION_LATENT))
    return FAIL(CUBINET_UNSUPPORTED, "no attention kernel serves v.page_table with selected");
  TRY(resolve_attention_strides(args));
  AttentionCall *call = store(plan, sizeof *call);
  ListCall *lists = call->lists = store(plan, sizeof *lists);
  describe_lists(args, &lists->params);
  TRY(check_reach(args, &lists->params.call));

  Args inner;
  AttentionChoice choice;
  const KernelRow *list_kernel = NULL;
  TRY(describe_inner(args, lists->params.room, &inner));
  TRY(choose(args, &inner, plan, &choice, &list_kernel));
  fill_attention_params(&inner, &call->params);
  call->params.page_count = LISTS_PAGE_COUNT;
  call->params.ranges.lengths_from_offsets = false;
  if (has_sparse_rows(args)) {
    TRY(describe_rows(args, &lists->params.call, &call->rows));
    call->params.k = (CacheParams){.page_stride = 1};
  }
  reserve_lists(args, &inner, lists, plan);
  add_launch(plan, list_kernel, &lists->params, (int)args->q_count, lists_of_query(args), 1);
  plan->main_launch = 1;
  return plan_attention_launches(&inner, choice, call, plan);
}

static void *in_workspace(const Args *args, size_t offset) {
  return offset != 0 ? (char *)args->workspace + offset : NULL;
}

/* The call's parameters have the caller's addresses already. */
void bind_sparse(const Args *args, AttentionCall *call) {
  ListParams *lists = &call->lists->params;
  AttentionParams *inner = &call->params;
  bind_layer(args, &lists->call);
  lists->call.q.data = inner->q.data;
  lists->lists.data = (char *)args->selected;
  lists->list_lens = args->selected_lens;
  lists->second_table = args->second_page_table;
  lists->lengths = (int *)((char *)args->workspace + call->lists->lengths);
  lists->k_tables = in_workspace(args, call->lists->k_tables);
  lists->v_tables = in_workspace(args, call->lists->v_tables);
  lists->queries = in_workspace(args, call->lists->queries);

  inner->ranges = (RangeParams){0};
  inner->queries.offsets = NULL;
  inner->kv_lens = lists->lengths;
  inner->k.page_table = (const int *)lists->k_tables;
  inner->v.page_table = (const int *)(lists->v_tables != NULL ? lists->v_tables : lists->k_tables);
  if (lists->queries != NULL) {
    inner->q.data = lists->queries;
    inner->q_tail.data = lists->queries + sizeof(int16_t) * LATENT_HEAD_DIM_V;
  }
  if (!lists->gives_slots)
    return;
  call->rows.caches[0].data = (char *)args->k.data;
  call->rows.caches[1].data = (char *)args->second_cache;
  inner->k.data = (const char *)1;
  /* Keys of 512 channels get a tail of zeros, which any of the query's own channels may meet. */
  if (inner->head_dim == LATENT_HEAD_DIM_V)
    inner->q_tail.data = inner->q.data;
}

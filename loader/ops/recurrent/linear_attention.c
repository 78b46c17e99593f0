/* The launches of linear attention. Short requests go token by token through the step kernel.
 * Longer ones are prepared in chunks and then scanned, in spans side by side if that fills the GPU;
 * or a fused kernel does both, if there is one and it is faster. */
#include <string.h>

#include "match.h"
#include "ops/recurrent/linear.h"
#include "ops/shared/rows.h"

enum { MOST_SPANS = 16, FEWEST_SPAN_CHUNKS = 8 };

/* In SM cycles, on an H100. */
static const struct {
  float chunk_alone; /* a warp's dependent MMAs */
  float chunk_share; /* of an SM's tensor cores, for 16 rows of 128 key channels */
  float block_share; /* of its L2 bandwidth, for a block's tiles */
  float summary;     /* relative to a chunk with outputs */
  float link;        /* of one span */
  float launch;
  float prepare;        /* a chunk of one head */
  float fused_chunk[2]; /* for a block of one warpgroup's rows, or of two */
  float fused_start;
} cycles = {.chunk_alone = 1250,
            .chunk_share = 170,
            .block_share = 400,
            .summary = 0.75F,
            .link = 16000,
            .launch = 3000,
            .prepare = 600,
            .fused_chunk = {2300, 2800},
            .fused_start = 10000};

typedef struct Work {
  const Args *args;
  int sm_count;
} Work;

typedef struct Spans {
  int count;
  float cycles;
} Spans;

typedef struct Stored {
  LinearParams first, second; /* the scan's two passes */
  size_t borders;             /* in the workspace */
} Stored;

_Static_assert(sizeof(Stored) <= PLAN_STORAGE_BYTES, "the plan holds the parameters");

/* Chunks can end on saves only if those are whole chunks apart. */
static bool has_chunks(const Args *args) {
  const cubinet_states *states = &args->states;
  return states->max_q_len > MOST_STEPPED_TOKENS && states->parents == NULL &&
         (states->save_count <= 1 || states->save_interval % CHUNK_TOKENS == 0);
}

static int spare_chunks(const Args *args) {
  return args->states.first_saves != NULL || args->states.save_count == 1 ? 2 : 1;
}

static int chunk_count(const Args *args) {
  return args->states.tokens / CHUNK_TOKENS + spare_chunks(args) * args->states.batch;
}

static int record_bytes(const Args *args) {
  const int of_channel = args->rule == CUBINET_RULE_KDA ? 4 + 2 * CHUNK_TOKENS * CHUNK_TILES : 0;
  return (int)sizeof(ChunkRecord) + of_channel * args->head_dim;
}

static size_t all_records(const Args *args) {
  return (size_t)record_bytes(args) * (size_t)chunk_count(args) * (size_t)args->heads;
}

static size_t all_borders(const Args *args, int spans) {
  return sizeof(float) * (size_t)(spans - 1) * (size_t)args->heads *
         (size_t)(args->head_dim_v + args->head_dim) * (size_t)args->head_dim;
}

static int most_spans(const Args *args) {
  if (args->flags & CUBINET_LINEAR_ATTENTION_BATCH_INVARIANT)
    return 1;
  return clamped(args->states.max_q_len / (CHUNK_TOKENS * FEWEST_SPAN_CHUNKS), 1, MOST_SPANS);
}

/* Of a pass in which so many runs, of so many chunks each, have so many slices of rows. */
static float pass_cycles(const KernelRow *row, const Work *work, int runs, int chunks, int slices) {
  const ScanProperties *kernel = PROPERTIES(Scan, row);
  const float width = (float)kernel->head_dim.max / 128;
  const float of_block = cycles.chunk_share * (float)kernel->rows.max / 16 + cycles.block_share;
  const int rounds = divide_up((long long)runs * work->args->heads * slices, work->sm_count);
  const float shared = (float)rounds * of_block;
  return (float)chunks * width * (shared > cycles.chunk_alone ? shared : cycles.chunk_alone);
}

/* As if all tokens were in requests of the greatest length. */
static Spans best_spans(const KernelRow *row, const Work *work) {
  const Args *args = work->args;
  const int rows = PROPERTIES(Scan, row)->rows.max, slices = divide_up(args->head_dim_v, rows);
  const int longest = divide_up(args->states.max_q_len, CHUNK_TOKENS);
  const int requests = divide_up(args->states.tokens, args->states.max_q_len);
  Spans best = {1, pass_cycles(row, work, requests, longest, slices)};
  for (int count = 3; count <= most_spans(args); ++count) {
    const int chunks = (int)smaller(divide_up(chunk_count(args), count), longest);
    const int all_slices = slices + divide_up(args->head_dim, rows);
    const float time = cycles.summary * pass_cycles(row, work, count - 1, chunks, all_slices) +
                       pass_cycles(row, work, count + requests - 2, chunks, slices) +
                       cycles.link * (float)(count - 2) + 2 * cycles.launch;
    if (time < best.cycles)
      best = (Spans){count, time};
  }
  return best;
}

static float scan_cost(const KernelRow *row, const void *work) {
  return best_spans(row, work).cycles;
}

static cubinet_status match_role(const Args *args, const Plan *plan, const char *role,
                                 const void *request, const KernelRow **row) {
  const Work work = {args, plan->device->sm_count};
  return match_kernel(&(KernelQuery){"linear_attention", role, request,
                                     forced_in_role(args->kernel_name, "linear_attention", role),
                                     .cost = strcmp(role, "scan") == 0 ? scan_cost : NULL, &work},
                      plan->device, row);
}

static cubinet_status plan_steps(const Args *args, Plan *plan, LinearParams *params) {
  const KernelRow *row = NULL;
  TRY(match_role(args, plan, "step", &(StepRequest){args->dtype, args->head_dim}, &row));
  const int slices = divide_up(args->head_dim_v, STEP_ROWS * row->threads / 32);
  const int64_t heads = (int64_t)args->states.batch * args->heads;
  TRY(check_range("states.batch times heads", heads, 1, INT32_MAX / slices));
  params->step_slices = divisor(slices);
  add_launch(plan, row, params, (int)heads * slices, 1, 1);
  return CUBINET_OK;
}

static float fused_cycles(const Work *work, int groups) {
  const Args *args = work->args;
  const int64_t blocks = (int64_t)divide_up(args->states.tokens, args->states.max_q_len) *
                         args->heads *
                         divide_up(args->head_dim_v, (int64_t)groups * FUSED_GROUP_ROWS);
  return (float)divide_up(blocks, work->sm_count) *
         (cycles.fused_start +
          (float)divide_up(args->states.max_q_len, FUSED_TOKENS) * cycles.fused_chunk[groups - 1]);
}

static int fused_groups(const Work *work) {
  return fused_cycles(work, 2) < fused_cycles(work, 1) ? 2 : 1;
}

/* Null unless it beats `scan`. In a batch-invariant call, the batch has no say. */
static const KernelRow *fused_kernel(const Args *args, const Plan *plan, const KernelRow *scan) {
  const Work work = {args, plan->device->sm_count};
  const FusedRequest request = {args->dtype, args->rule == CUBINET_RULE_KDA, args->head_dim};
  const bool is_portable = args->flags & CUBINET_LINEAR_ATTENTION_PORTABLE;
  const KernelRow *row = find_kernel(
      &(KernelQuery){"linear_attention", "fused", &request, .portable_only = is_portable},
      plan->device);
  const KernelRow *forced = args->kernel_name != NULL ? row_named(args->kernel_name) : NULL;
  if (forced != NULL && strcmp(forced->group->role, "step") != 0)
    return forced == row ? row : NULL;
  const float apart =
      scan_cost(scan, &work) + cycles.launch +
      cycles.prepare * (float)chunk_count(args) * (float)args->heads / (float)work.sm_count;
  const bool is_invariant = args->flags & CUBINET_LINEAR_ATTENTION_BATCH_INVARIANT;
  return is_invariant || fused_cycles(&work, fused_groups(&work)) < apart ? row : NULL;
}

static cubinet_status plan_fused(const Args *args, Plan *plan, const KernelRow *row,
                                 LinearParams *params) {
  const int64_t heads = (int64_t)args->states.batch * args->heads;
  TRY(check_range("states.batch times heads", heads, 1, INT32_MAX));
  params->fused_rows = FUSED_GROUP_ROWS * fused_groups(&(Work){args, plan->device->sm_count});
  plan->main_launch = plan->launch_count;
  add_launch(plan, row, params, (int)heads, 1, divide_up(args->head_dim_v, params->fused_rows));
  return CUBINET_OK;
}

/* Two blocks on an SM take twice as long as one. */
static void add_scan(Plan *plan, const KernelRow *row, LinearParams *params, int x, int y, int z) {
  add_launch(plan, row, params, x, y, z)->starts_late = true;
}

static cubinet_status plan_chunks(const Args *args, Plan *plan, Stored *stored) {
  LinearParams *params = &stored->first;
  const int is_kda = args->rule == CUBINET_RULE_KDA, batch = args->states.batch;
  const KernelRow *prepare = NULL, *scan = NULL, *link = NULL;
  TRY(match_role(args, plan, "prepare", &(PrepareRequest){args->dtype, is_kda}, &prepare));
  TRY(match_role(args, plan, "scan", &(ScanRequest){args->dtype, is_kda, args->head_dim}, &scan));
  params->batch.lead = MOST_STEPPED_TOKENS;
  const KernelRow *fused = fused_kernel(args, plan, scan);
  if (fused != NULL)
    return plan_fused(args, plan, fused, params);
  const int rows = PROPERTIES(Scan, scan)->rows.max, slices = divide_up(args->head_dim_v, rows);
  params->record_bytes = record_bytes(args);
  params->chunk_count = chunk_count(args);
  params->spare_chunks = spare_chunks(args);
  params->spans = best_spans(scan, &(Work){args, plan->device->sm_count}).count;
  params->span_chunks = divide_up(params->chunk_count, params->spans);
  reserve(plan, all_records(args));
  stored->borders = reserve(plan, all_borders(args, params->spans));
  add_launch(plan, prepare, params, divide_up(params->chunk_count, prepare->threads / 32),
             args->key_heads, divide_up(args->heads / args->key_heads, is_kda ? 1 : 2));
  plan->main_launch = plan->launch_count;
  if (params->spans == 1) {
    add_scan(plan, scan, params, batch, args->heads, slices);
    return CUBINET_OK;
  }
  TRY(match_role(args, plan, "link", NULL, &link));
  stored->second = *params;
  stored->second.is_second_pass = true;
  add_scan(plan, scan, params, batch + params->spans - 2, args->heads,
           slices + divide_up(args->head_dim, rows));
  add_launch(plan, link, params, args->head_dim_v / LINK_ROWS, args->heads, 1);
  add_scan(plan, scan, &stored->second, params->spans - 1, args->heads, slices);
  return CUBINET_OK;
}

static GateParams gate_params(const Args *args) {
  return (GateParams){
      .a = row_strides(args->a_token_stride, args->a_head_stride, dtype_bits(args->a_dtype) / 8),
      .b = row_strides(args->b_token_stride, args->b_head_stride, dtype_bits(args->b_dtype) / 8),
      .a_log.dtype = args->a_log_dtype,
      .dt_bias.dtype = args->dt_bias_dtype,
      .d.dtype = args->d_dtype,
      .a_dtype = args->a_dtype,
      .b_dtype = args->b_dtype,
      .has_rates = (args->flags & CUBINET_LINEAR_ATTENTION_RATES) != 0,
      .has_betas = (args->flags & CUBINET_LINEAR_ATTENTION_B_IS_BETA) != 0,
      .beta_scale = args->beta_scale,
      .floor = args->gate_floor,
      .delta_min = args->delta_min,
      .delta_max = args->delta_max};
}

static cubinet_status check_forced_kernel(const Args *args, const Plan *plan) {
  for (int i = 0; i < plan->launch_count; ++i)
    if (args->kernel_name == NULL || strcmp(plan->launches[i].row->name, args->kernel_name) == 0)
      return CUBINET_OK;
  return FAIL(CUBINET_UNSUPPORTED, "kernel_name %s has no part in a call with max_q_len %d",
              args->kernel_name, args->states.max_q_len);
}

static cubinet_status plan_linear_attention(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const cubinet_states *states = &args->states;
  const StateLayout layout = {args->state_value_stride, args->state_key_stride};
  Stored *stored = store(plan, sizeof *stored);
  stored->first =
      (LinearParams){.batch = batch_params(states, args->flags, layout, args->state_head_stride),
                     .gates = gate_params(args),
                     .q = row_strides(args->q_token_stride, args->q_head_stride, 2),
                     .k = row_strides(args->k_token_stride, args->k_head_stride, 2),
                     .v = row_strides(args->v_token_stride, args->v_head_stride, 2),
                     .out = row_strides(args->out_token_stride, args->out_head_stride, 2),
                     .state_head_stride = args->state_head_stride * dtype_bits(states->dtype) / 8,
                     .heads = args->heads,
                     .all_heads = divisor(args->heads),
                     .heads_per_key = divisor(args->heads / args->key_heads),
                     .head_dim = args->head_dim,
                     .head_dim_v = args->head_dim_v,
                     .is_delta_rule = args->rule != CUBINET_RULE_MAMBA2,
                     .has_channel_decay = args->rule == CUBINET_RULE_KDA,
                     .normalises = !(args->flags & CUBINET_LINEAR_ATTENTION_NO_NORM),
                     .scale = args->scale};
  const bool skips_none =
      states->pool == NULL || (states->slots == NULL && states->accepted == NULL &&
                               states->first_slot == 0 && states->slot_count >= states->batch);
  if (!has_chunks(args) || states->q_offsets != NULL || !skips_none)
    TRY(plan_steps(args, plan, &stored->first));
  if (has_chunks(args))
    TRY(plan_chunks(args, plan, stored));
  return check_forced_kernel(args, plan);
}

static void bind_pass(LinearParams *params, const Args *args, size_t borders) {
  bind_batch(&params->batch, &args->states);
  params->q.data = (char *)args->q;
  params->k.data = (char *)args->k;
  params->v.data = (char *)args->v;
  params->out.data = args->out;
  params->gates.a.data = (char *)args->a;
  params->gates.b.data = (char *)args->b;
  params->gates.a_log.data = args->a_log;
  params->gates.dt_bias.data = args->dt_bias;
  params->gates.d.data = args->d;
  params->records = args->workspace;
  params->borders = (float *)((uintptr_t)args->workspace + borders);
}

static cubinet_status bind(const void *given, Plan *plan) {
  Stored *stored = (Stored *)plan->storage;
  bind_pass(&stored->first, given, stored->borders);
  if (stored->first.spans > 1)
    bind_pass(&stored->second, given, stored->borders);
  return CUBINET_OK;
}

static size_t workspace_bound(const void *resolved, const cubinet_device *device) {
  const Args *args = resolved;
  (void)device;
  return has_chunks(args) ? all_records(args) + all_borders(args, most_spans(args)) : 0;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  static const char *const rules[] = {"GDN", "KDA", "Mamba-2"};
  const Args *args = resolved;
  phrase_add(&said->request, "%s, %d tokens of %d requests, %d heads of %d x %d", rules[args->rule],
             args->states.tokens, args->states.batch, args->heads, args->head_dim_v,
             args->head_dim);
  const LinearParams *params = &((const Stored *)plan->storage)->first;
  if (params->fused_rows != 0)
    phrase_add(&said->reason, "chunks, in blocks of %d rows", params->fused_rows);
  else if (has_chunks(args))
    phrase_add(&said->reason, "chunks, in %d spans", params->spans);
  else
    phrase_add(&said->reason, "token by token");
}

const Operator linear_attention_operator = {
    .name = "linear_attention",
    OPERATOR_ARGS(cubinet_linear_attention_args, kernel_name),
    .workspace = offsetof(Args, workspace),
    .operands = (const Operand[]){REQUIRED(out, 16),
                                  REQUIRED(q, 16),
                                  REQUIRED(k, 16),
                                  REQUIRED(v, 16),
                                  REQUIRED(a, 2),
                                  OPTIONAL(b, 2),
                                  OPTIONAL(a_log, 2),
                                  OPTIONAL(dt_bias, 2),
                                  OPTIONAL(d, 2),
                                  STATES_OPERANDS,
                                  OPTIONAL(workspace, 16),
                                  {0}},
    .resolve = resolve_linear_attention,
    .plan = plan_linear_attention,
    .bind = bind,
    .describe = describe,
    .check_launch = check_linear_attention_launch,
    .relate_operands = writes_over_an_input,
    .workspace_bound = workspace_bound,
};

cubinet_status cubinet_linear_attention_workspace(const Args *args, const cubinet_device *device,
                                                  size_t *bytes) {
  return workspace_call(&linear_attention_operator, args, device, bytes);
}

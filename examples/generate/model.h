/* The model: its weights and KV cache on the GPU, and the calls that make one step. */
#pragma once

#include "experts.h"

enum { PAGE_SIZE = 16, MOST_REQUESTS = 256, MOST_TOKENS = 2048 }; /* of a step */

/* Decode steps that are queued before the host waits for their tokens. */
enum { STEPS_AHEAD = 4 };

/* All that changes from step to step. It is copied to the GPU whole. A step leaves the tokens that
 * it chooses in the next. */
typedef struct Step {
  int32_t tokens[MOST_TOKENS];
  int32_t q_offsets[MOST_REQUESTS + 1];
  int32_t last_tokens[MOST_REQUESTS]; /* their places among `tokens` */
  int32_t kv_lens[MOST_REQUESTS];     /* 0 for padding */
  uint64_t seeds[MOST_REQUESTS];
  float temperatures[MOST_REQUESTS], top_p[MOST_REQUESTS], min_p[MOST_REQUESTS];
  int32_t top_k[MOST_REQUESTS];
} Step;

/* What the host must know of a step. Unless it is ragged, each request has one token. */
typedef struct Shape {
  int requests, tokens, max_q_len, max_kv_len;
  bool is_ragged;
} Shape;

typedef struct Layer {
  const void *attention_norm, *mlp_norm;
  const float *q_norm, *k_norm;
  Linear qkv, output, gate_up, down;
  Linear router; /* with the experts, in place of the last two */
  cubinet_moe_args experts;
  int window;
  void *keys, *values;
} Layer;

static struct {
  Layer *layers;
  const void *embeddings, *final_norm;
  Linear head;
  const float *rope_table;
  int longest; /* request, in tokens */

  int page_count, table_rows, table_width;
  int32_t *page_table;

  Step *steps, *step; /* all, and the one that is being queued */
  uint16_t *residual, *update, *normed, *qkv, *attended, *gate_up, *inner;
  float *logits, *router_logits, *expert_weights;
  int32_t *expert_ids;
  void *workspace; /* until it exists, a step only asks how much of it it needs */
  size_t workspace_bytes;
  void *stream;
} model;

static Part part_of(int layer, const char *name, int n) {
  Part part = {.n = n};
  snprintf(part.name, sizeof part.name, "model.layers.%d.%s", layer, name);
  return part;
}

static void *load_norm(int layer, const char *name, cubinet_dtype dtype, int n) {
  const Part norm = part_of(layer, name, n);
  return load_tensor(norm.name, "weight", dtype, 1, n);
}

static void load_layer(Layer *layer, int i) {
  const int width = config.width, inner = config.inner_width, q = config.heads * config.head_dim,
            kv = config.kv_heads * config.head_dim;
  const Part parts[] = {part_of(i, "self_attn.q_proj", q),  part_of(i, "self_attn.k_proj", kv),
                        part_of(i, "self_attn.v_proj", kv), part_of(i, "self_attn.o_proj", width),
                        part_of(i, "mlp.gate_proj", inner), part_of(i, "mlp.up_proj", inner),
                        part_of(i, "mlp.down_proj", width)};
  layer->window = window_of(i);
  layer->attention_norm = load_norm(i, "input_layernorm", config.dtype, width);
  layer->mlp_norm = load_norm(i, "post_attention_layernorm", config.dtype, width);
  if (config.has_head_norms) {
    layer->q_norm = load_norm(i, "self_attn.q_norm", CUBINET_FP32, config.head_dim);
    layer->k_norm = load_norm(i, "self_attn.k_norm", CUBINET_FP32, config.head_dim);
  }
  layer->qkv = load_linear((Parts){parts, 3, width}, config.has_qkv_bias);
  layer->output = load_linear((Parts){parts + 3, 1, q}, config.has_output_bias);
  if (has_experts(i)) {
    Part router = part_of(i, "mlp.gate", config.experts);
    router.is_router = true;
    layer->router = load_linear((Parts){&router, 1, width}, false);
    layer->experts = load_experts(i);
    return;
  }
  layer->gate_up = load_linear((Parts){parts + 4, 2, width}, config.has_mlp_bias);
  layer->down = load_linear((Parts){parts + 6, 1, inner}, config.has_mlp_bias);
}

static void load_weights(void) {
  const Part head = {"lm_head", config.vocabulary};
  model.embeddings =
      load_tensor("model.embed_tokens", "weight", config.dtype, config.vocabulary, config.width);
  model.final_norm = load_tensor("model.norm", "weight", config.dtype, 1, config.width);
  if (config.ties_head && entry_of(head.name, "weight") == NULL) {
    model.head = (Linear){{plain_gemm(head.n, config.width)}, 1, head.n};
    model.head.gemms->w = model.embeddings;
  } else {
    model.head = load_linear((Parts){&head, 1, config.width}, false);
  }
  model.layers = host_memory(sizeof(Layer) * (size_t)config.layers);
  for (int i = 0; i < config.layers; ++i)
    load_layer(&model.layers[i], i);
}

/* Quantised gates must end at the edge of a block. */
static bool can_gate(const Linear *linear) {
  cubinet_gemm_args gemm = linear->gemms[0];
  gemm.flags |= CUBINET_GEMM_GATED;
  return linear->count == 1 && cubinet->gemm_workspace(&gemm, NULL, &(size_t){0}) == CUBINET_OK;
}

#define LAUNCH(name, args)                                                                         \
  require(model.workspace != NULL                                                                  \
              ? cubinet->name(args, model.stream)                                                  \
              : cubinet->name##_match(args, NULL, &(cubinet_plan){sizeof(cubinet_plan)}))

#define LAUNCH_WITH_WORKSPACE(name, args)                                                          \
  do {                                                                                             \
    size_t bytes = 0;                                                                              \
    (args)->workspace = model.workspace;                                                           \
    (args)->workspace_bytes = model.workspace_bytes;                                               \
    require(model.workspace != NULL ? cubinet->name(args, model.stream)                            \
                                    : cubinet->name##_workspace(args, NULL, &bytes));              \
    model.workspace_bytes = bytes > model.workspace_bytes ? bytes : model.workspace_bytes;         \
  } while (0)

static void multiply(const Linear *linear, const void *x, void *y, int m, uint32_t flags) {
  for (int i = 0, column = 0; i < linear->count; column += linear->gemms[i++].n) {
    cubinet_gemm_args gemm = linear->gemms[i];
    gemm.flags |= flags;
    gemm.activation = flags & CUBINET_GEMM_GATED ? CUBINET_ACTIVATION_SILU : 0;
    gemm.m = m;
    gemm.x = x;
    gemm.y = (uint16_t *)y + column;
    gemm.y_stride = linear->count > 1 ? linear->n : 0;
    LAUNCH_WITH_WORKSPACE(gemm, &gemm);
  }
}

/* With an `update`, it adds that to the residual stream first. */
static void normalise(const void *weights, const void *update, int m) {
  const cubinet_norm_args norm = {.size = sizeof norm,
                                  .flags = CUBINET_DEPENDENT_LAUNCH | CUBINET_NORM_ROUND_FIRST,
                                  .dtype = config.dtype,
                                  .m = m,
                                  .n = config.width,
                                  .x = model.residual,
                                  .out = model.normed,
                                  .weights = weights,
                                  .residual = update,
                                  .sum = update != NULL ? model.residual : NULL,
                                  .epsilon = config.epsilon};
  LAUNCH(norm, &norm);
}

static void look_up(const void *table, int rows, const int32_t *ids, void *out, int m) {
  const cubinet_gather_args gather = {.size = sizeof gather,
                                      .flags = CUBINET_DEPENDENT_LAUNCH,
                                      .dtype = config.dtype,
                                      .m = m,
                                      .n = config.width,
                                      .table_rows = rows,
                                      .ids = ids,
                                      .table = table,
                                      .out = out};
  LAUNCH(gather, &gather);
}

/* The fields that the cache write and attention have in common. */
#define REQUESTS(layer, shape)                                                                     \
  .dtype = config.dtype, .batch = (shape).requests, .q_count = (shape).tokens,                     \
  .q_heads = config.heads, .kv_heads = config.kv_heads, .head_dim = config.head_dim,               \
  .max_q_len = (shape).max_q_len, .max_kv_len = (shape).max_kv_len, .page_size = PAGE_SIZE,        \
  .page_count = model.page_count, .q = model.qkv, .q_token_stride = (layer)->qkv.n,                \
  .q_head_stride = config.head_dim, .k = {(layer)->keys, .page_table = model.page_table},          \
  .v = {(layer)->values}, .kv_lens = model.step->kv_lens,                                          \
  .q_offsets = (shape).is_ragged ? model.step->q_offsets : NULL,                                   \
  .page_table_stride = model.table_width

static void attend(const Layer *layer, Shape shape) {
  const int64_t dim = config.head_dim, stride = layer->qkv.n;
  const uint16_t *k = model.qkv + config.heads * dim, *v = k + config.kv_heads * dim;
  const cubinet_cache_write_args write = {
      .size = sizeof write,
      .flags = CUBINET_DEPENDENT_LAUNCH | CUBINET_CACHE_WRITE_NEOX,
      REQUESTS(layer, shape),
      .new_q = {model.qkv, stride, dim, .norm_weights = layer->q_norm},
      .new_k = {k, stride, dim, .norm_weights = layer->k_norm},
      .new_v = {v, stride, dim},
      .rope_dim = config.head_dim,
      .rope_cos = model.rope_table,
      .rope_sin = model.rope_table + dim / 2,
      .rope_table_stride = dim,
      .rope_table_rows = model.longest,
      .norm_epsilon = config.has_head_norms ? config.epsilon : 0};
  cubinet_attention_args attention = {.size = sizeof attention,
                                      .flags = CUBINET_DEPENDENT_LAUNCH | CUBINET_ATTENTION_CAUSAL,
                                      REQUESTS(layer, shape),
                                      .out = model.attended,
                                      .window = layer->window};
  multiply(&layer->qkv, model.normed, model.qkv, shape.tokens, 0);
  LAUNCH(cache_write, &write);
  LAUNCH_WITH_WORKSPACE(attention, &attention);
  multiply(&layer->output, model.attended, model.update, shape.tokens, 0);
}

static void feed_forward(const Layer *layer, int m) {
  const int n = config.inner_width;
  const cubinet_activation_args gate = {.size = sizeof gate,
                                        .flags = CUBINET_DEPENDENT_LAUNCH,
                                        .dtype = config.dtype,
                                        .m = m,
                                        .n = n,
                                        .x = model.gate_up,
                                        .x_stride = layer->gate_up.n,
                                        .up = model.gate_up + n,
                                        .up_stride = layer->gate_up.n,
                                        .out = model.inner,
                                        .activation = CUBINET_ACTIVATION_SILU};
  if (can_gate(&layer->gate_up)) {
    multiply(&layer->gate_up, model.normed, model.inner, m, CUBINET_GEMM_GATED);
  } else {
    multiply(&layer->gate_up, model.normed, model.gate_up, m, 0);
    LAUNCH(activation, &gate);
  }
  multiply(&layer->down, model.inner, model.update, m, 0);
}

static void mix_experts(const Layer *layer, int m) {
  const cubinet_route_args route = {
      .size = sizeof route,
      .flags = CUBINET_DEPENDENT_LAUNCH | (config.normalises_top_k ? CUBINET_ROUTE_NORMALIZE : 0U),
      .dtype = CUBINET_FP32,
      .m = m,
      .experts = config.experts,
      .top_k = config.top_k,
      .logits = model.router_logits,
      .ids = model.expert_ids,
      .weights = model.expert_weights};
  cubinet_moe_args experts = layer->experts;
  experts.m = m;
  experts.x = model.normed;
  experts.out = model.update;
  experts.ids = model.expert_ids;
  experts.weights = model.expert_weights;
  multiply(&layer->router, model.normed, model.router_logits, m, CUBINET_GEMM_FP32_OUT);
  LAUNCH(route, &route);
  LAUNCH_WITH_WORKSPACE(moe, &experts);
}

static void choose_tokens(Shape shape) {
  const Step *step = model.step;
  cubinet_sample_args sample = {.size = sizeof sample,
                                .flags = CUBINET_DEPENDENT_LAUNCH,
                                .dtype = CUBINET_FP32,
                                .m = shape.requests,
                                .n = config.vocabulary,
                                .logits = model.logits,
                                .tokens = model.step[1].tokens,
                                .temperatures = step->temperatures,
                                .top_k = step->top_k,
                                .top_p = step->top_p,
                                .min_p = step->min_p,
                                .seeds = step->seeds,
                                .positions = step->kv_lens};
  if (shape.is_ragged)
    look_up(model.normed, shape.tokens, step->last_tokens, model.update, shape.requests);
  multiply(&model.head, shape.is_ragged ? model.update : model.normed, model.logits, shape.requests,
           CUBINET_GEMM_FP32_OUT);
  LAUNCH_WITH_WORKSPACE(sample, &sample);
}

static void queue_step(Shape shape) {
  look_up(model.embeddings, config.vocabulary, model.step->tokens, model.residual, shape.tokens);
  for (const Layer *layer = model.layers; layer < model.layers + config.layers; ++layer) {
    normalise(layer->attention_norm, layer > model.layers ? model.update : NULL, shape.tokens);
    attend(layer, shape);
    normalise(layer->mlp_norm, model.update, shape.tokens);
    (layer->router.count > 0 ? mix_experts : feed_forward)(layer, shape.tokens);
  }
  normalise(model.final_norm, model.update, shape.tokens);
  choose_tokens(shape);
}

static uint16_t *activations(int tokens, int width) {
  return device_memory(sizeof(uint16_t) * (size_t)tokens * (size_t)width);
}

/* For steps of up to so many requests and tokens. The KV cache gets the pages that are wanted, or
 * else as many as fit. */
static void allocate_buffers(int requests, int tokens, int64_t wanted_pages) {
  const size_t spare_bytes = 256 << 20; /* for the workspace and the graphs */
  const size_t page_bytes =
      sizeof(uint16_t) * PAGE_SIZE * (size_t)(config.kv_heads * config.head_dim);
  model.step = model.steps = device_memory(sizeof(Step[STEPS_AHEAD + 1]));
  model.residual = activations(tokens, config.width);
  model.update = activations(tokens, config.width);
  model.normed = activations(tokens, config.width);
  model.qkv = activations(tokens, model.layers->qkv.n);
  model.attended = activations(tokens, config.heads * config.head_dim);
  model.gate_up = activations(tokens, 2 * config.inner_width);
  model.inner = activations(tokens, config.inner_width);
  model.logits = device_memory(sizeof(float) * (size_t)requests * (size_t)config.vocabulary);
  model.router_logits = device_memory(sizeof(float) * (size_t)(tokens * config.experts));
  model.expert_weights = device_memory(sizeof(float) * (size_t)(tokens * config.top_k));
  model.expert_ids = device_memory(sizeof(int32_t) * (size_t)(tokens * config.top_k));
  model.table_rows = requests;
  model.table_width = divided_up(model.longest, PAGE_SIZE);
  model.page_table = device_memory(sizeof(int32_t) * (size_t)requests * (size_t)model.table_width);

  const size_t free_bytes = free_device_bytes(),
               room = free_bytes > spare_bytes ? free_bytes - spare_bytes : 0;
  const int64_t fitting = (int64_t)(room / (2 * page_bytes * (size_t)config.layers));
  model.page_count = (int)(wanted_pages < fitting ? wanted_pages : fitting);
  if (model.page_count < model.table_width)
    fail("the KV cache has room for %d tokens, and a request needs %d",
         model.page_count * PAGE_SIZE, model.longest);
  const size_t pool_bytes = page_bytes * (size_t)model.page_count;
  char *pools = device_memory(2 * pool_bytes * (size_t)config.layers);
  for (int i = 0; i < config.layers; ++i, pools += 2 * pool_bytes) {
    model.layers[i].keys = pools;
    model.layers[i].values = pools + pool_bytes;
  }
  queue_step((Shape){requests, tokens, tokens, model.longest, true});
  queue_step((Shape){requests, requests, 1, model.longest, false});
  model.workspace = device_memory(model.workspace_bytes);
  model.stream = create_stream();
}

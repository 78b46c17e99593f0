/* A small serving loop around one attention layer. Requests join and leave a paged pool. Prompts
 * go in by chunks, beside the other requests' decodes; a step without a chunk replays one graph.
 *
 *   cc -Iinclude examples/serve_loop.c -ldl -lm -o serve_loop
 *   ./serve_loop build/lib/libcubinet.so
 *
 * There is no model: a hash stands for each token's Q, K and V, so that results can be checked. */
#include <math.h>

#include "open_cubinet.h"

enum { Q_HEADS = 4, KV_HEADS = 2, HEAD_DIM = 128, HEADS = Q_HEADS + 2 * KV_HEADS };
enum { SEATS = 4, PAGE_SIZE = 16, POOL_PAGES = 28, MOST_PAGES = 12, CHUNK = 48 };
enum { MOST_TOKENS = CHUNK + SEATS, REQUESTS = 9 };

typedef struct Request {
  int id; /* 0 in an empty seat */
  int prompt;
  int total;
  int pages;
} Request;

/* All that changes from step to step. It has one place on the device, which the graph reads. */
typedef struct Step {
  uint16_t qkv[MOST_TOKENS][HEADS][HEAD_DIM]; /* fp16 */
  int32_t page_table[SEATS][MOST_PAGES];
  int32_t lengths[SEATS];
  int32_t offsets[SEATS + 1];
} Step;

typedef struct Layer {
  cubinet_cache_write_args write;
  cubinet_attention_args attention;
} Layer;

static Request seats[SEATS];
static Step step;
static int free_pages[POOL_PAGES], free_count, reserved_pages;

/* From 1/4 to 4, with either sign. */
static uint16_t activation(int id, int position, int head, int channel) {
  uint64_t bits = (uint32_t)(((id * 4096 + position) * HEADS + head) * HEAD_DIM + channel);
  for (int round = 0; round < 2; ++round)
    bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15;
  return (uint16_t)((bits >> 48 & 0x8000) + 0x3400 + (bits >> 40 & 0xfff));
}

static double from_fp16(uint16_t code) {
  const int exponent = code >> 10 & 31, fraction = code & 1023;
  const double size = exponent == 0 ? ldexp(fraction, -24) : ldexp(1024 + fraction, exponent - 25);
  return code >> 15 ? -size : size;
}

static int pages_for(int tokens) {
  return (tokens + PAGE_SIZE - 1) / PAGE_SIZE;
}

/* Q is read where the projection left it. An empty seat has no keys, and a write skips it. */
static Layer describe_layer(Step *on_device) {
  const size_t pool_bytes = sizeof(uint16_t[POOL_PAGES][PAGE_SIZE][KV_HEADS][HEAD_DIM]);
  const int64_t stride = sizeof step.qkv[0] / sizeof(uint16_t);
  cubinet_attention_args attention = {
      .size = sizeof attention,
      .flags = CUBINET_ATTENTION_CAUSAL,
      .dtype = CUBINET_FP16,
      .batch = SEATS,
      .q_heads = Q_HEADS,
      .kv_heads = KV_HEADS,
      .head_dim = HEAD_DIM,
      .max_q_len = CHUNK,
      .q_count = MOST_TOKENS,
      .q_offsets = on_device->offsets,
      .max_kv_len = MOST_PAGES * PAGE_SIZE,
      .kv_lens = on_device->lengths,
      .page_size = PAGE_SIZE,
      .page_count = POOL_PAGES,
      .q = on_device->qkv,
      .q_token_stride = stride,
      .q_head_stride = HEAD_DIM,
      .out = device_memory(sizeof(uint16_t[MOST_TOKENS][Q_HEADS][HEAD_DIM])),
      .k = {.data = device_memory(pool_bytes), .page_table = on_device->page_table[0]},
      .v.data = device_memory(pool_bytes)};
  size_t bytes = 0;
  require(cubinet->attention_workspace(&attention, NULL, &bytes));
  attention.workspace = device_memory(bytes);
  attention.workspace_bytes = bytes;
  const cubinet_cache_write_args write = {
      .size = sizeof write,
      .dtype = CUBINET_FP16,
      .batch = SEATS,
      .kv_heads = KV_HEADS,
      .head_dim = HEAD_DIM,
      .q_count = MOST_TOKENS,
      .q_offsets = attention.q_offsets,
      .max_kv_len = attention.max_kv_len,
      .kv_lens = attention.kv_lens,
      .page_size = PAGE_SIZE,
      .page_count = POOL_PAGES,
      .k = attention.k,
      .v = attention.v,
      .new_k = {on_device->qkv[0][Q_HEADS], stride, HEAD_DIM},
      .new_v = {on_device->qkv[0][Q_HEADS + KV_HEADS], stride, HEAD_DIM}};
  return (Layer){write, attention};
}

static void run_layer(const Layer *layer, void *stream) {
  require(cubinet->cache_write(&layer->write, stream));
  require(cubinet->attention(&layer->attention, stream));
}

/* One token for each seat, in the seats' order. */
static void *capture_decode(Layer layer, void *stream) {
  layer.write.q_offsets = layer.attention.q_offsets = NULL;
  layer.write.q_count = layer.attention.q_count = SEATS;
  layer.attention.max_q_len = 1;
  begin_capture(stream);
  run_layer(&layer, stream);
  return end_capture(stream);
}

/* A request joins only if the pool can hold it to its end. Returns the next one's id. */
static int admit(int id) {
  for (int seat = 0; seat < SEATS && id <= REQUESTS; ++seat) {
    const int prompt = 5 + id * 53 % 140;
    const Request request = {id, prompt, prompt + 6 + id * 7 % 20};
    if (seats[seat].id != 0 || reserved_pages + pages_for(request.total) > POOL_PAGES)
      continue;
    reserved_pages += pages_for(request.total);
    seats[seat] = request;
    ++id;
  }
  return id;
}

static void add_token(int seat, int row) {
  Request *request = &seats[seat];
  const int position = step.lengths[seat]++;
  if (position % PAGE_SIZE == 0)
    step.page_table[seat][request->pages++] = free_pages[--free_count];
  for (int head = 0; head < HEADS; ++head)
    for (int channel = 0; channel < HEAD_DIM; ++channel)
      step.qkv[row][head][channel] = activation(request->id, position, head, channel);
}

/* Returns whether the step only decodes; an empty seat then keeps its row. */
static bool plan_step(void) {
  bool only_decodes = true;
  for (int seat = 0; seat < SEATS; ++seat)
    only_decodes &= step.lengths[seat] >= seats[seat].prompt;
  for (int seat = 0, budget = CHUNK; seat < SEATS; ++seat) {
    const int unread = seats[seat].prompt - step.lengths[seat];
    const int count = unread <= 0 ? seats[seat].id != 0 : unread < budget ? unread : budget;
    budget -= unread > 0 ? count : 0;
    for (int i = 0; i < count; ++i)
      add_token(seat, step.offsets[seat] + i);
    step.offsets[seat + 1] = step.offsets[seat] + (only_decodes ? 1 : count);
  }
  return only_decodes;
}

/* Of the last head of a request's last token, against fp64. */
static double error_of(const uint16_t *out, int id, int length) {
  double sums[HEAD_DIM] = {0}, total = 0, difference = 0, norm = 0;
  for (int key = 0; key < length; ++key) {
    double score = 0;
    for (int d = 0; d < HEAD_DIM; ++d)
      score += from_fp16(activation(id, length - 1, Q_HEADS - 1, d)) *
               from_fp16(activation(id, key, Q_HEADS + KV_HEADS - 1, d));
    const double weight = exp(score / sqrt(HEAD_DIM));
    total += weight;
    for (int d = 0; d < HEAD_DIM; ++d)
      sums[d] += weight * from_fp16(activation(id, key, HEADS - 1, d));
  }
  for (int d = 0; d < HEAD_DIM; ++d) {
    difference += pow(from_fp16(out[d]) - sums[d] / total, 2);
    norm += pow(sums[d] / total, 2);
  }
  return sqrt(difference / norm);
}

static void retire(int seat) {
  Request *request = &seats[seat];
  printf("request %d leaves: a prompt of %d tokens, and %d more\n", request->id, request->prompt,
         request->total - request->prompt);
  while (request->pages > 0)
    free_pages[free_count++] = step.page_table[seat][--request->pages];
  reserved_pages -= pages_for(request->total);
  step.lengths[seat] = 0;
  *request = (Request){0};
}

static void finish_step(const Layer *layer) {
  static uint16_t out[MOST_TOKENS][Q_HEADS][HEAD_DIM];
  from_device(out, layer->attention.out, sizeof out);
  for (int seat = 0; seat < SEATS; ++seat) {
    const int last = step.offsets[seat + 1] - 1;
    if (seats[seat].id == 0 || last < step.offsets[seat])
      continue;
    if (!(error_of(out[last][Q_HEADS - 1], seats[seat].id, step.lengths[seat]) <= 1e-3))
      fail("a result is wrong");
    if (step.lengths[seat] == seats[seat].total)
      retire(seat);
  }
}

int main(int argc, char **argv) {
  start_runtime();
  open_cubinet(argc > 1 ? argv[1] : "libcubinet.so");
  void *stream = create_stream();
  /* Before the pool takes the memory that is left, and before the capture. */
  require(cubinet->preload("attention_*_fp16_kvfp16_d128*", stream));
  require(cubinet->preload("cache_write_fp16_*", stream));

  Step *on_device = device_memory(sizeof step);
  const Layer layer = describe_layer(on_device);
  void *decode = capture_decode(layer, stream);
  for (; free_count < POOL_PAGES; ++free_count)
    free_pages[free_count] = free_count;

  int steps = 0, replays = 0;
  for (int next = admit(1); reserved_pages > 0; next = admit(next), ++steps) {
    const bool only_decodes = plan_step();
    copy_to_device(on_device, &step, sizeof step);
    if (only_decodes)
      replay(decode, stream);
    else
      run_layer(&layer, stream);
    replays += only_decodes;
    finish_step(&layer);
  }
  printf("%d steps on %s, %d of them from the graph; every step's results were right\n", steps,
         runtime.device_name, replays);
  destroy_graph(decode);
  require(cubinet->shutdown());
  return 0;
}

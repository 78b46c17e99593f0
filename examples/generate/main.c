/* cubinet-generate: a whole model, with nothing but the NVIDIA driver and libcubinet.so.
 *
 * This file is the scheduler of a continuous batch. A request joins as soon as there is a place and
 * the KV cache has pages for all of it. A step that has part of a prompt is launched call by call.
 * All others replay a CUDA graph, of which there is one for each padded size of the batch and each
 * of the steps that are queued ahead.
 *
 *   cc -D_GNU_SOURCE -Iinclude examples/generate/main.c -ljansson -lm -ldl */
#include "options.h"
#include "rope.h"

static struct {
  Request *running[MOST_REQUESTS]; /* by their rows of the page table, and of a step */
  int running_count;
  int admitted;
  int32_t *free_pages;
  int free_page_count;
  void *graphs[MOST_REQUESTS + 1][STEPS_AHEAD];
  FILE *logits;
} server;

static struct {
  double first_token, decoding; /* in seconds */
  long long new_tokens, decode_steps;
  int decode_batch; /* the largest so far; only its steps count */
} totals;

static int pages_of(const Request *request) {
  return divided_up(request->prompt_length + options.max_tokens, PAGE_SIZE);
}

/* Rows have no gaps, so that attention needs no table of them and takes its shortest path. */
static void place(Request *request, int row) {
  server.running[row] = request;
  copy_to_device(model.page_table + (size_t)row * (size_t)model.table_width, request->pages,
                 sizeof(int32_t) * (size_t)pages_of(request));
}

static void admit_requests(void) {
  for (; server.running_count < model.table_rows && server.admitted < request_count;
       ++server.admitted) {
    Request *next = &requests[server.admitted];
    const size_t bytes = sizeof(int32_t) * (size_t)pages_of(next);
    if (pages_of(next) > server.free_page_count)
      return;
    server.free_page_count -= pages_of(next);
    next->pages = memcpy(host_memory(bytes), server.free_pages + server.free_page_count, bytes);
    place(next, server.running_count++);
  }
}

/* The last request moves into the row of one that is done. */
static void retire_requests(void) {
  for (int row = server.running_count - 1; row >= 0; --row) {
    Request *request = server.running[row];
    if (!request->is_done)
      continue;
    for (int i = 0; i < pages_of(request); ++i)
      server.free_pages[server.free_page_count++] = request->pages[i];
    free(request->pages);
    if (row < --server.running_count)
      place(server.running[server.running_count], row);
  }
}

static void add_to_step(Step *step, Shape *shape, Request *request, int tokens) {
  const int i = shape->requests++;
  memcpy(step->tokens + shape->tokens, request->tokens + request->cached,
         sizeof(int32_t) * (size_t)tokens);
  step->q_offsets[i + 1] = shape->tokens += tokens;
  step->last_tokens[i] = shape->tokens - 1;
  step->kv_lens[i] = request->cached += tokens;
  step->seeds[i] = options.seed << 32 | (uint64_t)(request - requests);
  step->temperatures[i] = options.temperature;
  step->top_k[i] = options.top_k;
  step->top_p[i] = options.top_p;
  step->min_p[i] = options.min_p;
  shape->max_q_len = tokens > shape->max_q_len ? tokens : shape->max_q_len;
  shape->max_kv_len = request->cached > shape->max_kv_len ? request->cached : shape->max_kv_len;
  shape->is_ragged |= tokens > 1;
}

/* Every request gets a token, and prompts share what is left of the step. */
static Shape plan_step(Step *step) {
  Shape shape = {0};
  int spare = options.step_tokens - server.running_count;
  for (int row = 0; row < server.running_count; ++row) {
    Request *request = server.running[row];
    const int wanted = request->length - request->cached - 1,
              more = wanted < spare ? wanted : spare;
    spare -= more;
    add_to_step(step, &shape, request, 1 + more);
  }
  return shape;
}

static void *graph_of_decode(int count, int ahead) {
  int padded = 1;
  while (padded < count)
    padded += padded < 8 ? padded : 8;
  padded = padded < model.table_rows ? padded : model.table_rows;
  if (server.graphs[padded][ahead] == NULL) {
    model.step = model.steps + ahead;
    begin_capture(model.stream);
    queue_step((Shape){padded, padded, 1, model.longest, false});
    server.graphs[padded][ahead] = end_capture(model.stream);
  }
  return server.graphs[padded][ahead];
}

static void write_logits(const Request *request, int row) {
  const size_t count = (size_t)config.vocabulary, bytes = count * sizeof(float);
  const long place =
      (request - requests) * options.max_tokens + request->length - request->prompt_length;
  float *floats = host_memory(bytes);
  from_device(floats, model.logits + (size_t)row * count, bytes);
  if (fseek(server.logits, place * (long)bytes, SEEK_SET) != 0 ||
      fwrite(floats, sizeof(float), count, server.logits) != count || fflush(server.logits) != 0)
    fail("%s: %s", options.logits, strerror(errno));
  free(floats);
}

static void count_decode_steps(int batch, int count, double duration) {
  if (batch > totals.decode_batch) {
    totals.decode_batch = batch;
    totals.decoding = 0;
    totals.decode_steps = 0;
  }
  totals.decoding += batch == totals.decode_batch ? duration : 0;
  totals.decode_steps += batch == totals.decode_batch ? count : 0;
}

/* How many steps the same requests can take. One that ends its text sooner wastes the rest. */
static int count_steps(Shape shape) {
  int count = shape.is_ragged || server.logits != NULL ? 1 : STEPS_AHEAD;
  for (int i = 0; i < shape.requests; ++i) {
    const Request *request = server.running[i];
    const int left = request->cached < request->length
                         ? 1
                         : request->prompt_length + options.max_tokens - request->length;
    count = left < count ? left : count;
  }
  return count;
}

static void take_tokens(const Step *step, Shape shape) {
  for (int i = 0; i < shape.requests; ++i) {
    Request *request = server.running[i];
    const int32_t token = step[1].tokens[i];
    if (request->is_done || step->kv_lens[i] < request->length)
      continue;
    if (server.logits != NULL)
      write_logits(request, i);
    request->cached = request->length;
    request->tokens[request->length++] = token;
    totals.first_token = totals.new_tokens++ == 0 ? seconds() : totals.first_token;
    request->is_done = request->length == request->prompt_length + options.max_tokens ||
                       (!options.ignores_end && ends_text(token));
  }
}

static void run_steps(void) {
  Step steps[STEPS_AHEAD + 1] = {0};
  const Shape shape = plan_step(steps);
  const int count = count_steps(shape);
  for (int ahead = 1; ahead < count; ++ahead) {
    steps[ahead] = steps[0];
    for (int i = 0; i < shape.requests; ++i)
      steps[ahead].kv_lens[i] += ahead;
  }
  void *graphs[STEPS_AHEAD] = {0};
  for (int ahead = 0; ahead < count && !shape.is_ragged; ++ahead)
    graphs[ahead] = graph_of_decode(shape.requests, ahead);
  const double start = seconds();
  copy_to_device(model.step = model.steps, steps, sizeof(Step) * (size_t)count);
  if (shape.is_ragged)
    queue_step(shape);
  for (int ahead = 0; ahead < count && !shape.is_ragged; ++ahead)
    replay(graphs[ahead], model.stream);
  from_device(steps + 1, model.steps + 1, sizeof(Step) * (size_t)count);
  if (!shape.is_ragged)
    count_decode_steps(shape.requests, count, seconds() - start);
  for (int ahead = 0; ahead < count; ++ahead)
    take_tokens(steps + ahead, shape);
}

static void prepare_to_serve(void) {
  const int most = options.batch < options.step_tokens ? options.batch : options.step_tokens;
  const int batch = request_count < most ? request_count : most;
  const int64_t limits[] = {(int64_t)batch * divided_up(model.longest, PAGE_SIZE),
                            options.cache_tokens / PAGE_SIZE};
  int64_t pages = 0;
  for (int i = 0; i < request_count; ++i)
    pages += pages_of(&requests[i]);
  for (int i = 0; i < 2; ++i)
    pages = limits[i] < pages ? limits[i] : pages;
  require(cubinet->preload(NULL, NULL));
  allocate_buffers(batch, options.step_tokens, pages);
  server.free_pages = host_memory(sizeof(int32_t) * (size_t)model.page_count);
  for (; server.free_page_count < model.page_count; ++server.free_page_count)
    server.free_pages[server.free_page_count] = server.free_page_count;
}

static void print_tokens(void) {
  for (const Request *request = requests; request < requests + request_count; ++request)
    for (int i = request->prompt_length; i < request->length; ++i)
      printf("%d%c", request->tokens[i], i + 1 < request->length ? ' ' : '\n');
  if (fflush(stdout) != 0)
    fail("standard output: %s", strerror(errno));
}

int main(int argc, char **argv) {
  const double start = seconds();
  parse_options(argc, argv);
  read_config(argv[optind]);
  read_prompts(argv + optind + 1, argc - optind - 1);
  for (int i = 0; i < request_count; ++i)
    if (requests[i].length + options.max_tokens > model.longest)
      model.longest = requests[i].length + options.max_tokens;
  float *rope_table = make_rope_table(model.longest);
  if (!options.has_random_weights)
    open_tensors();
  if (options.logits != NULL && (server.logits = fopen(options.logits, "wb")) == NULL)
    fail("%s: %s", options.logits, strerror(errno));

  open_cubinet(options.library);
  start_runtime();
  model.rope_table =
      to_device(rope_table, sizeof(float) * (size_t)model.longest * (size_t)config.head_dim);
  free(rope_table);
  const double before_weights = seconds();
  load_weights();
  const double loading = seconds() - before_weights;
  prepare_to_serve();

  const double ready = seconds();
  while (server.admitted < request_count || server.running_count > 0) {
    admit_requests();
    run_steps();
    retire_requests();
  }
  const double serving = seconds() - ready;
  print_tokens();
  fprintf(stderr, "%lld new tokens in %.3f s on %s: %.1f tokens a second\n", totals.new_tokens,
          serving, runtime.device_name, (double)totals.new_tokens / serving);
  fprintf(stderr, "the first came after %.3f s, and %.3f s more for the weights\n",
          totals.first_token - start - loading, loading);
  if (totals.decode_steps > 0)
    fprintf(stderr, "a decode step of %d took %.3f ms\n", totals.decode_batch,
            1e3 * totals.decoding / (double)totals.decode_steps);
  return 0;
}

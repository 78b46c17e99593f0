/* One paged decode step, as a serving runtime would do it: dlopen the library, match, launch.
 *
 *   cc -Iinclude examples/decode_step.c -ldl -lm -o decode_step
 *   ./decode_step build/lib/libcubinet.so
 *
 * A runtime brings its own device memory and stream. Here tiny_runtime.h stands in for it. */
#include <math.h>

#include "open_cubinet.h"

/* Llama 3.1 8B. */
enum { Q_HEADS = 32, KV_HEADS = 8, HEAD_DIM = 128, PAGE_SIZE = 16 };
enum { TOKEN_ELEMENTS = KV_HEADS * HEAD_DIM, QUERY_ELEMENTS = Q_HEADS * HEAD_DIM };

typedef struct Batch {
  int requests, tokens, pages_per_request;
  size_t cache_bytes, q_bytes;
  uint16_t *q, *k, *v, *out; /* bf16 */
  int32_t *page_table, *lengths;
} Batch;

static double from_bf16(uint16_t code) {
  const union {
    uint32_t bits;
    float value;
  } number = {(uint32_t)code << 16};
  return number.value;
}

/* Magnitudes from 1/4 to 4, with either sign. */
static uint16_t *random_bf16(size_t bytes) {
  static uint64_t state = 1;
  uint16_t *codes = host_memory(bytes);
  for (size_t i = 0; i < bytes / 2; ++i) {
    state = state * 6364136223846793005ULL + 1;
    codes[i] = (uint16_t)((state >> 48 & 0x8000) + 0x3e80 + (state >> 40 & 0x1ff));
  }
  return codes;
}

static Batch make_batch(int requests, int tokens) {
  Batch batch = {requests, tokens, (tokens + PAGE_SIZE - 1) / PAGE_SIZE};
  const size_t pages = (size_t)requests * (size_t)batch.pages_per_request;
  batch.cache_bytes = pages * PAGE_SIZE * TOKEN_ELEMENTS * 2;
  batch.q_bytes = (size_t)requests * QUERY_ELEMENTS * 2;
  batch.q = random_bf16(batch.q_bytes);
  batch.k = random_bf16(batch.cache_bytes);
  batch.v = random_bf16(batch.cache_bytes);
  batch.out = host_memory(batch.q_bytes);
  batch.page_table = host_memory(pages * sizeof(int32_t));
  for (size_t i = 0; i < pages; ++i)
    batch.page_table[i] = (int32_t)(i * 1000003 % pages); /* scattered over the pool */
  batch.lengths = host_memory((size_t)requests * sizeof(int32_t));
  for (int i = 0; i < requests; ++i)
    batch.lengths[i] = tokens;
  return batch;
}

/* Strides left at zero mean [pages][PAGE_SIZE][KV_HEADS][HEAD_DIM] and packed rows. */
static cubinet_attention_args describe(const Batch *batch) {
  const int pages = batch->requests * batch->pages_per_request;
  return (cubinet_attention_args){
      .size = sizeof(cubinet_attention_args),
      .dtype = CUBINET_BF16,
      .batch = batch->requests,
      .q_heads = Q_HEADS,
      .kv_heads = KV_HEADS,
      .head_dim = HEAD_DIM,
      .max_kv_len = batch->tokens,
      .page_size = PAGE_SIZE,
      .page_count = pages,
      .q = to_device(batch->q, batch->q_bytes),
      .out = to_device(batch->out, batch->q_bytes),
      .k.data = to_device(batch->k, batch->cache_bytes),
      .v.data = to_device(batch->v, batch->cache_bytes),
      .k.page_table = to_device(batch->page_table, (size_t)pages * sizeof(int32_t)),
      .kv_lens = to_device(batch->lengths, (size_t)batch->requests * sizeof(int32_t)),
  };
}

/* The relative L2 error of one row of the output, against fp64. */
static double row_error(const Batch *batch, int request, int head) {
  const size_t row = (size_t)(request * Q_HEADS + head) * HEAD_DIM;
  double sums[HEAD_DIM] = {0}, total = 0, difference = 0, norm = 0;
  for (int token = 0; token < batch->tokens; ++token) {
    const int page = batch->page_table[request * batch->pages_per_request + token / PAGE_SIZE];
    const size_t at = (size_t)(page * PAGE_SIZE + token % PAGE_SIZE) * TOKEN_ELEMENTS +
                      (size_t)(head / (Q_HEADS / KV_HEADS)) * HEAD_DIM;
    double score = 0;
    for (size_t d = 0; d < HEAD_DIM; ++d)
      score += from_bf16(batch->q[row + d]) * from_bf16(batch->k[at + d]);
    const double weight = exp(score / sqrt(HEAD_DIM));
    total += weight;
    for (size_t d = 0; d < HEAD_DIM; ++d)
      sums[d] += weight * from_bf16(batch->v[at + d]);
  }
  for (size_t d = 0; d < HEAD_DIM; ++d) {
    difference += pow(from_bf16(batch->out[row + d]) - sums[d] / total, 2);
    norm += pow(sums[d] / total, 2);
  }
  return sqrt(difference / norm);
}

static void check_result(const Batch *batch) {
  double worst = 0;
  for (int request = 0; request < batch->requests; ++request) {
    const double error = row_error(batch, request, request * 5 % Q_HEADS);
    if (!(error <= 5e-3))
      fail("the result is wrong");
    worst = fmax(worst, error);
  }
  printf("result     correct: error %.1e against fp64, on a row of each request\n", worst);
}

static void print_speed(const cubinet_attention_args *args, const Batch *batch) {
  enum { CALLS = 100 };
  const double start = seconds();
  for (int i = 0; i < CALLS; ++i)
    require(cubinet->attention(args, NULL));
  synchronise();
  const double each = (seconds() - start) / CALLS;
  printf("bandwidth  %.0f GB/s: %.1f us for %zu MB of cache\n",
         2e-9 * (double)batch->cache_bytes / each, 1e6 * each, 2 * batch->cache_bytes / 1000000);
}

int main(int argc, char **argv) {
  start_runtime();
  static Batch batch;
  batch = runtime.is_simulated ? make_batch(4, 300) : make_batch(32, 4096);
  cubinet_attention_args args = describe(&batch);

  double start = seconds();
  open_cubinet(argc > 1 ? argv[1] : "libcubinet.so");
  cubinet_plan plan = {.size = sizeof plan};
  require(cubinet->attention_match(&args, NULL, &plan));
  double startup = seconds() - start;
  args.workspace = device_memory(plan.workspace_bytes);
  args.workspace_bytes = plan.workspace_bytes;

  start = seconds();
  require(cubinet->attention(&args, NULL));
  synchronise();
  startup += seconds() - start;
  from_device(batch.out, args.out, batch.q_bytes);

  cubinet_kernel kernel = {.size = sizeof kernel};
  require(cubinet->kernel_query(plan.launches[plan.main_launch].kernel, &kernel));
  printf("device     %s\n", runtime.device_name);
  printf("request    bf16, %d/%d heads of %d, pages of %d, %d x %d tokens\n", Q_HEADS, KV_HEADS,
         HEAD_DIM, PAGE_SIZE, batch.requests, batch.tokens);
  printf("kernel     %s\n", kernel.name);
  check_result(&batch);
  if (runtime.is_simulated) {
    printf("This was a simulation: the kernel's source ran on the CPU, not on a GPU.\n");
  } else {
    printf("start-up   %.2f ms from dlopen to the first finished call\n", 1e3 * startup);
    print_speed(&args, &batch);
  }
  require(cubinet->shutdown());
  return 0;
}

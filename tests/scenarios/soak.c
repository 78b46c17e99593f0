/* cubinet-soak: eight threads make random calls, each on its own stream. Every case is first held
 * to the reference; sampled calls must then give the same bits, and memory must not grow. */
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check/cache_write/case.h"
#include "check/experts/moe_case.h"
#include "check/quantize/case.h"
#include "scenarios/scenario.h"

enum { THREADS = 8, MOST_BATCH = 24 };

typedef enum Kind { DECODE, APPEND, LATENT, WRITE, GEMM, QUANTIZE, MOE, KINDS } Kind;

typedef struct Extent {
  int jobs;   /* of a thread */
  int calls;  /* of a thread, after a tenth as many to warm up */
  int period; /* one call in so many is checked */
  int batch, keys, tokens, channels;
} Extent;

static const Extent on_gpu = {4 * KINDS, 15000, 100, MOST_BATCH, 1500, 150, 2000},
                    simulated = {KINDS, 150, 4, 2, 70, 20, 200};
static Extent extent;

typedef struct Job {
  Kind kind;
  int lengths[MOST_BATCH], queries[MOST_BATCH];
  union {
    AttentionCase attention;
    WriteCase write;
    GemmCase gemm;
    QuantizeCase quantize;
    MoeCase moe;
  };
  const Buffer *output;
  unsigned char *bits; /* the right ones, then room for as many */
} Job;

typedef struct Worker {
  pthread_t thread;
  DriverStream stream;
  Random random;
  Job *jobs;
  int calls, checked;
  Verdict verdict;
} Worker;

static int up_to(int most) {
  return 1 + random_below(&draws, most);
}

static cubinet_dtype any_16_bits(void) {
  return one_in(&draws, 2) ? CUBINET_FP16 : CUBINET_BF16;
}

static AttentionSpec draw_layer(Job *job) {
  static const int page_sizes[] = {0, 1, 16, 24, 64};
  const cubinet_dtype dtype = any_16_bits();
  const cubinet_dtype caches[] = {dtype, CUBINET_E4M3, dtype, CUBINET_INT8, CUBINET_INT4};
  AttentionSpec spec = {.dtype = dtype, .lengths = job->lengths, .latent = job->kind == LATENT};
  spec.kv_dtype = caches[random_below(&draws, spec.latent ? 2 : COUNT(caches))];
  spec.head_dim = spec.latent ? 576 : 32 * up_to(8);
  spec.head_dim_v = spec.latent ? 512 : 0;
  spec.kv_heads = spec.latent ? 1 : up_to(2);
  spec.q_per_kv = up_to(spec.latent ? 5 * extent.batch : 8);
  spec.page_size = page_sizes[random_below(&draws, COUNT(page_sizes))];
  spec.batch = up_to(extent.batch);
  spec.causal = job->kind == APPEND;
  spec.queries = job->kind == APPEND || job->kind == WRITE ? job->queries : NULL;
  for (int i = 0; i < spec.batch; ++i) {
    job->queries[i] = i == 0 ? up_to(extent.tokens) : up_to(3);
    job->lengths[i] = job->queries[i] + random_below(&draws, extent.keys);
  }
  return spec;
}

static GemmSpec draw_gemm(void) {
  static const cubinet_dtype weights[] = {
      CUBINET_INT4, CUBINET_INT8, CUBINET_E4M3, CUBINET_NVFP4, CUBINET_MXFP4, CUBINET_MXFP8, 0};
  GemmSpec spec = {.dtype = any_16_bits()};
  spec.w_dtype = weights[random_below(&draws, COUNT(weights))];
  spec.w_dtype = spec.w_dtype != 0 ? spec.w_dtype : spec.dtype;
  spec.x_dtype = spec.w_dtype == CUBINET_E4M3 ? CUBINET_E4M3 : 0;
  if (spec.w_dtype == CUBINET_INT8 && one_in(&draws, 2)) {
    spec.x_dtype = CUBINET_INT8;
    spec.w_scales = spec.x_scales = OF_ROWS;
  }
  spec.group_size = spec.w_dtype == CUBINET_INT4 ? 128 : 0;
  spec.m = up_to(one_in(&draws, 2) ? 4 : extent.tokens);
  spec.n = 64 + up_to(extent.channels);
  spec.k = 16 * up_to(extent.channels / 8);
  return spec;
}

static cubinet_quantize_args draw_quantize(void) {
  cubinet_quantize_args args = {
      .size = sizeof args, .dtype = any_16_bits(), .out_dtype = CUBINET_E4M3};
  args.m = up_to(extent.tokens);
  args.x_stride = args.out_stride = args.k = 16 * up_to(extent.channels / 8);
  args.scales = (cubinet_block_scales){NULL, 1, args.m};
  return args;
}

static MoeSpec draw_mixture(void) {
  MoeSpec spec = {.weights.dtype = any_16_bits(), .kinds = 2, .is_gated = true};
  spec.weights.w_dtype = one_in(&draws, 2) ? spec.weights.dtype : CUBINET_MXFP4;
  spec.weights.n = 64 + 8 * up_to(extent.channels / 32);
  spec.weights.k = 64 + 8 * up_to(extent.channels / 32);
  spec.args.m = up_to(extent.tokens);
  spec.args.experts = 1 + up_to(extent.batch);
  spec.args.top_k = 2;
  spec.args.activation = CUBINET_ACTIVATION_SILU;
  return spec;
}

static cubinet_status launch(const Job *job, DriverStream stream) {
  return job->kind == WRITE      ? cubinet_cache_write(&job->write.args, stream)
         : job->kind == GEMM     ? cubinet_gemm(&job->gemm.args, stream)
         : job->kind == MOE      ? cubinet_moe(&job->moe.args, stream)
         : job->kind == QUANTIZE ? cubinet_quantize(&job->quantize.args, stream)
                                 : cubinet_attention(&job->attention.args, stream);
}

static void create_job(Job *job, Kind kind) {
  job->kind = kind;
  if (kind == WRITE) {
    const WriteSpec spec = {draw_layer(job), .rope_dim = 32, .neox = true};
    EXPECT(create_write_case(&job->write, &spec, &draws, verdict));
    EXPECT(launch_write_case(&job->write, verdict) && verify_write_case(&job->write, verdict));
    job->output = &job->write.layer.q;
  } else if (kind == GEMM) {
    const GemmSpec spec = draw_gemm();
    EXPECT(create_gemm_case(&job->gemm, &spec, &draws, verdict));
    launch_gemm_case(&job->gemm, verdict);
    verify_gemm_case(&job->gemm, verdict);
    job->output = &job->gemm.y;
  } else if (kind == MOE) {
    const MoeSpec spec = draw_mixture();
    EXPECT(create_moe_case(&job->moe, &spec, &draws, verdict));
    queue_moe(&job->moe.args, verdict);
    verify_moe_case(&job->moe, 3, verdict);
    job->output = &job->moe.out;
  } else if (kind == QUANTIZE) {
    const cubinet_quantize_args args = draw_quantize();
    create_quantize_case(&job->quantize, &args, 0, &draws);
    launch_quantize_case(&job->quantize, verdict);
    verify_quantize_case(&job->quantize, 1, verdict);
    job->output = &job->quantize.out;
  } else {
    job->attention = make_case(draw_layer(job));
    EXPECT(launch_attention_case(&job->attention, verdict) &&
           verify_attention_case(&job->attention, 3, verdict));
    job->output = &job->attention.out;
  }
  EXPECT(verdict->outcome == PASSED);
  job->bits = allocate(2, job->output->bytes);
  GPU_CALL(cuMemcpyDtoH_v2, job->bits, job->output->device, job->output->bytes);
}

/* The fill and the copy are on the default stream, with which the worker's is ordered. */
static void *make_calls(void *argument) {
  Worker *worker = argument;
  GPU_CALL(cuCtxSetCurrent, gpu.context);
  for (int i = 0; i < worker->calls && worker->verdict.outcome == PASSED; ++i) {
    const int index = random_below(&worker->random, extent.jobs);
    const Job *job = &worker->jobs[index];
    const size_t bytes = job->output->bytes;
    const bool is_checked = one_in(&worker->random, extent.period);
    if (is_checked)
      fill_device(job->output, POISON);
    if (launch(job, worker->stream) != CUBINET_OK)
      fail(&worker->verdict, "%s", cubinet_last_error());
    if (!is_checked)
      continue;
    GPU_CALL(cuMemcpyDtoH_v2, job->bits + bytes, job->output->device, bytes);
    if (memcmp(job->bits, job->bits + bytes, bytes) != 0 || !guards_are_intact(job->output))
      fail(&worker->verdict, "job %d gave other bits", index);
    ++worker->checked;
  }
  GPU_CALL(cuStreamSynchronize, worker->stream);
  return NULL;
}

typedef struct Usage {
  long host, device;
} Usage;

/* Measures after the threads have ended, since the blocks that one has cached count as in use. */
static Usage run_round(Worker workers[THREADS], int calls) {
  for (Worker *worker = workers; worker < workers + THREADS; ++worker) {
    worker->calls = calls;
    worker->checked = 0;
    EXPECT(pthread_create(&worker->thread, NULL, make_calls, worker) == 0);
  }
  for (int i = 0; i < THREADS; ++i)
    EXPECT(pthread_join(workers[i].thread, NULL) == 0);
  size_t available = 0, total = 0;
  GPU_CALL(cuMemGetInfo_v2, &available, &total);
#if __GLIBC_PREREQ(2, 33)
  const struct mallinfo2 heap = mallinfo2();
#else
  const struct mallinfo heap = mallinfo();
#endif
  return (Usage){(long)heap.uordblks + (long)heap.hblkhd, (long)(total - available)};
}

SCENARIO("soak", soak, OPEN_GPU) {
  static Worker workers[THREADS];
  extent = gpu.sim != NULL ? simulated : on_gpu;
  EXPECT(mallopt(M_ARENA_MAX, 1) == 1); /* an arena for a thread would count as growth */
  for (Worker *worker = workers; worker < workers + THREADS; ++worker) {
    GPU_CALL(cuStreamCreate, &worker->stream, 0);
    worker->random.state = random_bits(&draws);
    worker->jobs = allocate((size_t)extent.jobs, sizeof(Job));
    for (int i = 0; i < extent.jobs; ++i)
      create_job(&worker->jobs[i], (Kind)(i % KINDS));
  }
  const Usage warm = run_round(workers, extent.calls / 10);
  const Usage last = run_round(workers, extent.calls);
  int checked = 0;
  for (int i = 0; i < THREADS; ++i) {
    EXPECT(workers[i].verdict.outcome == PASSED ||
           fail(verdict, "thread %d: %s", i, workers[i].verdict.reason));
    checked += workers[i].checked;
  }
  const long calls = (long)THREADS * extent.calls;
  printf("%ld calls, %d checked; the heap grew by %ld bytes, and device memory by %ld\n", calls,
         checked, last.host - warm.host, last.device - warm.device);
  /* The driver and libc share the heap. A leak is 32 bytes in a seventh of the calls, or more. */
  EXPECT(checked > 0 && last.host - warm.host < 4 * calls && last.device <= warm.device);
}

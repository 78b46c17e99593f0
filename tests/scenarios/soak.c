/* cubinet-soak: eight threads make random calls of every operator, each on its own stream. Sampled
 * calls must give the bits of a quiet run, which is held to the reference, and memory must not
 * grow.
 *
 * Some calls are drawn for the soak. The others are borrowed from cubinet-check's checks: each
 * check waits in its call while the next starts, and the soak runs inside the last. */
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "check/operator.h"
#include "scenarios/scenario.h"
#include "scenarios/soak_cases.h"

enum { THREADS = 8, MOST_JOBS = 64 };

typedef struct Extent {
  int draws;   /* of each kind, for a thread */
  int borrows; /* of each operator, over all threads */
  int calls;   /* of a thread, after a tenth as many to warm up */
  int period;  /* one call in so many is checked */
} Extent;

static const Extent on_gpu = {4, 4, 15000, 100}, simulated = {1, 1, 60, 3};
static Extent extent;

typedef struct Job {
  Call call;
  unsigned char *bits[MOST_OUTPUTS]; /* as they were before, the right ones, and room for more */
} Job;

typedef struct Worker {
  pthread_t thread;
  Random random;
  Job jobs[MOST_JOBS];
  int job_count, calls, checked;
  Verdict verdict;
} Worker;

static Worker workers[THREADS];

typedef enum Step { SAVE_BEFORE, SAVE_RIGHT, COMPARE, RESTORE } Step;

/* Copies are on the default stream, with which the threads' are ordered. False if bits differ. */
static bool handle_outputs(const Job *job, Step step) {
  bool are_right = true;
  for (int i = 0; i < MOST_OUTPUTS; ++i) {
    const Buffer *output = job->call.outputs[i];
    if (output == NULL || output->bytes == 0)
      continue;
    if (step == RESTORE)
      GPU_CALL(cuMemcpyHtoD_v2, output->device, job->bits[i], output->bytes);
    else
      GPU_CALL(cuMemcpyDtoH_v2, job->bits[i] + step * output->bytes, output->device, output->bytes);
    if (step == COMPARE)
      are_right &= memcmp(job->bits[i] + SAVE_RIGHT * output->bytes,
                          job->bits[i] + COMPARE * output->bytes, output->bytes) == 0 &&
                   guards_are_intact(output);
  }
  return are_right;
}

static void add_job(Worker *worker, Call call) {
  EXPECT(worker->job_count < MOST_JOBS);
  Job *job = &worker->jobs[worker->job_count++];
  job->call = call;
  for (int i = 0; i < MOST_OUTPUTS; ++i)
    if (call.outputs[i] != NULL && call.outputs[i]->bytes > 0)
      job->bits[i] = allocate(COMPARE + 1, call.outputs[i]->bytes);
  handle_outputs(job, SAVE_BEFORE);
  call.queue(call.context, verdict);
  handle_outputs(job, SAVE_RIGHT);
}

static void *make_calls(void *argument) {
  Worker *worker = argument;
  GPU_CALL(cuCtxSetCurrent, gpu.context);
  for (int i = 0; i < worker->calls && worker->verdict.outcome == PASSED; ++i) {
    const Job *job = &worker->jobs[random_below(&worker->random, worker->job_count)];
    const bool is_checked = one_in(&worker->random, extent.period);
    if (is_checked)
      handle_outputs(job, RESTORE);
    job->call.queue(job->call.context, &worker->verdict);
    if (is_checked && !handle_outputs(job, COMPARE))
      fail(&worker->verdict, "job %td, %s, gave other bits", job - worker->jobs, job->call.name);
    worker->checked += is_checked;
  }
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  return NULL;
}

typedef struct Usage {
  long host, device;
} Usage;

/* Measures after the threads have ended, since the blocks that one has cached count as in use. */
static Usage run_round(int calls) {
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

static void run_threads(void) {
  DriverStream own = gpu.stream;
  gpu.stream = (DriverStream)2; /* CU_STREAM_PER_THREAD */
  const Usage warm = run_round(extent.calls / 10);
  const Usage last = run_round(extent.calls);
  gpu.stream = own;
  int checked = 0;
  for (const Worker *worker = workers; worker < workers + THREADS; ++worker) {
    EXPECT(worker->verdict.outcome == PASSED ||
           fail(verdict, "thread %td: %s", worker - workers, worker->verdict.reason));
    checked += worker->checked;
    for (int i = 0; i < worker->job_count; ++i)
      handle_outputs(&worker->jobs[i], RESTORE);
  }
  const long calls = (long)THREADS * extent.calls;
  printf("%ld calls, %d checked; the heap grew by %ld bytes, and device memory by %ld\n", calls,
         checked, last.host - warm.host, last.device - warm.device);
  /* The driver and libc share the heap. A leak is 32 bytes in an eighth of the calls, or more. */
  EXPECT(checked > 0 && last.host - warm.host < 4 * calls && last.device <= warm.device);
}

static int borrowed;
static void borrow_next(void);

static const char *wanted_operator(void) {
  return operators[borrowed % OPERATOR_COUNT].name;
}

/* A GEMM's check packs its weights first. */
static void borrow(const Call *call) { /* NOLINT(misc-no-recursion) */
  if (strcmp(call->name, "packing") == 0 && strcmp(wanted_operator(), "pack") != 0)
    return;
  call_observer = NULL;
  add_job(&workers[borrowed++ % THREADS], *call);
  borrow_next();
}

static void borrow_next(void) {
  if (borrowed == extent.borrows * OPERATOR_COUNT) {
    run_threads();
    return;
  }
  int index = 0;
  do
    index = random_below(&draws, cubinet_kernel_count());
  while (strcmp(kernel_at(index).op, wanted_operator()) != 0 ||
         cubinet_kernel_runs_on(index, &gpu.device) != CUBINET_OK);
  const cubinet_kernel kernel = kernel_at(index);
  Verdict own = {0};
  call_observer = borrow;
  check_of (&kernel)(index, &draws, &own);
  EXPECT(own.outcome == PASSED || fail(verdict, "%s: %s", kernel.name, own.reason));
  EXPECT(call_observer == NULL);
}

SCENARIO("soak", soak, OPEN_GPU) {
  extent = gpu.sim != NULL ? simulated : on_gpu;
  EXPECT(mallopt(M_ARENA_MAX, 1) == 1); /* an arena for a thread would count as growth */
  for (Worker *worker = workers; worker < workers + THREADS; ++worker) {
    worker->random.state = random_bits(&draws);
    for (int i = 0; i < extent.draws * KINDS; ++i) {
      const Call call = draw_call((Kind)(i % KINDS));
      fill_device(call.outputs[0], POISON);
      add_job(worker, call);
    }
  }
  borrow_next();
}

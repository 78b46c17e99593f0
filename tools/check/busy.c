#include "check/busy.h"

#include <stdio.h>

#include "check/neighbours.h"
#include "check/producer.h"

/* A round is one run of a neighbour, about 0.15 ms, with so many calls queued beside it. */
enum { ROUNDS = 2, CALLS = 6, ROUND_CYCLES = 300000 };

/* The places of the calls' flags: those beside neighbours, and then one under the producer. */
enum { UNDER_PRODUCER = NEIGHBOUR_COUNT * ROUNDS * CALLS };

bool is_busy_mode;
void (*call_observer)(const Call *call);

/* Sets *differs unless `output` holds the words of `quiet`, and puts `before` back in it. On the
 * device, so that calls follow each other while the neighbour runs. */
static const char compare_ptx[] =
    ".version 7.8\n.target sm_80\n.address_size 64\n"
    ".visible .entry compare(.param .u64 output_, .param .u64 quiet_, .param .u64 before_,\n"
    "                        .param .u64 bytes_, .param .u64 differs_) {\n"
    ".reg .pred p; .reg .b32 a, b, threads; .reg .b64 output, quiet, before, bytes, differs;\n"
    ".reg .b64 offset, stride, at;\n"
    "ld.param.u64 output, [output_]; ld.param.u64 quiet, [quiet_];\n"
    "ld.param.u64 before, [before_]; ld.param.u64 bytes, [bytes_];\n"
    "ld.param.u64 differs, [differs_];\n"
    "mov.u32 a, %ctaid.x; mov.u32 b, %tid.x; mov.u32 threads, %ntid.x;\n"
    "mad.lo.u32 a, a, threads, b; mul.wide.u32 offset, a, 4;\n"
    "mov.u32 a, %nctaid.x; shl.b32 a, a, 2; mul.wide.u32 stride, a, threads;\n"
    "again: setp.ge.u64 p, offset, bytes; @p ret;\n"
    "add.u64 at, quiet, offset; ld.global.u32 a, [at];\n"
    "add.u64 at, before, offset; ld.global.u32 threads, [at];\n"
    "add.u64 at, output, offset; ld.global.u32 b, [at]; st.global.u32 [at], threads;\n"
    "setp.ne.u32 p, a, b; @p st.global.u32 [differs], 1;\n"
    "add.u64 offset, offset, stride; bra again;\n}\n";

/* The order is that of the comparing kernel's parameters. */
typedef struct Watched {
  DriverAddress output, quiet, before;
  size_t bytes;
} Watched;

static void queue_comparison(Watched *watched, DriverAddress differs) {
  enum { THREADS = 256, BLOCKS_PER_SM = 4 };
  static DriverFunction function;
  if (function == NULL)
    function = load_ptx(compare_ptx, "compare");
  const size_t needed = watched->bytes / 4 / THREADS + 1,
               most = (size_t)gpu.device.sm_count * BLOCKS_PER_SM;
  void *arguments[] = {&watched->output, &watched->quiet, &watched->before, &watched->bytes,
                       &differs};
  GPU_CALL(cuLaunchKernel, function, (unsigned)(needed < most ? needed : most), 1, 1, THREADS, 1, 1,
           0, gpu.stream, arguments, NULL);
}

/* Returns how many outputs there are. A last, partial word reaches into the buffer's guard. */
static int record_quiet_run(const Call *call, Watched *watched, Verdict *verdict) {
  int count = 0;
  for (int i = 0; i < MOST_OUTPUTS; ++i) {
    const Buffer *buffer = call->outputs[i];
    if (buffer == NULL || buffer->bytes == 0)
      continue;
    Watched *own = &watched[count++];
    *own = (Watched){buffer->device, .bytes = (buffer->bytes + 3) / 4 * 4};
    GPU_CALL(cuMemAlloc_v2, &own->before, 2 * own->bytes);
    own->quiet = own->before + own->bytes;
    GPU_CALL(cuMemcpyDtoD_v2, own->before, own->output, own->bytes);
  }
  call->queue(call->context, verdict);
  for (const Watched *own = watched; own < watched + count; ++own) {
    GPU_CALL(cuMemcpyDtoD_v2, own->quiet, own->output, own->bytes);
    GPU_CALL(cuMemcpyDtoD_v2, own->output, own->before, own->bytes);
  }
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  return count;
}

static void report_differences(const Call *call, const Buffer *flags, Verdict *verdict) {
  char list[sizeof verdict->reason] = "";
  int used = 0;
  (void)download(flags);
  for (int neighbour = 0; neighbour < NEIGHBOUR_COUNT; ++neighbour) {
    int differing = 0;
    for (int i = 0; i < ROUNDS * CALLS; ++i)
      differing += ((const int *)flags->host)[neighbour * ROUNDS * CALLS + i] == 1;
    if (differing > 0)
      used += snprintf(list + used, sizeof list - (size_t)used, "%s %d beside %s",
                       used > 0 ? ";" : "", differing, neighbour_name(neighbour));
  }
  if (used > 0)
    fail(verdict, "%s: of %d calls, these had other bits than on a quiet GPU:%s", call->name,
         ROUNDS * CALLS, list);
  if (((const int *)flags->host)[UNDER_PRODUCER] == 1)
    fail(verdict, "%s: a dependent launch did not wait for the previous kernel", call->name);
}

static void queue_and_compare(const Call *call, Watched *watched, int count, DriverAddress differs,
                              Verdict *verdict) {
  call->queue(call->context, verdict);
  for (Watched *own = watched; own < watched + count; ++own)
    queue_comparison(own, differs);
}

bool check_when_busy(const Call *call, Verdict *verdict) {
  if (call_observer != NULL)
    call_observer(call);
  if (!is_busy_mode)
    return true;
  static Buffer flags; /* one for each call */
  if (flags.host == NULL)
    flags = create_input(sizeof(int) * (UNDER_PRODUCER + 1));
  fill_device(&flags, 0);
  Watched watched[MOST_OUTPUTS];
  const int count = record_quiet_run(call, watched, verdict);
  for (size_t round = 0; round < (size_t)NEIGHBOUR_COUNT * ROUNDS; ++round) {
    start_neighbour((int)(round / ROUNDS), ROUND_CYCLES);
    for (size_t i = 0; i < CALLS; ++i)
      queue_and_compare(call, watched, count, flags.device + sizeof(int) * (round * CALLS + i),
                        verdict);
    GPU_CALL(cuStreamSynchronize, gpu.stream);
    await_neighbours();
  }
  if (gpu.device.sm >= 90) {
    const uint32_t own_flags = *call->flags;
    *call->flags |= CUBINET_DEPENDENT_LAUNCH;
    queue_late_producer(POISON);
    queue_and_compare(call, watched, count, flags.device + sizeof(int) * UNDER_PRODUCER, verdict);
    *call->flags = own_flags;
    GPU_CALL(cuStreamSynchronize, gpu.stream);
  }
  for (const Watched *own = watched; own < watched + count; ++own)
    GPU_CALL(cuMemFree_v2, own->before);
  report_differences(call, &flags, verdict);
  return verdict->outcome != FAILED;
}

#include "check/timing.h"

#include <stdlib.h>

enum { ROTATION_BYTES = 512 << 20, MOST_COPIES = 1024, FEWEST_CALLS = 12, REPLAYS = 9 };

int copies_for(size_t bytes) {
  const size_t copies = (ROTATION_BYTES + bytes - 1) / bytes;
  return copies < 2 ? 2 : copies > MOST_COPIES ? MOST_COPIES : (int)copies;
}

static int compare_doubles(const void *a, const void *b) {
  const double first = *(const double *)a, second = *(const double *)b;
  return (first > second) - (first < second);
}

double median(double *values, size_t count) {
  qsort(values, count, sizeof *values, compare_doubles);
  return values[count / 2];
}

double time_calls(void (*queue)(void *context, int copy), void *context, int copies) {
  const int calls = (FEWEST_CALLS + copies - 1) / copies * copies;
  begin_capture();
  for (int call = 0; call < calls; ++call)
    queue(context, call % copies);
  DriverGraphExec graph = end_capture();

  /* The replay before the first event warms up, and keeps the GPU busy while the rest queue. */
  DriverEvent events[REPLAYS + 1];
  for (int i = 0; i <= REPLAYS; ++i) {
    GPU_CALL(cuEventCreate, &events[i], 0);
    GPU_CALL(cuGraphLaunch, graph, gpu.stream);
    GPU_CALL(cuEventRecord, events[i], gpu.stream);
  }
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  double times[REPLAYS];
  for (int i = 0; i < REPLAYS; ++i) {
    float milliseconds = 0;
    GPU_CALL(cuEventElapsedTime, &milliseconds, events[i], events[i + 1]);
    times[i] = 1e3 * milliseconds / calls;
  }
  for (int i = 0; i <= REPLAYS; ++i)
    GPU_CALL(cuEventDestroy_v2, events[i]);
  GPU_CALL(cuGraphExecDestroy, graph);
  return median(times, REPLAYS);
}

/* Each thread has four 16-byte loads in flight, a block's width apart, and strides over the grid.
 * The store, which noise all but never triggers, keeps the loads alive. */
#define READ(n)                                                                                    \
  "mad.lo.u64 at, width, " #n ", next; setp.lt.u64 p, at, end;"                                    \
  "mov.b64 a" #n ", 0; mov.b64 b" #n ", 0;"                                                        \
  "@p ld.global.nc.L1::no_allocate.v2.b64 {a" #n ", b" #n "}, [at];\n"
#define FOLD(n) "xor.b64 sum, sum, a" #n "; xor.b64 sum, sum, b" #n ";\n"
/* clang-format off */
static const char read_ptx[] =
    ".version 7.8\n.target sm_80\n.address_size 64\n"
    ".visible .entry read_all(.param .u64 data, .param .u64 bytes, .param .u64 sink) {\n"
    ".reg .pred p; .reg .b32 block, blocks, thread, threads;\n"
    ".reg .b64 next, end, at, width, stride, sum, a<4>, b<4>;\n"
    "mov.u32 block, %ctaid.x; mov.u32 blocks, %nctaid.x;\n"
    "mov.u32 thread, %tid.x; mov.u32 threads, %ntid.x;\n"
    "ld.param.u64 next, [data]; ld.param.u64 end, [bytes]; add.u64 end, end, next;\n"
    "mul.wide.u32 width, threads, 16; mul.lo.u32 threads, threads, 64;\n"
    "mul.wide.u32 stride, blocks, threads; mad.wide.u32 next, block, threads, next;\n"
    "mad.wide.u32 next, thread, 16, next; mov.b64 sum, 0;\n"
    "again:\n" READ(0) READ(1) READ(2) READ(3) FOLD(0) FOLD(1) FOLD(2) FOLD(3)
    "add.u64 next, next, stride; setp.lt.u64 p, next, end; @p bra again;\n"
    "setp.eq.u64 p, sum, 0x123456789abcdef; ld.param.u64 at, [sink];\n"
    "@p st.global.u64 [at], sum; ret;\n}\n";
/* clang-format on */

/* Room for `copies` buffers of noise, each at a multiple of 4 KB. */
static Buffer create_noise(size_t bytes, int copies) {
  const Buffer noise = create_repeating(((bytes - 1) / 4096 + 1) * 4096 * (size_t)copies);
  Random random = {1};
  for (size_t i = 0; i < noise.period / sizeof(uint32_t); ++i)
    ((uint32_t *)noise.host)[i] = random_bits(&random);
  upload(&noise);
  return noise;
}

typedef struct Reader {
  DriverFunction function;
  DriverAddress first;
  size_t spacing;
  size_t bytes;
  DriverAddress sink;
  unsigned blocks;
  unsigned threads;
} Reader;

static void queue_read(void *context, int copy) {
  Reader *reader = context;
  DriverAddress data = reader->first + (size_t)copy * reader->spacing;
  void *arguments[] = {&data, &reader->bytes, &reader->sink};
  GPU_CALL(cuLaunchKernel, reader->function, reader->blocks, 1, 1, reader->threads, 1, 1, 0,
           gpu.stream, arguments, NULL);
}

double time_read_floor(size_t bytes) {
  static DriverFunction function;
  if (function == NULL)
    function = load_ptx(read_ptx, "read_all");
  const int copies = copies_for(bytes);
  Buffer noise = create_noise(bytes, copies), sink = create_input(sizeof(uint64_t));
  Reader reader = {function, noise.device, noise.bytes / (size_t)copies, bytes, sink.device, 0, 0};
  static const struct {
    unsigned threads, blocks_per_sm;
  } grids[] = {{256, 4}, {512, 4}, {512, 1U << 20}};
  double best = INFINITY;
  for (size_t i = 0; i < sizeof grids / sizeof *grids; ++i) {
    const size_t needed = (bytes - 1) / (64 * (size_t)grids[i].threads) + 1;
    const size_t allowed = (size_t)gpu.device.sm_count * grids[i].blocks_per_sm;
    reader.threads = grids[i].threads;
    reader.blocks = (unsigned)(needed < allowed ? needed : allowed);
    best = fmin(best, time_calls(queue_read, &reader, copies));
  }
  destroy_buffer(&noise);
  destroy_buffer(&sink);
  return best;
}

static void queue_copy(void *context, int copy) {
  const Reader *reader = context;
  const DriverAddress source = reader->first + 2 * (size_t)copy * reader->spacing;
  GPU_CALL(cuMemcpyDtoDAsync_v2, source + reader->spacing, source, reader->bytes, gpu.stream);
}

double time_copy(size_t bytes) {
  const int copies = copies_for(2 * bytes);
  Buffer noise = create_noise(bytes, 2 * copies);
  Reader reader = {NULL, noise.device, noise.bytes / 2 / (size_t)copies, bytes};
  const double us = time_calls(queue_copy, &reader, copies);
  destroy_buffer(&noise);
  return us;
}

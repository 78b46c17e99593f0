#include "check/producer.h"

#include "check/buffer.h"

/* Exchanges the bytes of each extent with those of the store, where they lie end to end. Before
 * that it waits for so many cycles, reads into L1, and waits a quarter as long again. The store
 * that never happens keeps those reads alive. */
static const char exchange_ptx[] =
    ".version 7.8\n.target sm_90\n.address_size 64\n"
    ".visible .entry exchange(.param .u64 extents_, .param .u64 end_, .param .u64 store_,\n"
    "                         .param .u64 cycles_) .maxnreg 32 {\n"
    ".reg .pred p; .reg .b32 a, b, threads, sum;\n"
    ".reg .b64 extent, end, store, cycles, now, until, start, bytes, first, stride, i, x, y;\n"
    "griddepcontrol.launch_dependents;\n"
    "ld.param.u64 end, [end_]; ld.param.u64 store, [store_]; ld.param.u64 cycles, [cycles_];\n"
    "mov.u32 a, %ctaid.x; mov.u32 b, %tid.x; mov.u32 threads, %ntid.x; mov.b32 sum, 0;\n"
    "mad.lo.u32 a, a, threads, b; cvt.u64.u32 first, a; mul.wide.u32 i, b, 32;\n"
    "mov.u32 a, %nctaid.x; mul.wide.u32 stride, a, threads;\n"
    "mov.u64 now, %clock64; add.u64 until, now, cycles;\n"
    "idle: mov.u64 now, %clock64; setp.lt.u64 p, now, until; @p bra idle;\n"
    "ld.param.u64 extent, [extents_];\n"
    "peek: ld.global.v2.u64 {start, bytes}, [extent]; add.u64 x, start, i;\n"
    "setp.lt.u64 p, i, bytes; mov.b32 a, 0; @p ld.global.nc.u8 a, [x]; add.u32 sum, sum, a;\n"
    "add.u64 extent, extent, 16; setp.lt.u64 p, extent, end; @p bra peek;\n"
    "setp.eq.u32 p, sum, 0x1234567; @p st.global.u8 [store], sum;\n"
    "shr.u64 cycles, cycles, 2; mov.u64 now, %clock64; add.u64 until, now, cycles;\n"
    "linger: mov.u64 now, %clock64; setp.lt.u64 p, now, until; @p bra linger;\n"
    "ld.param.u64 extent, [extents_];\n"
    "next: ld.global.v2.u64 {start, bytes}, [extent]; mov.u64 i, first;\n"
    "swap: setp.ge.u64 p, i, bytes; @p bra swapped;\n"
    "add.u64 x, start, i; add.u64 y, store, i; ld.global.cg.u8 a, [x]; ld.global.cg.u8 b, [y];\n"
    "st.global.cg.u8 [x], b; st.global.cg.u8 [y], a; add.u64 i, i, stride; bra swap;\n"
    "swapped: add.u64 store, store, bytes;\n"
    "add.u64 extent, extent, 16; setp.lt.u64 p, extent, end; @p bra next; ret;\n}\n";

static struct {
  DriverFunction function;
  DriverAddress memory; /* the extents, and then the store */
  size_t room;          /* in the store */
} state;

/* It takes half of the SMs, so that kernels which need a whole one can start too. */
static void queue_exchange(long long cycles) {
  enum { THREADS = 128 };
  DriverAddress end = state.memory + (size_t)live_buffers.count * sizeof(DeviceRange),
                store = state.memory + sizeof live_buffers.of;
  void *arguments[] = {&state.memory, &end, &store, &cycles};
  GPU_CALL(cuLaunchKernel, state.function, (unsigned)gpu.device.sm_count / 2 + 1, 1, 1, THREADS, 1,
           1, 0, gpu.stream, arguments, NULL);
}

void queue_late_producer(unsigned char byte) {
  enum { CYCLES = 200000 }; /* 0.1 ms, in which the host queues the call */
  size_t bytes = 0;
  for (int i = 0; i < live_buffers.count; ++i)
    bytes += live_buffers.of[i].bytes;
  if (state.function == NULL)
    state.function = load_companion(exchange_ptx, "exchange");
  if (bytes > state.room) {
    if (state.room > 0)
      GPU_CALL(cuMemFree_v2, state.memory);
    state.room = bytes;
    GPU_CALL(cuMemAlloc_v2, &state.memory, sizeof live_buffers.of + bytes);
  }
  GPU_CALL(cuMemcpyHtoD_v2, state.memory, live_buffers.of, sizeof live_buffers.of);
  GPU_CALL(cuMemsetD8_v2, state.memory + sizeof live_buffers.of, byte, bytes);
  queue_exchange(0);
  queue_exchange(CYCLES);
}

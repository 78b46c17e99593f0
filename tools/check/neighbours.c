#include "check/neighbours.h"

#include "check/buffer.h"

enum { ARENA_BYTES = 1 << 28 }; /* several times any L2 */

/* A thread repeats `body` until its time is up. `at` moves over the arena, `spacing` bytes from the
 * next lane's, and wraps within `mask`. The store, which never happens, keeps the loads alive. */
/* clang-format off */
#define NEIGHBOUR_PTX(shared_bytes, body)                                                          \
  ".version 7.8\n.target sm_80\n.address_size 64\n"                                                \
  ".visible .entry neighbour(.param .u64 arena_, .param .u64 cycles_, .param .u32 spacing_,\n"     \
  "                          .param .u32 mask_) .maxnreg 32 {\n"                                   \
  ".shared .align 16 .b8 room[" #shared_bytes "];\n"                                               \
  ".reg .pred p; .reg .b32 lane, offset, stride, spacing, mask, sum, own, a<4>;\n"                 \
  ".reg .f32 c<4>; .reg .b64 arena, at, now, end;\n"                                               \
  "ld.param.u64 arena, [arena_]; ld.param.u64 end, [cycles_];\n"                                   \
  "ld.param.u32 spacing, [spacing_]; ld.param.u32 mask, [mask_];\n"                                \
  "mov.u32 lane, %tid.x; mov.u32 a0, %ctaid.x; mov.u32 a1, %ntid.x; mov.u32 a2, %nctaid.x;\n"      \
  "mad.lo.u32 offset, a0, a1, lane; mul.lo.u32 offset, offset, spacing;\n"                         \
  "mul.lo.u32 stride, a1, a2; mul.lo.u32 stride, stride, spacing;\n"                               \
  "shl.b32 lane, lane, 7; rem.u32 lane, lane, " #shared_bytes ";\n"                                \
  "mov.u32 own, room; add.u32 own, own, lane; mov.b32 sum, 0; mov.b32 a3, 0;\n"                    \
  "mov.b32 c0, 0; mov.b32 c1, 0; mov.b32 c2, 0; mov.b32 c3, 0;\n"                                  \
  "mov.u64 now, %clock64; add.u64 end, end, now;\n"                                                \
  "again:\n" body body body body                                                                   \
  "mov.u64 now, %clock64; setp.lt.u64 p, now, end; @p bra again;\n"                                \
  "mov.b32 a0, c0; xor.b32 sum, sum, a0; setp.eq.u32 p, sum, 0x1234567;\n"                         \
  "@p st.global.u32 [arena], sum; ret;\n}\n"
#define MOVE_ON                                                                                    \
  "add.u32 offset, offset, stride; and.b32 offset, offset, mask;\n"                                \
  "cvt.u64.u32 at, offset; add.u64 at, at, arena;\n"
#define FOLD "xor.b32 sum, sum, a0; xor.b32 sum, sum, a1; xor.b32 sum, sum, a2; xor.b32 sum, sum, a3;\n"
#define LOAD MOVE_ON "ld.global.cg.v4.b32 {a0, a1, a2, a3}, [at];\n" FOLD
#define STORE MOVE_ON "st.global.cg.v4.b32 [at], {lane, lane, lane, lane};\n"
#define COPY MOVE_ON "cp.async.cg.shared.global [own], [at], 16;\n"
#define CONFLICT                                                                                   \
  "st.volatile.shared.v4.b32 [own], {lane, lane, lane, lane};\n"                                   \
  "ld.volatile.shared.v4.b32 {a0, a1, a2, a3}, [own];\n" FOLD
#define MULTIPLY                                                                                   \
  "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {c0, c1, c2, c3}, {a0, a1, a2, a3},"          \
  " {a0, a1}, {c0, c1, c2, c3};\n"
/* clang-format on */

static const struct {
  const char *name;
  const char *ptx;
  unsigned spacing;
  unsigned span; /* of the arena, in bytes */
  unsigned threads;
  unsigned blocks; /* for each four SMs */
} neighbours[NEIGHBOUR_COUNT] = {
    {"shared-memory bank conflicts", NEIGHBOUR_PTX(1024, CONFLICT), .threads = 256, .blocks = 4},
    {"scattered loads from L2", NEIGHBOUR_PTX(16, LOAD), 128, 1 << 22, .threads = 256, .blocks = 4},
    {"scattered stores", NEIGHBOUR_PTX(16, STORE), 128, 1 << 24, .threads = 128, .blocks = 4},
    {"asynchronous copies from DRAM", NEIGHBOUR_PTX(1024, COPY), 32, ARENA_BYTES, .threads = 128,
     .blocks = 4},
    {"tensor cores", NEIGHBOUR_PTX(16, MULTIPLY), .threads = 256, .blocks = 4},
    /* This one also reaches kernels that fill their SMs, whose last blocks then start late. */
    {"DRAM traffic from a quarter of the SMs", NEIGHBOUR_PTX(16, LOAD STORE), 16, ARENA_BYTES,
     .threads = 1024, .blocks = 1}};

static struct {
  DriverFunction functions[NEIGHBOUR_COUNT];
  DriverStream stream;
  DriverAddress arena;
} state;

static void load_neighbours(void) {
  enum { NON_BLOCKING = 1 };
  GPU_CALL(cuStreamCreate, &state.stream, NON_BLOCKING);
  GPU_CALL(cuMemAlloc_v2, &state.arena, ARENA_BYTES);
  for (int i = 0; i < NEIGHBOUR_COUNT; ++i)
    state.functions[i] = load_companion(neighbours[i].ptx, "neighbour");
}

const char *neighbour_name(int neighbour) {
  return neighbours[neighbour].name;
}

void start_neighbour(int neighbour, long long cycles) {
  if (state.stream == NULL)
    load_neighbours();
  unsigned spacing = neighbours[neighbour].spacing, mask = neighbours[neighbour].span - 1;
  const unsigned blocks = ((unsigned)gpu.device.sm_count * neighbours[neighbour].blocks + 3) / 4;
  void *arguments[] = {&state.arena, &cycles, &spacing, &mask};
  GPU_CALL(cuLaunchKernel, state.functions[neighbour], blocks, 1, 1, neighbours[neighbour].threads,
           1, 1, 0, state.stream, arguments, NULL);
}

void await_neighbours(void) {
  GPU_CALL(cuStreamSynchronize, state.stream);
}

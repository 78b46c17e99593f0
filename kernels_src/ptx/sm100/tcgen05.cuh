// The tensor cores of sm_100a and sm_103a. Their results are in tensor memory, which has 128 lanes
// of up to 512 columns of 32 bits. An address there is lane << 16 | column.
//
// One thread starts the MMAs and copies. They read shared memory through the async proxy.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// For a whole warp. The columns are a power of two from 32 on, and their address goes to `result`.
DEVICE void tcgen05_alloc(SharedAddress result, u32 columns) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(result),
               "r"(columns)
               : "memory");
}

// The block will allocate no more, so others on the SM may.
DEVICE void tcgen05_relinquish() {
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
}

DEVICE void tcgen05_dealloc(u32 address, u32 columns) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns)
               : "memory");
}

// A barrier orders the instructions here only with these two on its sides.
DEVICE void tcgen05_fence_before() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

DEVICE void tcgen05_fence_after() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// d = a * b, plus d if `adds`, over 32 bytes of K. `a` and `b` describe tiles in shared memory, and
// `how` their types and the shape.
#define PTX_DEFINE_TCGEN05_MMA(name, kind)                                                         \
  DEVICE void name(u32 d, u64 a, u64 b, u32 how, bool adds) {                                      \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %4, 0;\n"                                   \
                 "tcgen05.mma.cta_group::1.kind::" kind " [%0], %1, %2, %3, adds; }" ::"r"(d),     \
                 "l"(a), "l"(b), "r"(how), "r"(u32(adds))                                          \
                 : "memory");                                                                      \
  }
PTX_DEFINE_TCGEN05_MMA(tcgen05_mma_16_bits, "f16")
PTX_DEFINE_TCGEN05_MMA(tcgen05_mma_8_bits, "f8f6f4")
#undef PTX_DEFINE_TCGEN05_MMA

// Row r of an operand has its four scales in lane r % 32 of column r / 32, in each warp's lanes.
DEVICE void tcgen05_mma_nvfp4(u32 d, u64 a, u64 b, u32 how, u32 a_scales, u32 b_scales, bool adds) {
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %6, 0;\n"
               "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.scale_vec::4X "
               "[%0], %1, %2, %3, [%4], [%5], adds; }" ::"r"(d),
               "l"(a), "l"(b), "r"(how), "r"(a_scales), "r"(b_scales), "r"(u32(adds))
               : "memory");
}

// 32 rows of 16 bytes go to four columns of each warp's lanes. Later MMAs of the thread see them.
DEVICE void tcgen05_cp(u32 target, u64 source) {
  asm volatile("tcgen05.cp.cta_group::1.warpx4.32x128b [%0], %1;" ::"r"(target), "l"(source)
               : "memory");
}

// Arrives there once the thread's MMAs and copies so far have ended.
DEVICE void tcgen05_commit(SharedAddress barrier) {
  asm volatile(
      "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier)
      : "memory");
}

// Warp w of a warpgroup reaches the lanes from 32 w on. Each thread gets 32 columns of its own
// lane. The wait is in the same statement, so that the compiler cannot use the values before it.
DEVICE void tcgen05_ld(float (&v)[32], u32 address) {
#define PTX_FOUR(i) "=f"(v[i]), "=f"(v[(i) + 1]), "=f"(v[(i) + 2]), "=f"(v[(i) + 3])
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x32.b32 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, [%32];\n"
      "tcgen05.wait::ld.sync.aligned;"
      : PTX_FOUR(0), PTX_FOUR(4), PTX_FOUR(8), PTX_FOUR(12), PTX_FOUR(16), PTX_FOUR(20),
        PTX_FOUR(24), PTX_FOUR(28)
      : "r"(address)
      : "memory");
#undef PTX_FOUR
}

} // namespace ptx

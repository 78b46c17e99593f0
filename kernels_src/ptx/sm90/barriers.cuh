// What the warpgroups of a block on sm_90a use to work in different roles. A warpgroup is four
// adjacent warps.
#pragma once

#include "ptx/types.cuh"

constexpr int kWarpgroupThreads = 4 * kWarpLanes;

namespace ptx {

// A barrier is 8 bytes of shared memory. Each phase of it ends with that many arrivals.
DEVICE void mbarrier_init(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The thread's arrival counts once all its asynchronous copies so far have landed.
DEVICE void cp_async_mbarrier_arrive(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the phase of that parity. To a new barrier, parity 1 has just ended.
DEVICE void mbarrier_wait(SharedAddress barrier, u32 parity) {
  asm volatile("{ .reg .pred ended;\n"
               "again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;\n"
               "@!ended bra again; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

// wgmma and TMA reach shared memory through the async proxy, and all other instructions, cp.async
// too, through the generic one. No barrier orders an access in the generic proxy before one in the
// async proxy, a read before a write included, unless this fence lies on the way between them.
DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Hardware barrier `number`, from 1 to 15, opens when kThreads have made one of these two calls.
template <int kThreads>
DEVICE void bar_sync(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

template <int kThreads>
DEVICE void bar_arrive(int number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

// A whole warpgroup gives up registers, or waits for those that another gave up.
template <int kRegisters>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

} // namespace ptx

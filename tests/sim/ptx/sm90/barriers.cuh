#pragma once

#include "ptx/types.cuh"

constexpr int kWarpgroupThreads = 4 * kWarpLanes;

namespace ptx {

void mbarrier_init(SharedAddress barrier, int arrivals);
void mbarrier_arrive(SharedAddress barrier);
void cp_async_mbarrier_arrive(SharedAddress barrier);
void mbarrier_wait(SharedAddress address, u32 parity);
void fence_proxy_async();

template <int kThreads>
void bar_sync(int number) {
  sim::meet_at(number, kThreads, true);
}

template <int kThreads>
void bar_arrive(int number) {
  sim::meet_at(number, kThreads, false);
}

template <int kRegisters>
void setmaxnreg_dec() {}

template <int kRegisters>
void setmaxnreg_inc() {}

} // namespace ptx

#pragma once

#include "ptx/sm90/wgmma.cuh"

namespace ptx {

template <int kPending, int kFragments>
void wgmma_wait(u32 (&/*c*/)[kFragments][4]) {
  sim::wgmma_wait(kPending);
}

template <int kColumns>
using WgmmaS8 = sim::Wgmma<kColumns, sim::MmaType::kS8>;

} // namespace ptx

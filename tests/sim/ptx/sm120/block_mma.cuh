#pragma once

#include "ptx/types.cuh"

namespace ptx {

void mma_nvfp4(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2], u32 a_scales, u32 b_scales);

} // namespace ptx

// The block-scaled MMA of sm_120f.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// As mma_e4m3, with two e2m1 codes for each byte. A scale is an e4m3 without a sign, for 16
// columns. Of quad r, lane 0 gives the four of row r of a and of column r of b, and lane 1 those of
// row r + 8.
DEVICE void mma_nvfp4(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2], u32 a_scales,
                      u32 b_scales) {
  asm volatile("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X"
               ".f32.e2m1.e2m1.f32.ue4m3 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
               "{%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales),
                 "r"(b_scales));
}

} // namespace ptx

// Warp-wide matrix instructions. In an 8x8 matrix of 16-bit values, lane 4 * r + c holds
// columns 2c and 2c + 1 of row r in one register.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// Loads four 8x8 matrices. Lane 8 * m + r gives the address of row r of matrix m.
DEVICE void ldmatrix(u32 (&m)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}

DEVICE void ldmatrix_trans(u32 (&m)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row)
               : "memory");
}

DEVICE u32 movmatrix(u32 matrix) {
  u32 result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

// c[16x8] += a[16x16] * b[16x8]. The quarters of `a` are top left, bottom left, top right and
// bottom right; `b` holds its two halves transposed. Lane 4 * r + n has columns 2n and 2n + 1 of
// row r in c[0] and c[1], and of row r + 8 in c[2] and c[3].
#define PTX_DEFINE_MMA(name, depth, type)                                                          \
  DEVICE void name(float(&c)[4], const u32(&a)[4], const u32(&b)[2]) {                             \
    asm volatile("mma.sync.aligned.m16n8k" depth ".row.col.f32." type "." type ".f32 "             \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));              \
  }
PTX_DEFINE_MMA(mma_fp16, "16", "f16")
PTX_DEFINE_MMA(mma_bf16, "16", "bf16")
// Twice as deep, with four codes for each pair. Only where has_e4m3_conversion.
PTX_DEFINE_MMA(mma_e4m3, "32", "e4m3")
#undef PTX_DEFINE_MMA

} // namespace ptx

#pragma once

#include <initializer_list>

#include "ptx/arithmetic.cuh"

namespace ptx {

void ldmatrix(u32 (&m)[4], SharedAddress row);
void ldmatrix_trans(u32 (&m)[4], SharedAddress row);
u32 movmatrix(u32 matrix);
void mma_fp16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]);
void mma_bf16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]);

inline void mma_e4m3(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  for (const int shift : {0, 16}) {
    const auto widen = [&](u32 codes) { return e4m3_pair_to_fp16<0>(codes >> shift); };
    mma_fp16(c, {widen(a[0]), widen(a[1]), widen(a[2]), widen(a[3])}, {widen(b[0]), widen(b[1])});
  }
}

} // namespace ptx

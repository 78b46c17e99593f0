#pragma once

#include "ptx/types.cuh"

namespace ptx {

void load_matrices(u32 (&m)[4], SharedAddress row);
void load_matrices_transposed(u32 (&m)[4], SharedAddress row);
u32 transpose_matrix(u32 matrix);
void mma_fp16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]);
void mma_bf16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]);

} // namespace ptx

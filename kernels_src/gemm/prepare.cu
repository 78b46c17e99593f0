// Writes x to the workspace as the main kernel needs it: in 16 bits, times its scales, and with its
// columns in the order of the weights' and zeros where those are padded. A thread has eight columns
// of one token.
//
// There is no shared memory and no barrier. The main kernel may start early (PDL), but waits for
// this grid before it reads x.
#include "common/fp4.cuh"
#include "gemm/tiles.cuh"
#include "ptx/memory.cuh"

namespace {

constexpr int kThreads = 128;

template <class T>
DEVICE T item_at(const void *array, u64 index) {
  return ptx::load_constant(static_cast<const T *>(array) + index);
}

// Code times scale is exact in 16 bits. The global scale is left to the main kernel.
DEVICE void read_nvfp4(float (&x)[8], const GemmParams &params, u32 token, u32 chunk) {
  const PrepareParams &source = params.prepare;
  const u32 codes = item_at<u32>(source.x.data + token * source.x.stride, chunk);
  const float scale = format::e4m3_value(item_at<unsigned char>(
      source.nvfp4_scales,
      scale_offset(source.scale_layout, token, chunk / 2, u32(params.k) / NVFP4_BLOCK)));
#pragma unroll
  for (int i = 0; i < 8; ++i)
    x[i] = format::e2m1_value(codes >> 4 * i) * scale;
}

template <class Format>
DEVICE void read_columns(float (&x)[8], const GemmParams &params, const void *row, u32 chunk) {
  const int *order = params.packed.order;
  if (order == nullptr && params.prepare.columns == params.k)
    return format::unpack_chunk<Format>(x, item_at<uint4>(row, chunk));
#pragma unroll
  for (u32 i = 0; i < 8; ++i) {
    // The bound also keeps a buffer that is not what its tag says from leading outside x.
    const u32 column = order != nullptr ? item_at<u32>(order, 8 * chunk + i) : 8 * chunk + i;
    x[i] = column < u32(params.prepare.columns) ? Format::first(item_at<u16>(row, column)) : 0;
  }
}

template <class Format>
DEVICE uint4 prepare_chunk(const GemmParams &params, u32 token, u32 chunk) {
  float x[8], scales[8];
  if (params.prepare.nvfp4_scales != nullptr)
    read_nvfp4(x, params, token, chunk);
  else
    read_columns<Format>(x, params, params.prepare.x.data + token * params.prepare.x.stride, chunk);
  if (params.prepare.input_scales != nullptr) {
    read_columns<Format>(scales, params, params.prepare.input_scales, chunk);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      x[i] *= scales[i];
  }
  return format::pack_chunk<Format>(x);
}

} // namespace

KERNEL_TRAITS(.op = "gemm", .role = "prepare", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(GemmParams), .threads = kThreads, .blocks_per_sm = 8,
              .is_dependent_launch = ptx::kHasDependentLaunch)

KERNEL_ENTRY(GemmParams, 48) {
  await_previous_kernel();
  const u32 index = blockIdx.x * kThreads + threadIdx.x;
  const u32 token = divide(index, params.prepare.chunks);
  const u32 chunk = index - token * params.prepare.chunks.value;
  if (token < u32(params.m))
    reinterpret_cast<uint4 *>(u64(params.x.data))[index] =
        params.out.dtype == CUBINET_FP16 ? prepare_chunk<format::fp16>(params, token, chunk)
                                         : prepare_chunk<format::bf16>(params, token, chunk);
}

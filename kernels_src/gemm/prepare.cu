// Writes x to the workspace as the main kernel needs it: in 16 bits, times its scales, and with its
// columns in the order of the weights' and zeros where those are padded. A thread has eight columns
// of one token at a time. The main kernel may start early (PDL), but waits for this grid before it
// reads x.
//
// L1 serves scattered columns one a cycle. So in the variant that defines STAGED, a block copies a
// token's row to shared memory, and takes them from there after a barrier.
#include "common/fp4.cuh"
#include "gemm/tiles.cuh"
#include "ptx/memory.cuh"

#ifdef STAGED
#define ROLE "permute"
#else
#define ROLE "prepare"
#define STAGED 0
#endif

namespace {

constexpr int kThreads = STAGED ? 1024 : 128;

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
  if (!STAGED && order == nullptr && params.prepare.columns == params.k)
    return format::unpack_chunk<Format>(x, item_at<uint4>(row, chunk));
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    const u32 first = 8 * chunk + 4 * half;
    const uint4 own = order != nullptr ? item_at<uint4>(order, first / 4)
                                       : uint4{first, first + 1, first + 2, first + 3};
    const u32 columns[] = {own.x, own.y, own.z, own.w};
    // The bound also keeps a buffer that is not what its tag says from leading outside x.
#pragma unroll
    for (u32 i = 0; i < 4; ++i)
      x[4 * half + i] = columns[i] < u32(params.prepare.columns)
                            ? Format::first(static_cast<const u16 *>(row)[columns[i]])
                            : 0;
  }
}

template <class Format>
DEVICE uint4 prepare_chunk(const GemmParams &params, const void *row, u32 token, u32 chunk) {
  float x[8], scales[8];
  if (!STAGED && params.prepare.nvfp4_scales != nullptr)
    read_nvfp4(x, params, token, chunk);
  else
    read_columns<Format>(x, params, row, chunk);
  if (params.prepare.input_scales != nullptr) {
    read_columns<Format>(scales, params, params.prepare.input_scales, chunk);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      x[i] *= scales[i];
  }
  return format::pack_chunk<Format>(x);
}

DEVICE const char *row_of(const GemmParams &params, u32 token) {
  return params.prepare.x.data + token * params.prepare.x.stride;
}

DEVICE void write_chunk(const GemmParams &params, const void *row, u32 token, u32 chunk) {
  reinterpret_cast<uint4 *>(u64(params.x.data))[u64(token) * params.prepare.chunks.value + chunk] =
      params.out.dtype == CUBINET_FP16 ? prepare_chunk<format::fp16>(params, row, token, chunk)
                                       : prepare_chunk<format::bf16>(params, row, token, chunk);
}

// The block has just the warps that the row needs.
DEVICE void permute_row(const GemmParams &params, u32 token) {
  const u32 columns = u32(params.prepare.columns);
  const u32 threads = ((columns - 1) / (kWarpLanes * PERMUTE_THREAD_COLUMNS) + 1) * kWarpLanes;
  auto *row = reinterpret_cast<uint4 *>(ptx::shared_memory());
#pragma unroll
  for (u32 i = 0, chunk = threadIdx.x; i < PERMUTE_THREAD_COLUMNS / 8; ++i, chunk += threads)
    if (8 * chunk < columns)
      row[chunk] = item_at<uint4>(row_of(params, token), chunk);
  ptx::sync_block();
#pragma unroll 2
  for (u32 chunk = threadIdx.x; chunk < params.prepare.chunks.value; chunk += threads)
    write_chunk(params, row, token, chunk);
}

} // namespace

KERNEL_TRAITS(.op = "gemm", .role = ROLE, .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(GemmParams), .threads = kThreads,
              .shared_bytes = STAGED * kThreads * PERMUTE_THREAD_COLUMNS * 2,
              .blocks_per_sm = STAGED ? 1 : 8, .is_dependent_launch = ptx::kHasDependentLaunch)

KERNEL_ENTRY(GemmParams, 48) {
  await_previous_kernel();
  if (STAGED)
    return permute_row(params, blockIdx.x);
  const u32 index = blockIdx.x * kThreads + threadIdx.x;
  const u32 token = divide(index, params.prepare.chunks);
  if (token < u32(params.m))
    write_chunk(params, row_of(params, token), token, index - token * params.prepare.chunks.value);
}

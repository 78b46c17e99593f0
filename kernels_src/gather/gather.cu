// Looks rows up in an embedding table. A thread has eight columns of one token. There is no shared
// memory and no barrier.
//
// A variant defines FORMAT.
#include "common/formats.cuh"
#include "common/kernel.cuh"
#include "gather/params.h"
#include "ptx/memory.cuh"
#include "ptx/streaming.cuh"

using Format = format::FORMAT;

constexpr int kThreads = 256;

KERNEL_TRAITS(.op = "gather", .role = "gather", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(GatherParams), .threads = kThreads, .blocks_per_sm = 8,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(GatherProperties, .dtype = Format::kDtype)

KERNEL_ENTRY(GatherParams, 32) {
  await_previous_kernel();
  const u32 number = blockIdx.x * kThreads + threadIdx.x, token = divide(number, params.chunks);
  if (token >= u32(params.m))
    return;
  const i64 id = params.has_int64_ids
                     ? ptx::load_fresh(static_cast<const i64 *>(params.ids) + token)
                     : ptx::load_fresh(static_cast<const int *>(params.ids) + token);
  const u64 row = u64(id) - u64(params.first_id);
  const u64 byte = sizeof(uint4) * (number - token * params.chunks.value);
  uint4 chunk = {};
  if (row < u64(params.table_rows))
    ptx::load_once(chunk, params.table + row * u64(params.table_stride) + byte, true);
  if (params.scale != 1) {
    const u32 scales = Format::pack(params.scale, params.scale);
    const auto scaled = [&](u32 pair) { return format::multiply<Format>(pair, scales); };
    chunk = {scaled(chunk.x), scaled(chunk.y), scaled(chunk.z), scaled(chunk.w)};
  }
  *reinterpret_cast<uint4 *>(params.out + token * params.out_stride + byte) = chunk;
}

// Adds the parts of K that the main kernel left in the workspace, in their order. A thread has one
// cell, and block x one token. It waits for the main kernel before it reads the workspace or writes
// y. There is no shared memory and no barrier.
#include "gemm/epilogue.cuh"
#include "gemm/tiles.cuh"

#if DENSE
#define COMBINING_ROLE "combine_dense"
#else
#define COMBINING_ROLE "combine_parts"
#endif

namespace {

constexpr int kThreads = 128;
constexpr u32 kLoads = 8; // that a thread has in flight

} // namespace

KERNEL_TRAITS(.op = "gemm", .role = COMBINING_ROLE, .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(GemmParams), .threads = kThreads, .blocks_per_sm = 8,
              .is_dependent_launch = ptx::kHasDependentLaunch)

KERNEL_ENTRY(GemmParams, 64) {
  ptx::griddep_launch_dependents();
  const int token = int(blockIdx.x), channel = 4 * int(blockIdx.y * kThreads + threadIdx.x);
  const EpilogueInputs inputs[] = {
      {params, channel}, {params, channel + 1}, {params, channel + 2}, {params, channel + 3}};
  const EpilogueTerms epilogue_terms[] = {inputs[0].terms(params), inputs[1].terms(params),
                                          inputs[2].terms(params), inputs[3].terms(params)};
  ptx::griddep_wait();
  if (channel >= params.n)
    return;
  float4 sums = {};
#pragma unroll 1
  for (u32 first = 0; first < params.parts.value; first += kLoads) {
    float4 parts[kLoads] = {};
#pragma unroll
    for (u32 i = 0; i < kLoads; ++i)
      if (first + i < params.parts.value)
        parts[i] = ptx::load_fresh(partial_cell(params, first + i, token, channel));
#pragma unroll
    for (const float4 &part : parts)
      add_cell(sums, part);
  }
  store_cell(params, token, channel, sums, epilogue_terms);
}

// Adds the parts of K that the main kernel left in the workspace, in their order. A thread has one
// cell of each side, and block x one token. It waits for the main kernel before it reads the
// workspace or writes y. There is no shared memory and no barrier.
#include "gemm/epilogue.cuh"
#include "gemm/tiles.cuh"

namespace {

constexpr int kThreads = 128;

struct CellTerms {
  EpilogueTerms of[4];

  DEVICE CellTerms(const GemmParams &params, Channel first) {
    const EpilogueInputs inputs[] = {{params, first},
                                     {params, {first.side, first.index + 1}},
                                     {params, {first.side, first.index + 2}},
                                     {params, {first.side, first.index + 3}}};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      of[i] = inputs[i].terms(params);
  }
};

// With so many loads in flight.
template <u32 kLoads>
DEVICE float4 add_parts(const GemmParams &params, int token, Channel channel) {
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
  return sums;
}

DEVICE void combine_plain(const GemmParams &params, int token, int channel,
                          const CellTerms &terms) {
  ptx::griddep_wait();
  if (channel < params.n)
    store_cells(params, {token, 0, token + 1}, channel,
                sums_of_cells<1>({add_parts<8>(params, token, {0, channel})}, terms.of));
}

DEVICE void combine_fused(const GemmParams &params, int token, int channel,
                          const CellTerms &terms) {
  const CellTerms up_terms(params, {params.is_gated, channel});
  ptx::griddep_wait();
  if (channel >= params.n)
    return;
  const float4 sums = add_parts<4>(params, token, {0, channel});
  const float4 ups = params.is_gated ? add_parts<4>(params, token, {1, channel}) : float4{};
  finish_fused(params, {token, 0, token + 1}, channel, sums_of_cells<1>({sums}, terms.of),
               sums_of_cells<1>({ups}, up_terms.of));
}

} // namespace

KERNEL_TRAITS(.op = "gemm", .role = "combine_parts", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(GemmParams), .threads = kThreads, .blocks_per_sm = 6,
              .is_dependent_launch = ptx::kHasDependentLaunch)

// With 64 registers, a block fits beside a narrow kernel's 14 warps.
KERNEL_ENTRY(GemmParams, 64) {
  ptx::griddep_launch_dependents();
  const int token = int(blockIdx.x), channel = 4 * int(blockIdx.y * kThreads + threadIdx.x);
  const CellTerms terms(params, {0, channel});
  if (is_fused(params))
    combine_fused(params, token, channel, terms);
  else
    combine_plain(params, token, channel, terms);
}

// The rows of a ragged call's output that no block computes. Those of a request whose q_offsets
// break the call's bounds become NaN. On request, those before the first query and after the last
// become empty rows. Nothing else writes any of them, so they need no ordering.
#pragma once

#include "attention/output.cuh"

// A warp fills a row and its lse.
DEVICE void fill_row(const AttentionParams &params, int token, int head, u32 word, float lse) {
  const int words = params.head_dim_v / (params.out_dtype <= CUBINET_BF16 ? 2 : 4);
#pragma unroll 1
  for (int i = lane_index(); i < words; i += kWarpLanes)
    reinterpret_cast<u32 *>(row_address(params.out, token, head))[i] = word;
  if (params.lse.data != nullptr && lane_index() == 0)
    *reinterpret_cast<float *>(row_address(params.lse, token, head)) = lse;
}

// int8 has no NaN, and gets -128 as it does from any other.
DEVICE void spoil_requests(const AttentionParams &params, u32 rank, u32 ranks) {
  const u32 word = params.out_dtype == CUBINET_INT8   ? 0x80808080
                   : params.out_dtype == CUBINET_E4M3 ? 0x7f7f7f7f
                                                      : 0x7fff7fff;
#pragma unroll 1
  for (u32 first = rank * kWarpLanes; first < u32(params.batch); first += ranks * kWarpLanes) {
    const int own = int(first) + lane_index();
    u32 spoilt =
        ptx::ballot(own < params.batch && breaks_bounds(&params, stated_queries(&params, own)));
#pragma unroll 1
    for (; spoilt != 0; spoilt &= spoilt - 1) {
      const Span rows = stated_queries(&params, int(first) + __popc(~spoilt & (spoilt - 1)));
#pragma unroll 1
      for (int token = max(rows.begin, 0); token < min(rows.end, params.queries.count); ++token)
#pragma unroll 1
        for (int head = 0; head < params.queries.heads; ++head)
          fill_row(params, token, head, word, not_a_number());
    }
  }
}

// From the first row that a request has to the last. Runtimes pad q_offsets with its last value,
// but also with 0 or -1, so its two ends do not tell.
DEVICE Span find_owned_rows(const AttentionParams &params) {
  Span owned = {params.queries.count, 0};
#pragma unroll 1
  for (int request = lane_index(); request < params.batch; request += kWarpLanes)
    if (const Span rows = stated_queries(&params, request); rows.begin < rows.end)
      owned = {min(owned.begin, rows.begin), max(owned.end, rows.end)};
#pragma unroll 1
  for (int mask = 1; mask < kWarpLanes; mask *= 2)
    owned = {min(owned.begin, int(ptx::shuffle_xor(u32(owned.begin), mask))),
             max(owned.end, int(ptx::shuffle_xor(u32(owned.end), mask)))};
  const int begin = max(owned.begin, 0);
  return {begin, clamped(owned.end, begin, params.queries.count)};
}

DEVICE void clear_padding(const AttentionParams &params, u32 rank, u32 ranks) {
  const QueryParams &queries = params.queries;
  if (ptx::load_constant(queries.offsets) == 0 &&
      ptx::load_constant(queries.offsets + params.batch) == queries.count)
    return;
  const Span owned = find_owned_rows(params);
  const int skipped = owned.end - owned.begin;
#pragma unroll 1
  for (int spare = int(rank); spare < queries.count - skipped; spare += int(ranks))
#pragma unroll 1
    for (int head = 0; head < queries.heads; ++head)
      fill_row(params, spare < owned.begin ? spare : spare + skipped, head, 0, minus_infinity());
}

// One warp of each block calls this, in the call's decode or latent kernel or, if there is none, in
// its append kernel.
DEVICE void fill_stray_rows(const AttentionParams &params) {
  if (params.has_options == NO_OPTIONS || params.queries.offsets == nullptr)
    return;
  const u32 rank = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const u32 ranks = gridDim.x * gridDim.y * gridDim.z;
  spoil_requests(params, rank, ranks);
  if (params.queries.clears_padding)
    clear_padding(params, rank, ranks);
}

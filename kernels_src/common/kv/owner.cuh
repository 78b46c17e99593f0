// From a row of q to its request.
#pragma once

#include "common/kv/request.cuh"

// -1 if it has none. Runtimes pad q_offsets in many ways, so every request is asked. For a warp.
DEVICE int owner_of_query(const AttentionParams &params, int query) {
  if (params.queries.offsets == nullptr)
    return query / params.queries.max_len;
  int owner = -1;
#pragma unroll 4
  for (int request = lane_index(); request < params.batch; request += kWarpLanes)
    if (const Span rows = stated_queries(&params, request); rows.begin <= query && query < rows.end)
      owner = request;
  const u32 finders = ptx::ballot(owner >= 0);
  return from_lane(owner, finders != 0 ? first_lane_of(finders) : 0);
}

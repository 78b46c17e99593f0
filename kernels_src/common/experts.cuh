// Reads a token's choices of experts.
#pragma once

#include "common/experts.h"
#include "common/formats.cuh"
#include "ptx/memory.cuh"

// The local experts of slots that are `step` apart, or -1 for those that have none. Slots from
// `end` on have none. All loads of one kind are in flight at once.
template <int kCount>
DEVICE void find_experts(int (&experts)[kCount], const ExpertIds &ids, u32 first, u32 step,
                         u32 end) {
  const u32 *words = static_cast<const u32 *>(ids.ids);
  u32 low[kCount], high[kCount] = {};
#pragma unroll
  for (u32 i = 0; i < kCount; ++i)
    low[i] = ptx::load_fresh(words + (min(first + i * step, end - 1) << ids.is_int64));
  if (ids.is_int64)
#pragma unroll
    for (u32 i = 0; i < kCount; ++i)
      high[i] = ptx::load_fresh(words + (2 * min(first + i * step, end - 1) + 1));
#pragma unroll
  for (u32 i = 0; i < kCount; ++i)
    low[i] = high[i] == 0 && first + i * step < end ? low[i] : ~0U;
  if (ids.map != nullptr)
#pragma unroll
    for (u32 &id : low)
      id = id < u32(ids.mapped) ? u32(ptx::load_fresh(ids.map + id)) : ~0U;
#pragma unroll
  for (u32 i = 0; i < kCount; ++i)
    experts[i] = low[i] < u32(ids.experts) ? int(low[i]) : -1;
}

DEVICE int expert_of(const ExpertIds &ids, u32 slot) {
  int expert[1];
  find_experts(expert, ids, slot, 0, slot + 1);
  return expert[0];
}

// Reads a token's choices of experts.
#pragma once

#include "common/experts.h"
#include "common/formats.cuh"
#include "ptx/memory.cuh"

DEVICE i64 load_integer(const void *array, bool is_int64, u64 index) {
  return is_int64 ? ptx::load_fresh(static_cast<const i64 *>(array) + index)
                  : ptx::load_fresh(static_cast<const int *>(array) + index);
}

// The slot's local expert, or -1 if it has none.
DEVICE int expert_of(const ExpertIds &ids, u32 slot) {
  i64 id = load_integer(ids.ids, ids.is_int64, slot);
  if (ids.map != nullptr)
    id = u64(id) < u64(ids.mapped) ? ptx::load_fresh(ids.map + id) : -1;
  return u64(id) < u64(ids.experts) ? int(id) : -1;
}

// A request's tokens, and the slots of its states. Nothing outside a table or a pool is followed.
#pragma once

#include "common/warp.cuh"
#include "ptx/memory.cuh"
#include "recurrent/params.h"

DEVICE int first_token_of(const BatchParams &batch, int request) {
  return batch.offsets == nullptr
             ? request * batch.equal_length
             : clamped(ptx::load_fresh(batch.offsets + request), 0, batch.tokens);
}

// Of so many items whose keys rise, the last whose key is at most `wanted`; or the first. For a
// whole warp.
template <class Key>
DEVICE int find_last(int count, int wanted, Key key) {
  int first = 0;
  while (count > 1) {
    const int step = (count + kWarpLanes - 1) / kWarpLanes, ahead = lane_index() * step;
    const bool is_reached = ahead == 0 || (ahead < count && key(first + ahead) <= wanted);
    const int skipped = (31 - __clz(int(ptx::ballot(is_reached)))) * step;
    first += skipped;
    count = min(step, count - skipped);
  }
  return first;
}

// Null outside the pool.
DEVICE char *slot_address(const StatePool &pool, int slot) {
  return slot >= pool.first_slot && slot < pool.slot_count ? pool.data + slot * pool.slot_stride
                                                           : nullptr;
}

struct Request {
  int index;
  int first_token;
  int length;
  int first_save; // after so many tokens; 0 for none

  DEVICE Request(const BatchParams &batch, int request)
      : index(request), first_token(first_token_of(batch, request)),
        length(max(first_token_of(batch, request + 1) - first_token, 0)),
        first_save(batch.first_saves != nullptr
                       ? max(ptx::load_fresh(batch.first_saves + request), 0)
                       : int(batch.save_interval.value)) {}

  DEVICE char *save(const BatchParams &batch, int number) const {
    if (u32(number) >= u32(batch.save_count))
      return nullptr;
    return slot_address(batch.save_pool, ptx::load_fresh(batch.save_slots + number +
                                                         index * batch.save_slots_stride));
  }

  // Where the state goes after so many tokens, or null.
  DEVICE char *save_after(const BatchParams &batch, int tokens) const {
    if (first_save == 0 || tokens < first_save)
      return nullptr;
    const u32 since = tokens - first_save, number = divide(since, batch.save_interval);
    return number * batch.save_interval.value == since ? save(batch, int(number)) : nullptr;
  }

  // The tokens from `done` to the next save, or `most` if that is less.
  DEVICE int tokens_to_save(const BatchParams &batch, int done, int most) const {
    if (batch.save_count == 0 || first_save == 0)
      return most;
    const int since = done - first_save;
    const u32 number = since < 0 ? 0 : divide(since, batch.save_interval) + 1;
    const i64 ahead = i64(number) * batch.save_interval.value - since;
    return number < u32(batch.save_count) ? int(min(i64(most), ahead)) : most;
  }

  // The token that `token` follows; below 0 for the starting state.
  DEVICE int parent_of(const BatchParams &batch, int token) const {
    if (batch.parents == nullptr || u32(token) >= u32(batch.save_count))
      return token - 1;
    const int parent = ptx::load_fresh(batch.parents + index * batch.parents_stride + token);
    return parent >= 0 && parent < token ? parent : -1;
  }

  // Less one.
  DEVICE int last_accepted(const BatchParams &batch) const {
    return max(ptx::load_fresh(batch.accepted + index), 0) - 1;
  }
};

// Where a request's state comes from and goes to. Null stands for zeros, and for nowhere.
struct Slots {
  const char *source;
  char *target;
  bool is_skipped;

  DEVICE Slots(const BatchParams &batch, int request, char *slot) {
    const bool has_state =
        batch.has_state == nullptr || ptx::load_fresh(batch.has_state + request) != 0;
    source = has_state && !batch.starts_from_zero ? slot : nullptr;
    target = batch.keeps_states ? nullptr : slot;
    is_skipped = slot == nullptr && batch.pool.data != nullptr;
  }
};

DEVICE char *own_slot(const BatchParams &batch, int request) {
  return slot_address(batch.pool, batch.slots != nullptr
                                      ? ptx::load_fresh(batch.slots + request * batch.slots_stride)
                                      : request);
}

DEVICE Slots linear_slots(const BatchParams &batch, const Request &request) {
  return {batch, request.index,
          batch.accepted != nullptr ? request.save(batch, request.last_accepted(batch))
                                    : own_slot(batch, request.index)};
}

#include "ops/recurrent/states.h"

#include "operands.h"

enum { MOST_REQUESTS = 1 << 24, MOST_TOKENS = 1 << 30 };

#define STATES_UNSET(field, reason) check_unset("states." #field, states->field != 0, reason)

static cubinet_status resolve_lengths(cubinet_states *states) {
  TRY(check_range("states.batch", states->batch, 0, MOST_REQUESTS));
  TRY(check_range("states.tokens", states->tokens, 0, MOST_TOKENS));
  TRY(check_range("states.max_q_len", states->max_q_len, 0, INT32_MAX));
  if (states->q_offsets != NULL || states->batch == 0) {
    if (states->max_q_len == 0 || states->max_q_len > states->tokens)
      states->max_q_len = states->tokens;
    return CUBINET_OK;
  }
  if (states->tokens % states->batch != 0)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "states.tokens is %d, which %d requests cannot share equally; give q_offsets",
                states->tokens, states->batch);
  states->max_q_len = states->tokens / states->batch;
  return CUBINET_OK;
}

static cubinet_status resolve_pool(const char *count_name, int32_t count, const char *stride_name,
                                   int64_t *stride, int64_t packed_elements) {
  TRY(check_range(count_name, count, 1, INT32_MAX));
  *stride = *stride != 0 ? *stride : packed_elements;
  return check_stride(stride_name, (Axis){*stride, count, 1, 1});
}

static cubinet_status resolve_table(const char *name, int64_t *stride, int32_t batch,
                                    int32_t width) {
  *stride = *stride != 0 ? *stride : width;
  return check_stride(name, (Axis){*stride, batch, width, 1});
}

static cubinet_status resolve_saves(cubinet_states *states, int64_t packed_elements) {
  if (states->save_slots == NULL) {
    static const char reason[] = "states.save_slots is null";
    TRY(STATES_UNSET(save_count, reason));
    TRY(STATES_UNSET(save_interval, reason));
    TRY(STATES_UNSET(first_saves, reason));
    TRY(STATES_UNSET(parents, reason));
    return STATES_UNSET(save_pool, reason);
  }
  TRY(check_range("states.save_count", states->save_count, 1, MOST_TOKENS));
  TRY(check_range("states.save_interval", states->save_interval, 0, MOST_TOKENS));
  states->save_interval += states->save_interval == 0;
  TRY(resolve_table("states.save_slots_stride", &states->save_slots_stride, states->batch,
                    states->save_count));
  if (states->save_pool != NULL)
    return resolve_pool("states.save_slot_count", states->save_slot_count,
                        "states.save_slot_stride", &states->save_slot_stride, packed_elements);
  TRY(STATES_UNSET(save_slot_count, "states.save_pool is null"));
  TRY(STATES_UNSET(save_slot_stride, "states.save_pool is null"));
  states->save_slot_count = states->slot_count;
  states->save_slot_stride = states->slot_stride;
  return CUBINET_OK;
}

static cubinet_status resolve_tree(cubinet_states *states, uint32_t flags) {
  if (states->save_interval != 1 || states->first_saves != NULL || !(flags & CUBINET_STATES_KEEP))
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "states.parents needs a save after each token, and CUBINET_STATES_KEEP");
  TRY(STATES_UNSET(accepted, "the drafts form a tree"));
  return resolve_table("states.parents_stride", &states->parents_stride, states->batch,
                       states->save_count);
}

cubinet_status resolve_states(cubinet_states *states, uint32_t flags, int64_t packed_elements) {
  TRY(STATES_UNSET(unused, "it has no meaning yet"));
  TRY(resolve_float_dtype("states.dtype", &states->dtype));
  TRY(resolve_lengths(states));
  if (states->pool == NULL) {
    static const char reason[] = "states.pool is null";
    TRY(STATES_UNSET(slot_count, reason));
    TRY(STATES_UNSET(slots, reason));
    TRY(STATES_UNSET(has_state, reason));
    TRY(STATES_UNSET(accepted, reason));
    TRY(STATES_UNSET(save_slots, reason));
    return resolve_saves(states, packed_elements);
  }
  TRY(resolve_pool("states.slot_count", states->slot_count, "states.slot_stride",
                   &states->slot_stride, packed_elements));
  TRY(check_range("states.first_slot", states->first_slot, 0, INT32_MAX));
  TRY(resolve_table("states.slots_stride", &states->slots_stride, states->batch, 1));
  TRY(resolve_saves(states, packed_elements));
  return states->parents != NULL ? resolve_tree(states, flags) : CUBINET_OK;
}

cubinet_status check_pools(const cubinet_states *states) {
  const uintptr_t bytes = (uintptr_t)dtype_bits(states->dtype) / 8;
  TRY(check_aligned("states.pool", states->pool, bytes));
  return check_aligned("states.save_pool", states->save_pool, bytes);
}

BatchParams batch_params(const cubinet_states *states, uint32_t flags, StateLayout layout,
                         int64_t head_stride) {
  const int64_t bytes = dtype_bits(states->dtype) / 8;
  const int64_t strides =
      layout.row_stride | head_stride | states->slot_stride | states->save_slot_stride;
  const uintptr_t starts = (uintptr_t)states->pool | (uintptr_t)states->save_pool;
  layout.dtype = states->dtype;
  layout.has_vectors = layout.column_stride == 1 && strides * bytes % TENSOR_ALIGNMENT == 0 &&
                       starts % TENSOR_ALIGNMENT == 0;
  return (BatchParams){
      .slots_stride = states->slots_stride,
      .parents_stride = states->parents_stride,
      .save_slots_stride = states->save_slots_stride,
      .pool = {NULL, states->slot_stride * bytes, states->first_slot, states->slot_count},
      .save_pool = {NULL, states->save_slot_stride * bytes, states->first_slot,
                    states->save_slot_count},
      .layout = layout,
      .batch = states->batch,
      .tokens = states->tokens,
      .equal_length = states->max_q_len,
      .save_count = states->save_count,
      .save_interval = divisor(states->save_interval),
      .starts_from_zero = (flags & CUBINET_STATES_FROM_ZERO) != 0,
      .keeps_states = (flags & CUBINET_STATES_KEEP) != 0,
      .lead = INT32_MAX};
}

void bind_batch(BatchParams *params, const cubinet_states *states) {
  params->offsets = states->q_offsets;
  params->slots = states->slots;
  params->has_state = states->has_state;
  params->accepted = states->accepted;
  params->parents = states->parents;
  params->save_slots = states->save_slots;
  params->first_saves = states->first_saves;
  params->pool.data = states->pool;
  params->save_pool.data = states->save_pool != NULL ? states->save_pool : states->pool;
}

/* What the recurrent operators share: the batch and its pools of states. */
#pragma once

#include "cubinet/states.h"
#include "operator.h"
#include "recurrent/params.h"

enum { STATES_FLAGS = CUBINET_STATES_FROM_ZERO | CUBINET_STATES_KEEP };

#define STATES_OPERANDS                                                                            \
  OPTIONAL(states.q_offsets, 4), OPTIONAL(states.pool, 2), OPTIONAL(states.slots, 4),              \
      OPTIONAL(states.has_state, 1), OPTIONAL(states.save_slots, 4),                               \
      OPTIONAL(states.first_saves, 4), OPTIONAL(states.save_pool, 2),                              \
      OPTIONAL(states.accepted, 4), OPTIONAL(states.parents, 4)

/* A packed state has so many elements. */
cubinet_status resolve_states(cubinet_states *states, uint32_t flags, int64_t packed_elements);

cubinet_status check_pools(const cubinet_states *states);

/* `head_stride` is whatever else moves a row's start, in elements. */
BatchParams batch_params(const cubinet_states *states, uint32_t flags, StateLayout layout,
                         int64_t head_stride);

void bind_batch(BatchParams *params, const cubinet_states *states);

/* The requests of a recurrent layer, and the pool in which their states live between calls. Linear
 * attention and the causal convolution share this; docs/recurrent.md has the engines' layouts. */
#ifndef CUBINET_STATES_H
#define CUBINET_STATES_H

#include "cubinet/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Valid in the flags of both operators. */
enum {
  CUBINET_STATES_FROM_ZERO = 1, /* no request reads its slot */
  CUBINET_STATES_KEEP = 2       /* none writes it; saves are still made */
};

/* Each slot belongs to one request of a call. A request whose slot is outside the pool is skipped:
 * its outputs are zeros, and nothing else is written. One without tokens changes nothing. */
typedef struct cubinet_states {
  int32_t batch;       /* requests; 0 does nothing */
  int32_t tokens;      /* rows of the inputs; without q_offsets, a multiple of batch */
  int32_t max_q_len;   /* the longest request to plan for; 0 for any. A longer one is only slower */
  cubinet_dtype dtype; /* of the states: CUBINET_FP32, _FP16 or _BF16; 0 for CUBINET_FP32 */
  const int32_t *q_offsets; /* [batch + 1], rising; null for requests of equal length */

  void *pool;          /* [slot_count] states. Null starts from zero, and stores nothing */
  int64_t slot_stride; /* 0 for packed states */
  int32_t slot_count;
  int32_t first_slot;       /* lower ones count as outside, in both pools */
  const int32_t *slots;     /* [batch]; null gives request i slot i */
  int64_t slots_stride;     /* 0 for 1 */
  const uint8_t *has_state; /* [batch]: 0 starts from zero, whatever the slot holds. Or null */

  /* Save j of request i is its state after first_saves[i] + j * save_interval tokens. It goes to
   * save_slots[i][j], unless that is outside the pool or the request is shorter. */
  const int32_t *save_slots; /* [batch][save_count], or null */
  int64_t save_slots_stride; /* 0 for packed rows */
  int32_t save_count;
  int32_t save_interval;      /* 0 for 1 */
  const int32_t *first_saves; /* [batch]; below 1 saves nothing. Null for save_interval */
  void *save_pool;            /* states laid out as in `pool`; null for that itself */
  int64_t save_slot_stride;
  int32_t save_slot_count;
  int32_t unused;

  /* Speculative decoding. Each operator says where a request starts after `accepted` tokens. */
  const int32_t *accepted; /* [batch], from 1; or null */
  /* A tree of drafts: token t follows token parents[i][t]; one that names no earlier token follows
   * the request's starting state. It needs a save after each token, and CUBINET_STATES_KEEP. */
  const int32_t *parents; /* [batch][save_count], or null */
  int64_t parents_stride; /* 0 for packed rows */
} cubinet_states;

#ifdef __cplusplus
}
#endif

#endif

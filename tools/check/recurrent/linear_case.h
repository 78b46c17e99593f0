/* One call of linear attention, with its inputs and its reference. */
#pragma once

#include "check/recurrent/batch.h"

/* How fast heads, and KDA's channels, forget. */
typedef enum Decay { MIXED_DECAY, NO_DECAY, SLIGHT_DECAY, TOTAL_DECAY, DECAY_COUNT } Decay;

typedef struct LinearShape {
  cubinet_linear_attention_args args; /* without addresses, strides or states */
  BatchShape batch;                   /* without a state's shape */
  Decay decay;
  bool has_logits;   /* the delta rules get a_log */
  bool repeats_keys; /* and beta is 1 */
} LinearShape;

typedef struct LinearCase {
  cubinet_linear_attention_args args;
  Batch batch;
  Buffer q, k, v, out, a, b, a_log, dt_bias, d, workspace;
  cubinet_plan plan;
} LinearCase;

/* The case must be destroyed even if the library refuses it. */
bool create_linear_case(LinearCase *test, const LinearShape *shape, Random *random,
                        Verdict *verdict);
void destroy_linear_case(LinearCase *test);
void queue_linear_case(const void *test, Verdict *verdict);
void run_linear_case(LinearCase *test, Verdict *verdict);

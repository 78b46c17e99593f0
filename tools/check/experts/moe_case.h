/* One call of cubinet_moe with random operands. */
#pragma once

#include "check/experts/matrix.h"

typedef enum Routing { EVENLY, ALL_THE_SAME, BY_ZIPF } Routing;

typedef struct MoeSpec {
  cubinet_moe_args args; /* without pointers, strides or weights */
  GemmSpec weights;      /* of the up projection */
  int kinds;             /* see matrix.h */
  Routing routing;
  bool has_strays; /* ids out of range, and a token that has only those */
  bool is_gated;
  bool has_addend;
  bool has_gaps; /* after the rows of x, the addend and out */
} MoeSpec;

typedef struct MoeCase {
  MoeSpec spec;
  cubinet_moe_args args;
  ExpertMatrix gate, up, down;
  Buffer x, addend, ids, weights, map, out, workspace;
} MoeCase;

/* False, with the verdict failed, if the library refuses. */
bool create_moe_case(MoeCase *test, const MoeSpec *spec, Random *random, Verdict *verdict);
void destroy_moe_case(MoeCase *test);

/* Another choice for each token, already uploaded. */
Buffer create_expert_ids(const MoeSpec *spec, Random *random);

/* The local expert of a slot of such ids, or -1. */
int local_expert(const MoeCase *test, const Buffer *ids, size_t slot);

void queue_moe(const void *args, Verdict *verdict);

/* Waits for the stream, and checks up to so many tokens. */
void verify_moe_case(const MoeCase *test, int most_tokens, Verdict *verdict);

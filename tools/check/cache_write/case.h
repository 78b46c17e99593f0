/* One cache write with random inputs on the GPU, and the check of what it wrote. Its targets are
 * the queries and the cache of an attention case, whose queries stand for the new tokens. */
#pragma once

#include "check/attention/case.h"

enum { SECTIONS = 3 }; /* Q, K, V */

/* Zero is the plain choice for every field after `layer`, which must hide no new token. */
typedef struct WriteSpec {
  AttentionSpec layer;
  const char *kernel_name;
  int rope_dim;
  int first_position; /* unless 0, positions are given, and start here */
  bool neox;
  bool tables;        /* of angles */
  bool narrow_tables; /* they have 16 bits */
  bool few_slots;     /* the last three tokens have none */
  bool fused;
  bool int32;
  bool bias;
  bool norm;
  bool norm_after_rope;
  bool by_slot; /* every fifth is negative, or beyond the pool */
  bool no_q;
  bool zero_scales; /* every other one of the cache's */
  bool joined;      /* a latent K has its first channels from V's input */
} WriteSpec;

typedef struct WriteCase {
  WriteSpec spec;
  AttentionCase layer;
  cubinet_cache_write_args args;
  cubinet_plan plan;
  size_t starts[SECTIONS]; /* in `input`, in elements */
  size_t token_strides[SECTIONS];
  Buffer input, slots, positions, angles;
  Buffer scales[SECTIONS], bias[SECTIONS], norm[SECTIONS];
} WriteCase;

/* False if the library has no kernel for it. Destroy it either way. */
bool create_write_case(WriteCase *test, const WriteSpec *spec, Random *random, Verdict *verdict);
void destroy_write_case(WriteCase *test);

bool launch_write_case(const WriteCase *test, Verdict *verdict);

/* Of the targets. */
int heads_in(const WriteCase *test, int section);
int channels_in(const WriteCase *test, int section);

/* Of a head of the input. */
int input_channels(const WriteCase *test, int section);

/* Of a head that has a norm, the first so many. */
int norm_channels(const WriteCase *test);

/* write_verify.c. Checks the new tokens, or a few if the case is timed, and that nothing else has
 * changed. The layer's host copies are then those of the device. */
bool verify_write_case(WriteCase *test, Verdict *verdict);

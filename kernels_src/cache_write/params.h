/* The contract between loader/ops/cache_write/cache_write.c and the kernel. Valid as C11 and under
 * NVRTC. Strides are in bytes unless they say otherwise. */
#pragma once

#include "common/kv/params.h"

#define WRITE_ROLE(X)                                                                              \
  X(dtype, DTYPE) X(head_dim, RANGE) X(head_dim_v, RANGE) X(latent, RANGE) X(lane_channels, NUMBER)
DECLARE_ROLE(Write, WRITE_ROLE);

enum { WRITE_Q, WRITE_K, WRITE_V, WRITE_SECTIONS };

/* The 16-byte loads that a thread has in flight, where it has so many chunks of a head. With 15,
 * one block takes a latent token of 16 heads, which on an H100 saves a quarter of the time. */
#define WRITE_LOADS(chunks) ((chunks) < 3 ? 6 : 15)

/* Heads of 72 to 128 channels have a shorter path. */
enum { PLAIN_LANE_SHIFT = 4 };

/* Q, K or V. Q's target is a cache of one page. */
typedef struct SectionParams {
  RowParams input;
  const float *input_scales; /* [heads][head_dim], or null */
  const float *bias;         /* the same */
  const float *norm_weights; /* [head_dim], or null */
  CacheParams target;
  ScaleParams scales;
  FineScaleParams fine;
  int dtype; /* of the target */
  int heads;
  int head_dim;
  int first_pass;
  int end_pass;
  int is_affine; /* it has input_scales or a bias */
} SectionParams;

typedef struct RopeParams {
  const long long *positions; /* null for each token's place in its request */
  const void *cosines;        /* null to compute the angles */
  const void *sines;
  long long table_stride; /* in items */
  double log2_step;       /* from one pair's frequency to the next */
  double first_turns;     /* the first pair's frequency, in turns for each position */
  int table_rows;
  int channels; /* 0 for no rotation */
  int first_channel;
  int neox;
  int table_dtype;
  int unused;
} RopeParams;

typedef struct WriteParams {
  SectionParams sections[WRITE_SECTIONS];
  int passes_per_block;
  int lane_shift; /* log2 of the lanes that share a head */
  int int32_input;
  int norm_after_rope;
  float norm_epsilon;
  int norm_channels;      /* the first so many; any number beyond a head's stands for all */
  int joined_channels;    /* of a latent K, the first so many come from V's input */
  int has_options;        /* int32 input, scales, a bias, a norm, or not PLAIN_LANE_SHIFT */
  const long long *slots; /* or null */
  long long slot_count;
  RopeParams rope;
  AttentionParams layer; /* only what describe_request and look_up_token read */
} WriteParams;

KERNEL_STATIC_ASSERT(sizeof(WriteParams) == 1456, "host and device must agree on the layout");

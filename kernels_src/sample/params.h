/* The contract between loader/ops/sample.c and the kernels. Valid as C11 and under NVRTC. */
#pragma once

#include "common/integers.h"
#include "common/traits.h"

/* Of both kernels. The data type is that of the logits. */
#define SAMPLE_ROLE(X) X(dtype, DTYPE)
DECLARE_ROLE(Sample, SAMPLE_ROLE);

/* A warp reads so many adjacent logits at once. It is fixed, so that a row's result does not depend
 * on its batch. */
enum { SEGMENT_LOGITS = 512 };

/* What the first kernel finds out about a segment. Masses are sums of exponentials, with the
 * segment's largest logit taken from each logit. */
typedef struct Segment {
  float peak;
  int peak_token; /* the lowest that has it */
  float raw_mass;
  float mass;  /* at the row's temperature */
  float drawn; /* the logit of the token that wins the draw, with no filter */
  int drawn_token;
} Segment;

typedef struct SampleParams {
  const char *logits;
  long long stride;          /* in bytes */
  const float *temperatures; /* each of these may be null */
  const int *top_k;
  const float *top_p;
  const float *min_p;
  const unsigned long long *seeds;
  const void *positions;
  void *tokens;
  float *logprobs;
  Segment *segments; /* [m][segment_count] */
  int n;
  int segment_count;
  int has_int64_positions;
  int has_int64_tokens;
} SampleParams;

KERNEL_STATIC_ASSERT(sizeof(SampleParams) == 104, "host and device must agree on the layout");

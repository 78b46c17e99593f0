/* Chooses a token from each row of logits. See docs/layers.md.
 *
 * A row's token depends on its logits and its own parameters alone, so neither the batch nor a
 * graph's replay changes it. A logit of NaN counts as minus infinity. A row that has no other gives
 * token 0, with a log-probability of NaN. */
#ifndef CUBINET_SAMPLE_H
#define CUBINET_SAMPLE_H

#include "cubinet/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CUBINET_SAMPLE_INT64_TOKENS = 1,   /* tokens points to int64_t, not to int32_t */
  CUBINET_SAMPLE_INT64_POSITIONS = 2 /* positions does */
};

typedef struct cubinet_sample_args {
  uint32_t size;
  uint32_t flags;      /* CUBINET_SAMPLE_... */
  cubinet_dtype dtype; /* of the logits: CUBINET_FP16, _BF16 or _FP32 */
  int32_t m;           /* 0 does nothing */
  int32_t n;           /* the vocabulary's size: any, up to 2^24 */
  int32_t unused;      /* must be 0 */

  const void *logits;    /* [m][n] */
  int64_t logits_stride; /* 0 for n */
  void *tokens;          /* [m] */
  float *logprobs; /* [m], or null: each token's log-softmax, before temperature and filters */

  /* Each is [m], or null. Without temperatures all rows are greedy, and the rest must be null. The
   * filters apply in this order, after the temperature, and always keep the likeliest token. */
  const float *temperatures; /* 0 or less is greedy: the lowest of the likeliest tokens */
  const int32_t *top_k;      /* keeps the logits that reach the k-th largest; 0 or less keeps all */
  const float *top_p;        /* keeps a token if likelier ones have less than p of what is left */
  const float *min_p;        /* keeps a token that is at least p times as likely as the likeliest */
  const uint64_t *seeds;     /* required with temperatures */
  const void *positions;     /* with the seed, these decide the draw; null for zeros */

  void *workspace; /* aligned to 16 bytes; what it holds never matters */
  uint64_t workspace_bytes;
  const char *kernel_name;
} cubinet_sample_args;

/* Says what the call would launch; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_sample_match(const cubinet_sample_args *args,
                                                   const cubinet_device *device,
                                                   cubinet_plan *plan);

/* Enough workspace for this call, and for the same with any smaller m. */
CUBINET_EXPORT cubinet_status cubinet_sample_workspace(const cubinet_sample_args *args,
                                                       const cubinet_device *device, size_t *bytes);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_sample(const cubinet_sample_args *args, void *stream);

#ifdef __cplusplus
}
#endif

#endif

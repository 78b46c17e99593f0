/* The short causal convolution that comes before linear attention. For each channel,
 *
 *   out[t] = activation(bias + sum over i of weights[i] x[t - (width - 1) + i])
 *
 * where the inputs before a request's first token come from its state. See docs/recurrent.md. */
#ifndef CUBINET_CAUSAL_CONV_H
#define CUBINET_CAUSAL_CONV_H

#include "cubinet/states.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The start and the strides of x and out are multiples of 16 bytes. */
typedef struct cubinet_causal_conv_args {
  uint32_t size;
  uint32_t flags;      /* CUBINET_STATES_... */
  cubinet_dtype dtype; /* of x and out: CUBINET_FP16 or CUBINET_BF16 */
  int32_t channels;    /* a multiple of 8 */
  int32_t width;       /* 2 to 4 */
  int32_t activation;  /* CUBINET_ACTIVATION_NONE or _SILU */

  const void *x;    /* [tokens][channels] */
  int64_t x_stride; /* 0 for packed rows */
  void *out;        /* like x, and apart from it */
  int64_t out_stride;
  const void *weights;        /* [channels][width] */
  const void *bias;           /* [channels], or null */
  cubinet_dtype weight_dtype; /* of both: CUBINET_FP32, _FP16 or _BF16; 0 for dtype */

  /* A state holds the last state_len inputs, the oldest first. With `accepted`, request i takes its
   * width - 1 inputs from row accepted[i] - 1 on, and stores all but the first of them, followed by
   * its tokens. So it needs width - 2 rows more than it has tokens, or it gets NaN. */
  int32_t state_len; /* 0 for width - 1 */
  cubinet_states states;
  int64_t state_row_stride; /* both 0 for [state_len][channels] */
  int64_t state_channel_stride;
  const char *kernel_name;
} cubinet_causal_conv_args;

/* Says what the call would launch; see core.h. There is no workspace. */
CUBINET_EXPORT cubinet_status cubinet_causal_conv_match(const cubinet_causal_conv_args *args,
                                                        const cubinet_device *device,
                                                        cubinet_plan *plan);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_causal_conv(const cubinet_causal_conv_args *args,
                                                  void *stream);

#ifdef __cplusplus
}
#endif

#endif

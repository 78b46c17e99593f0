/* The kernels' parameters for what layer_args.h has checked and resolved. */
#ifndef CUBINET_LAYER_PARAMS_H
#define CUBINET_LAYER_PARAMS_H

#include "attention/params.h"
#include "cubinet/attention.h"

static inline RowParams row_params(const void *data, int64_t token_stride, int64_t head_stride,
                                   int64_t element_bytes) {
  return (RowParams){(char *)data, token_stride * element_bytes, head_stride * element_bytes};
}

/* log2 of the lanes that share a row: enough for its chunks, and at most a warp. */
static inline int lane_shift_for(int chunks) {
  return chunks > 16 ? 5 : chunks > 1 ? 32 - __builtin_clz((unsigned)chunks - 1) : 0;
}

/* The requests, their masks and the cache, less the pointers of bind_cache_memory. */
void fill_layer_params(const cubinet_attention_args *args, AttentionParams *params);

void bind_cache_memory(const cubinet_attention_args *args, AttentionParams *params);

#endif

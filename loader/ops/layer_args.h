/* Validates what attention and the cache write have in common: the shape, the requests' queries,
 * and the cache. Defaults are made explicit. */
#ifndef CUBINET_LAYER_ARGS_H
#define CUBINET_LAYER_ARGS_H

#include "cubinet/attention.h"

enum { MOST_Q_HEADS = 1 << 20, LARGEST_HEAD_DIM = 1 << 16 };

/* Makes v a copy of k, if the cache is latent. It comes first. */
cubinet_status resolve_latent_cache(cubinet_attention_args *args);

cubinet_status resolve_layer(cubinet_attention_args *args);

/* These two check what only a launch needs: pointers, and the size of the pool. They rely on no
 * default. */
cubinet_status check_cache_memory(const cubinet_attention_args *args);
cubinet_status check_request_memory(const cubinet_attention_args *args);

/* Comes after matching, so that a head dim without a kernel is not blamed on its strides. */
cubinet_status resolve_cache_strides(cubinet_attention_args *args);

#endif

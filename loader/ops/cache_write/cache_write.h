/* The parts of the cache write; cache_write.c puts them together. */
#pragma once

#include "cubinet/cache_write.h"
#include "ops/shared/layer.h"

static inline bool is_latent(const cubinet_cache_write_args *args) {
  return (args->flags & CUBINET_CACHE_WRITE_LATENT) != 0;
}

/* Whether a latent row comes from new_v and new_k. */
static inline bool joins_inputs(const cubinet_cache_write_args *args) {
  return is_latent(args) && args->new_v.data != NULL;
}

/* The same shape, requests and cache as arguments of attention; as they are, and resolved. */
cubinet_attention_args describe_layer(const cubinet_cache_write_args *args);
cubinet_status resolve_layer_of(const cubinet_cache_write_args *args,
                                cubinet_attention_args *layer);

cubinet_status resolve_write(void *args, bool *is_empty);
cubinet_status check_write_memory(const void *args);

/* Comes after matching, so that a head dim without a kernel is not blamed on its strides. */
cubinet_status resolve_write_strides(cubinet_cache_write_args *args, cubinet_attention_args *layer);

/* Validates a cache write, and makes its defaults explicit. */
#ifndef CUBINET_CACHE_WRITE_ARGS_H
#define CUBINET_CACHE_WRITE_ARGS_H

#include <stdbool.h>

#include "cubinet/cache_write.h"

typedef struct CacheWrite {
  cubinet_cache_write_args args;
  cubinet_attention_args layer; /* the same shape, requests and cache; only these are resolved */
} CacheWrite;

static inline bool is_latent(const cubinet_cache_write_args *args) {
  return (args->flags & CUBINET_CACHE_WRITE_LATENT) != 0;
}

/* Whether a latent row comes from new_v and new_k. */
static inline bool joins_inputs(const cubinet_cache_write_args *args) {
  return is_latent(args) && args->new_v.data != NULL;
}

/* Copies the caller's struct, and checks the shape and the options. */
cubinet_status read_cache_write(const cubinet_cache_write_args *theirs, CacheWrite *write);

/* As for attention; see attention_args.h. */
cubinet_status check_write_memory(const CacheWrite *write);
cubinet_status resolve_write_strides(CacheWrite *write);

#endif

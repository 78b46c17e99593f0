/* Chooses the kernels of an attention call, and which requests each serves. */
#ifndef CUBINET_ATTENTION_CHOICE_H
#define CUBINET_ATTENTION_CHOICE_H

#include "ops/attention/attention.h"

static inline int tile_rows(const KernelRow *row) {
  return row->properties[ATTENTION_TILE_ROWS].max;
}

static inline bool has_fine_scales(const cubinet_attention_args *args) {
  return args->k.scale_mode > CUBINET_SCALE_PER_HEAD || args->v.scale_mode > CUBINET_SCALE_PER_HEAD;
}

/* Sets the plan's two rows, and decode's most_queries and latent. */
cubinet_status choose_attention_kernels(const cubinet_attention_args *args,
                                        const cubinet_device *device, AttentionPlan *plan);

#endif

/* The parts of the attention operator; attention.c puts them together. */
#pragma once

#include "attention/params.h"
#include "operator.h"
#include "ops/shared/layer.h"

/* What a plan stores. Its workspace holds the partial results of split-KV, which append and then
 * decode use, their statistics, append's schedule, and decode's list of shared prefixes. */
typedef struct AttentionCall {
  AttentionParams params; /* of every launch */
  size_t values_offset;
  size_t stats_offset;
  size_t schedule_offset;
  size_t prefixes_offset;
} AttentionCall;

typedef struct AttentionChoice {
  const KernelRow *append; /* null if every request goes to the decode kernel */
  const KernelRow *decode; /* null if every request goes to the append kernel */
  int decode_queries;      /* the most of a request that it serves */
  bool is_latent;          /* it is a latent kernel, which divides a batch in the same way */
} AttentionChoice;

static inline int tile_rows(const KernelRow *row) {
  return PROPERTIES(Attention, row)->tile_rows.max;
}

static inline int finest_scales(const cubinet_attention_args *args) {
  return (int)(args->k.scale_mode > args->v.scale_mode ? args->k.scale_mode : args->v.scale_mode);
}

/* args.c */
cubinet_status resolve_attention(void *args, bool *is_empty);
cubinet_status resolve_attention_strides(cubinet_attention_args *args);

/* choice.c: the kernels, and which requests each serves. */
cubinet_status choose_attention_kernels(const cubinet_attention_args *args,
                                        const cubinet_device *device, AttentionChoice *choice);

/* plan.c: the launches and the workspace. The parameters have the layer and the output already. */
cubinet_status plan_attention_launches(const cubinet_attention_args *args, AttentionChoice choice,
                                       AttentionCall *call, Plan *plan);

/* validate.c: names the first request that the kernels would give NaN. */
cubinet_status validate_requests(const Plan *plan);

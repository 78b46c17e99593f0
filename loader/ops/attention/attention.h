/* The parts of the attention operator; attention.c puts them together. */
#pragma once

#include "attention/sparse/params.h"
#include "operator.h"
#include "ops/shared/layer.h"

/* The launch that makes a sparse call's tables, with their places in the workspace. */
typedef struct ListCall {
  ListParams params;
  size_t lengths, k_tables, v_tables, queries; /* the last two are 0 if there are none */
} ListCall;

/* What a plan stores. Its workspace holds the partial results of split-KV, which append and then
 * decode use, their statistics, append's schedule, and decode's list of shared prefixes. */
typedef struct AttentionCall {
  AttentionParams params; /* of every launch */
  SparseRows rows;        /* the two together are SparseLatentParams */
  ListCall *lists;        /* null unless the call is sparse */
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
  bool has_lists;          /* its requests are lists, which are not searched for shared pages */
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

/* The same for lists into the caches of attention/sparse/rows.cuh. */
cubinet_status choose_sparse_latent_kernel(const cubinet_attention_args *args,
                                           const cubinet_device *device, AttentionChoice *choice);

/* params.c: the parameters, but for those that depend on the kernels; and their addresses. */
void fill_attention_params(const cubinet_attention_args *args, AttentionParams *params);
void bind_attention(const cubinet_attention_args *args, Plan *plan);

/* sparse_args.c and sparse.c: a call with lists of keys, or over rows that have their own scales.
 */
static inline bool is_sparse(const cubinet_attention_args *args) {
  return args->selected != NULL || args->row_format != 0;
}
cubinet_status resolve_lists(cubinet_attention_args *args);
cubinet_status plan_sparse(cubinet_attention_args *args, Plan *plan);
void bind_sparse(const cubinet_attention_args *args, AttentionCall *call);

/* Whether its keys are found through lengths and tables. */
static inline bool has_requests(const cubinet_attention_args *args) {
  return !(args->flags & CUBINET_ATTENTION_SELECTED_SLOTS) || args->second_cache != NULL;
}

/* plan.c: the launches and the workspace. The parameters have the layer and the output already. */
cubinet_status plan_attention_launches(const cubinet_attention_args *args, AttentionChoice choice,
                                       AttentionCall *call, Plan *plan);

/* validate.c: names the first request that the kernels would give NaN. */
cubinet_status validate_requests(const Plan *plan);

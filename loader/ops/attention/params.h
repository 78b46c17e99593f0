/* Turns a checked call into the kernels' parameters. */
#ifndef CUBINET_OPS_ATTENTION_PARAMS_H
#define CUBINET_OPS_ATTENTION_PARAMS_H

#include "ops/attention/attention.h"

/* The strides of `args` have been resolved. */
void fill_attention_params(const cubinet_attention_args *args, const AttentionPlan *plan,
                           AttentionParams *params);

/* The part of that which differs between a model's layers; see attention_memo.h. */
void bind_attention_memory(const cubinet_attention_args *args, const AttentionPlan *plan,
                           AttentionParams *params);

#endif

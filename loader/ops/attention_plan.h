/* Chooses the kernels, the grid and the workspace of an attention call. */
#ifndef CUBINET_ATTENTION_PLAN_H
#define CUBINET_ATTENTION_PLAN_H

#include "attention/params.h"
#include "cubinet/attention.h"
#include "plan.h"

typedef struct AttentionPlan {
  Plan plan;
  int heads_per_block;
  int step_tokens;
  int cut; /* CUT_... */
  int slots_per_request;
  size_t stats_offset; /* in the workspace, which starts with the partial values */
} AttentionPlan;

cubinet_status plan_attention(const cubinet_attention_args *args, const cubinet_device *device,
                              AttentionPlan *result);

void log_attention(const cubinet_attention_args *args, const AttentionPlan *plan);

#endif

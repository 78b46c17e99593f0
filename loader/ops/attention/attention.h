/* The kernels, the grids and the workspace of an attention call. */
#ifndef CUBINET_ATTENTION_PLAN_H
#define CUBINET_ATTENTION_PLAN_H

#include "attention/params.h"
#include "cubinet/attention.h"
#include "plan.h"

typedef struct DecodePlan {
  const KernelRow *row; /* null if every request goes to the append kernel */
  int most_queries;     /* of a request that it serves */
  bool latent;          /* it is a latent kernel, which divides a batch in the same way */
  int group_rows;       /* of a KV head, that the grid's x covers */
  int lap_shift;
  int rows_per_block;
  int combined_rows; /* by each block of a latent kernel's helper */
  int shares;
  int cut; /* CUT_... */
  int slots_per_request;
} DecodePlan;

typedef struct AppendPlan {
  const KernelRow *row; /* null if every request goes to the decode kernel */
  int blocks;
  int slots;
  int request_items; /* as in AppendParams */
} AppendPlan;

/* The workspace holds partial values, which append and then decode use, their statistics, and
 * append's schedule. */
typedef struct AttentionPlan {
  Plan plan;
  DecodePlan decode;
  AppendPlan append;
  int has_options; /* these two as in AttentionParams */
  int kv_room;
  size_t stats_offset;
  size_t schedule_offset;
} AttentionPlan;

static inline bool shapes_output(const cubinet_attention_args *args) {
  return args->out_min != 0 || args->out_max != 0 || args->out_dtype != args->dtype ||
         args->out_scale != 0 || args->out_shift || args->out_smooth;
}

cubinet_status plan_attention(const cubinet_attention_args *args, const cubinet_device *device,
                              AttentionPlan *result);

void log_attention(const cubinet_attention_args *args, const AttentionPlan *plan);

#endif

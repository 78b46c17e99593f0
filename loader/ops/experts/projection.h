/* What grouped_gemm and moe share: a schedule of tiles, and projections that follow it. Each is
 * checked, timed and described as the GEMM of one expert. */
#pragma once

#include "cubinet/grouped_gemm.h"
#include "ops/gemm/gemm.h"

typedef struct Projection {
  const char *name; /* of its weights among the arguments */
  const cubinet_expert_weights *weights;
  cubinet_gemm_args gemm; /* of which the caller sets the types, the shape, x and y */
  bool is_gated;          /* by a second matrix of that shape */
} Projection;

/* NOLINTBEGIN(bugprone-macro-parentheses): it names a member. */
#define EXPERT_OPERANDS(matrix)                                                                    \
  REQUIRED(matrix.w, 16), OPTIONAL(matrix.scales.data, 4), OPTIONAL(matrix.bias, 2)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Completes `gemm`. */
cubinet_status resolve_projection(Projection *projection, int experts);
cubinet_status check_projection_memory(const Projection *projection);

/* The rows of a call, over all experts. */
typedef struct Load {
  int experts;
  int most_rows;
  float usual_rows;
  bool is_invariant;
  bool is_portable;
  const char *kernel_name; /* or null */
  bool sorts;              /* the rows name their experts */
  bool has_one_token;      /* whose choices are the rows */
} Load;

enum { MOST_PROJECTIONS = 2 };

/* Adds the schedule's launch, and those of the resolved projections, which get one size of tile so
 * that they can share it. Stores `schedule` and each of `params`; the caller adds what is its own.
 * For one token there may be no schedule to launch, and the plan's main launch is then its first.
 */
cubinet_status plan_projections(const Projection *projections, int count, const Load *load,
                                Plan *plan, ScheduleParams **schedule, GroupedParams **params);

/* The workspace starts with the tiles and then the slots, which take at most so many bytes. */
size_t most_schedule_bytes(int experts, int rows);

static inline bool has_schedule(const Plan *plan) {
  return plan->main_launch > 0;
}

void bind_schedule(ScheduleParams *schedule, void *workspace);

/* Binds the weights, and the schedule that has been bound. With a gate, `gates` are laid out as
 * `weights` are; otherwise they are null. */
cubinet_status bind_projection(const cubinet_expert_weights *weights,
                               const cubinet_expert_weights *gates, cubinet_dtype dtype,
                               const ScheduleParams *schedule, const Launch *launch);

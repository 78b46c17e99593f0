/* The GEMM's cost model, as a module that fit.py loads. */
#include <stdlib.h>
#include <string.h>

#include "cubinet/cubinet.h"
#include "match.h"
#include "ops/gemm/model.h"

extern const Operator gemm_operator;

typedef struct Timing {
  const char *kernel, *weight, *x;
  int group_size, m, n, k, parts;
} Timing;

/* A timing, resolved once for the fit's thousands of predictions. */
typedef struct Candidate {
  cubinet_gemm_args args;
  GemmProblem problem;
  GemmLayout layout;
} Candidate;

static Candidate *candidates;

static cubinet_dtype dtype_named(const char *name) {
  cubinet_dtype dtype = CUBINET_MXFP4;
  while (dtype > 0 && strcmp(cubinet_dtype_name(dtype), name) != 0)
    --dtype;
  return dtype;
}

static cubinet_status resolve(const Timing *timing, const cubinet_device *device,
                              Candidate *result) {
  cubinet_gemm_args args = {.size = sizeof args,
                            .dtype = CUBINET_BF16,
                            .x_dtype = dtype_named(timing->x),
                            .w_dtype = dtype_named(timing->weight),
                            .m = timing->m,
                            .n = timing->n,
                            .k = timing->k,
                            .k_parts = timing->parts,
                            .kernel_name = timing->kernel};
  const cubinet_pack_args weights = {.size = sizeof weights,
                                     .dtype = args.dtype,
                                     .w_dtype = args.w_dtype,
                                     .n = args.n,
                                     .k = args.k,
                                     .group_size = timing->group_size};
  if (args.w_dtype != CUBINET_E4M3 && args.w_dtype != args.x_dtype)
    TRY(cubinet_pack_query(&weights, &args.w_packing, &(size_t){0}));
  args.flags = args.x_dtype == CUBINET_INT8 ? CUBINET_GEMM_ROW_SCALES : 0;
  TRY(read_call(&gemm_operator, &args, &result->args, false));
  Plan plan;
  start_plan(&plan, device, NULL, false);
  TRY(plan_gemm(&result->args, &plan));
  result->problem = gemm_problem(&result->args, device->sm_count);
  result->layout = tile_problem(&result->problem, plan.launches[plan.main_launch].row);
  return CUBINET_OK;
}

CUBINET_EXPORT cubinet_status load_timings(int sm, int sm_count, const Timing *timings, int count) {
  cubinet_device device = {.size = sizeof device};
  TRY(cubinet_device_model(sm, &device));
  device.sm_count = sm_count;
  free(candidates);
  if ((candidates = calloc((size_t)count, sizeof *candidates)) == NULL)
    return FAIL(CUBINET_OUT_OF_MEMORY, "no memory for %d timings", count);
  for (int i = 0; i < count; ++i)
    TRY(resolve(&timings[i], &device, &candidates[i]));
  return CUBINET_OK;
}

/* Sets the nanoseconds that the model, with these numbers, gives the loaded timings of `indices`.
 */
CUBINET_EXPORT void predict(const GemmCosts *costs, const int *indices, int count, float *times) {
  gemm_costs = *costs;
  for (int i = 0; i < count; ++i) {
    const Candidate *candidate = &candidates[indices[i]];
    GemmLayout layout = candidate->layout;
    backend_of(layout.row)->time(&candidate->problem, &layout);
    times[i] = layout.nanoseconds;
  }
}

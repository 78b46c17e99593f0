/* The GEMM's cost model, as a module that fit.py loads. */
#include <string.h>

#include "cubinet/cubinet.h"
#include "ops/gemm/model.h"

extern const Operator gemm_operator;

typedef struct Timing {
  const char *kernel, *weight, *x;
  int group_size, m, n, k, parts;
} Timing;

static cubinet_dtype dtype_named(const char *name) {
  cubinet_dtype dtype = CUBINET_MXFP4;
  while (dtype > 0 && strcmp(cubinet_dtype_name(dtype), name) != 0)
    --dtype;
  return dtype;
}

static cubinet_status predict_one(const Timing *timing, const cubinet_device *device, float *time) {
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
  cubinet_gemm_args resolved;
  Plan plan;
  start_plan(&plan, device, NULL, false);
  TRY(read_call(&gemm_operator, &args, &resolved, false));
  TRY(plan_gemm(&resolved, &plan));
  *time = ((const GemmCall *)plan.storage)->nanoseconds;
  return CUBINET_OK;
}

/* Sets the nanoseconds that the model, with these numbers, gives each timing. */
CUBINET_EXPORT cubinet_status predict(const GemmCosts *costs, int sm, int sm_count,
                                      const Timing *timings, int count, float *times) {
  cubinet_device device = {.size = sizeof device};
  TRY(cubinet_device_model(sm, &device));
  device.sm_count = sm_count;
  gemm_costs = *costs;
  for (int i = 0; i < count; ++i)
    TRY(predict_one(&timings[i], &device, &times[i]));
  return CUBINET_OK;
}

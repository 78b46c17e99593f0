/* The GEMM's cost model, as a module that fit.py loads. */
#include "ops/gemm/model.h"

extern const Operator gemm_operator;

/* Sets the model's time in ns for each request, which forces a kernel and its parts of K. */
CUBINET_EXPORT cubinet_status predict(const GemmCosts *costs, const cubinet_device *device,
                                      const cubinet_gemm_args *requests, int count, float *times) {
  gemm_costs = *costs;
  for (int i = 0; i < count; ++i) {
    cubinet_gemm_args args;
    Plan plan = {.device = device};
    TRY(read_call(&gemm_operator, &requests[i], &args, false));
    TRY(plan_gemm(&args, &plan));
    times[i] = ((const GemmCall *)plan.storage)->nanoseconds;
  }
  return CUBINET_OK;
}

/* What every call goes through: the lock, the count and the injected failure. */
#include <pthread.h>

#include "driver/state.h"

SimCounts counts;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static long failing_call;
static DriverResult failure;
static const char *failed;

DriverResult begin_call(const char *function) {
  pthread_mutex_lock(&lock);
  if (++counts.calls != failing_call)
    return DRIVER_SUCCESS;
  failed = function;
  return failure;
}

void end_call(const DriverResult *begun) {
  (void)begun;
  pthread_mutex_unlock(&lock);
}

DriverResult cuGetErrorName(DriverResult result, const char **name) {
#define NAME_RESULT(symbol, value)                                                                 \
  case value:                                                                                      \
    *name = "CUDA_" #symbol;                                                                       \
    return DRIVER_SUCCESS;
  switch (result) {
    DRIVER_RESULTS(NAME_RESULT)
    SIM_RESULTS(NAME_RESULT)
  default:
    *name = NULL;
    return DRIVER_ERROR_INVALID_VALUE;
  }
}

static SimCounts read_counts(void) {
  pthread_mutex_lock(&lock);
  SimCounts copy = counts;
  pthread_mutex_unlock(&lock);
  copy.stack_depth = context_stack_depth();
  return copy;
}

static void fail_call(long nth, unsigned result) {
  pthread_mutex_lock(&lock);
  failing_call = counts.calls + nth;
  failure = result;
  failed = NULL;
  pthread_mutex_unlock(&lock);
}

static const char *failed_function(void) {
  return failed;
}

const SimControl cubinet_sim_control = {read_counts, fail_call, failed_function};

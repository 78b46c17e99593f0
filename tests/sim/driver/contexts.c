/* Contexts, and each thread's stack of them. A new context takes the address of a destroyed one,
 * and a primary context keeps its address through a reset, so only the id tells them apart. */
#include "driver/state.h"

enum { MOST_CONTEXTS = MOST_DEVICES + 32, DEEPEST_STACK = 32 };

static Context contexts[MOST_CONTEXTS]; /* the primary ones first */
static unsigned long long last_id;
static _Thread_local Context *stack[DEEPEST_STACK];
static _Thread_local int depth;

int context_stack_depth(void) {
  return depth;
}

static Context *top(void) {
  return depth > 0 ? stack[depth - 1] : NULL;
}

static DriverResult check_alive(const Context *context) {
  REQUIRE(context != NULL, INVALID_CONTEXT);
  REQUIRE(context->id != 0, CONTEXT_IS_DESTROYED);
  return DRIVER_SUCCESS;
}

DriverResult current_context(Context **context) {
  *context = top();
  PASS_ON(check_alive(*context));
  return (*context)->fault;
}

static DriverResult push(Context *context) {
  PASS_ON(check_alive(context));
  REQUIRE(depth < DEEPEST_STACK, OUT_OF_MEMORY);
  stack[depth++] = context;
  return DRIVER_SUCCESS;
}

static void bring_to_life(Context *context, int device) {
  *context = (Context){.id = ++last_id, .device = device, .retains = context->retains};
}

static void destroy(Context *context) {
  destroy_objects_of(context);
  context->id = 0;
}

DriverResult cuCtxCreate_v2(DriverContext *result, unsigned flags, int device) {
  BEGIN_CALL();
  REQUIRE(flags == 0, NOT_SUPPORTED);
  REQUIRE(device_at(device) != NULL, INVALID_DEVICE);
  for (Context *context = contexts + MOST_DEVICES; context < contexts + MOST_CONTEXTS; ++context)
    if (context->id == 0) {
      bring_to_life(context, device);
      *result = context;
      return push(context);
    }
  return DRIVER_ERROR_OUT_OF_MEMORY;
}

DriverResult cuCtxDestroy_v2(DriverContext context) {
  BEGIN_CALL();
  PASS_ON(check_alive(context));
  REQUIRE(context >= contexts + MOST_DEVICES, INVALID_CONTEXT);
  destroy(context);
  depth -= top() == context;
  return DRIVER_SUCCESS;
}

DriverResult cuDevicePrimaryCtxRetain(DriverContext *context, int device) {
  BEGIN_CALL();
  REQUIRE(device_at(device) != NULL, INVALID_DEVICE);
  *context = &contexts[device];
  if (contexts[device].id == 0)
    bring_to_life(*context, device);
  ++contexts[device].retains;
  ++counts.primary_retains;
  return DRIVER_SUCCESS;
}

DriverResult cuDevicePrimaryCtxRelease_v2(int device) {
  BEGIN_CALL();
  REQUIRE(device_at(device) != NULL, INVALID_DEVICE);
  REQUIRE(contexts[device].retains > 0, INVALID_CONTEXT);
  --counts.primary_retains;
  if (--contexts[device].retains == 0)
    destroy(&contexts[device]);
  return DRIVER_SUCCESS;
}

DriverResult cuDevicePrimaryCtxReset_v2(int device) {
  BEGIN_CALL();
  REQUIRE(device_at(device) != NULL, INVALID_DEVICE);
  destroy(&contexts[device]);
  return DRIVER_SUCCESS;
}

DriverResult cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  BEGIN_CALL();
  REQUIRE(device_at(device) != NULL, INVALID_DEVICE);
  *flags = 0;
  *active = contexts[device].id != 0;
  return DRIVER_SUCCESS;
}

DriverResult cuCtxGetCurrent(DriverContext *context) {
  BEGIN_CALL();
  *context = top();
  return DRIVER_SUCCESS;
}

DriverResult cuCtxSetCurrent(DriverContext context) {
  BEGIN_CALL();
  depth -= depth > 0;
  return context != NULL ? push(context) : DRIVER_SUCCESS;
}

DriverResult cuCtxPushCurrent_v2(DriverContext context) {
  BEGIN_CALL();
  return push(context);
}

DriverResult cuCtxPopCurrent_v2(DriverContext *context) {
  BEGIN_CALL();
  REQUIRE(depth > 0, INVALID_CONTEXT);
  *context = stack[--depth];
  return DRIVER_SUCCESS;
}

DriverResult cuCtxGetId(DriverContext context, unsigned long long *id) {
  BEGIN_CALL();
  const Context *meant = context != NULL ? context : top();
  PASS_ON(check_alive(meant));
  *id = meant->id;
  return DRIVER_SUCCESS;
}

DriverResult cuCtxGetDevice(int *device) {
  BEGIN_CONTEXT_CALL();
  *device = context->device;
  return DRIVER_SUCCESS;
}

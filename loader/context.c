#include "context.h"

#include <stdint.h>

cubinet_status with_active_primary(int ordinal, cubinet_status (*use)(DriverContext, void *),
                                   void *data) {
  int handle = 0, active = 0;
  unsigned flags = 0;
  DriverContext primary = NULL;
  TRY(DRIVER_CALL(cuDeviceGet, &handle, ordinal));
  TRY(DRIVER_CALL(cuDevicePrimaryCtxGetState, handle, &flags, &active));
  if (!active)
    return CUBINET_OK;
  TRY(DRIVER_CALL(cuDevicePrimaryCtxRetain, &primary, handle));
  const cubinet_status status = use(primary, data);
  return DRIVER_UNDO(status, cuDevicePrimaryCtxRelease_v2, handle);
}

/* The context stays alive for the call, since the call's memory needs whoever holds it. */
static cubinet_status take_as_owner(DriverContext primary, void *owner) {
  *(DriverContext *)owner = primary;
  return CUBINET_OK;
}

/* Leaves `value` alone if the memory has no such attribute. */
static cubinet_status read_attribute(const void *memory, unsigned attribute, void *value) {
  const DriverResult result = driver.cuPointerGetAttribute(value, attribute, (uintptr_t)memory);
  if (result == DRIVER_ERROR_INVALID_VALUE || result == DRIVER_ERROR_INVALID_CONTEXT)
    return CUBINET_OK;
  return driver_status("cuPointerGetAttribute", result);
}

/* Mapped and stream-ordered memory belongs to a device, and to no context. The CUDA runtime would
 * use that device's primary context. */
static cubinet_status find_owner(const void *memory, DriverContext *owner) {
  int ordinal = -1;
  *owner = NULL;
  if (memory != NULL)
    TRY(read_attribute(memory, DRIVER_POINTER_ATTRIBUTE_CONTEXT, owner));
  if (memory != NULL && *owner == NULL)
    TRY(read_attribute(memory, DRIVER_POINTER_ATTRIBUTE_DEVICE_ORDINAL, &ordinal));
  if (ordinal >= 0)
    TRY(with_active_primary(ordinal, take_as_owner, owner));
  if (*owner != NULL)
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT,
              "stream is a default stream, and this thread has no current CUDA context; make one "
              "current (cudaSetDevice does), or pass a stream that was created in one");
}

cubinet_status enter_context(void *stream, const void *memory, ContextScope *scope) {
  TRY(open_driver());
  DriverContext current = NULL;
  TRY(DRIVER_CALL(cuCtxGetCurrent, &current));
  DriverContext wanted = current;
  if ((uintptr_t)stream > DRIVER_LAST_DEFAULT_STREAM)
    TRY(DRIVER_CALL(cuStreamGetCtx, stream, &wanted));
  else if (current == NULL)
    TRY(find_owner(memory, &wanted));

  *scope = (ContextScope){.stream = stream, .pushed = wanted != current};
  if (scope->pushed)
    TRY(DRIVER_CALL(cuCtxPushCurrent_v2, wanted));
  const cubinet_status status = find_context_state(wanted, &scope->state);
  return status == CUBINET_OK ? status : leave_context(scope, status);
}

cubinet_status leave_context(const ContextScope *scope, cubinet_status status) {
  if (!scope->pushed)
    return status;
  DriverContext popped = NULL;
  return DRIVER_UNDO(status, cuCtxPopCurrent_v2, &popped);
}

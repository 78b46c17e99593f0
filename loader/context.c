#include "context.h"

#include <stdint.h>

static cubinet_status find_owner(const void *memory, DriverContext *owner) {
  if (memory != NULL &&
      driver.cuPointerGetAttribute(owner, DRIVER_POINTER_ATTRIBUTE_CONTEXT, (uintptr_t)memory) ==
          DRIVER_SUCCESS &&
      *owner != NULL)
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

/* Finds the context that a call belongs to, and makes it current for as long as the call lasts. */
#pragma once

#include "modules.h"

typedef struct ContextScope {
  ContextState *state;
  DriverStream stream;
  bool pushed;
} ContextScope;

/* Calls use(context, data) while holding the GPU's primary context, unless nobody has started it.
 */
cubinet_status with_active_primary(int ordinal, cubinet_status (*use)(DriverContext, void *),
                                   void *data);

/* The context is the stream's. For a default stream it is the current one or, if there is none,
 * that which allocated `memory` (which may be null), or else the primary one of its GPU. */
cubinet_status enter_context(void *stream, const void *memory, ContextScope *scope);

/* Restores the thread's own context. Returns `status` unless that is CUBINET_OK and this fails. */
cubinet_status leave_context(const ContextScope *scope, cubinet_status status);

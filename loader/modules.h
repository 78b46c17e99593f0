/* The kernels that are loaded, for each context. */
#pragma once

#include "driver.h"
#include "table.h"

/* What the library keeps for one context. It lives until cubinet_shutdown. */
typedef struct ContextState ContextState;

/* `context` must be current for these three. */
cubinet_status find_context_state(DriverContext context, ContextState **state);
cubinet_status load_kernel(ContextState *state, const KernelRow *row, DriverFunction *function);
cubinet_status unload_kernels(DriverContext context);

const cubinet_device *context_device(const ContextState *state);

/* No other context ever has it. */
unsigned long long context_id(const ContextState *state);

bool has_context_states(void);

/* Frees host memory only, and makes no driver call. */
void forget_context_states(void);

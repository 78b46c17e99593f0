/* Loading kernels ahead of need, and unloading them. */
#include <fnmatch.h>
#include <string.h>

#include "compatibility.h"
#include "context.h"
#include "match.h"

static cubinet_status preload_helpers(ContextState *state, const KernelRow *main) {
  for (int i = 0; i < kernel_table.row_count; ++i) {
    const KernelRow *row = &kernel_table.rows[i];
    DriverFunction function = NULL;
    if (row->property_count != 0 || strcmp(row->group->op, main->group->op) != 0 ||
        !is_selectable(row, context_device(state)))
      continue;
    TRY(find_helper(main, row->group->role, context_device(state), &row));
    TRY(load_kernel(state, row, &function));
  }
  return CUBINET_OK;
}

static cubinet_status preload_matches(ContextState *state, const char *pattern) {
  const cubinet_device *device = context_device(state);
  bool any_selectable = false;
  const KernelGroup *last_group = NULL;
  for (int i = 0; i < kernel_table.row_count; ++i) {
    const KernelRow *row = &kernel_table.rows[i];
    if (!is_selectable(row, device))
      continue;
    any_selectable = true;
    if (pattern != NULL && fnmatch(pattern, row->name, 0) != 0)
      continue;
    DriverFunction function = NULL;
    TRY(load_kernel(state, row, &function));
    if (row->group != last_group)
      TRY(preload_helpers(state, row));
    last_group = row->group;
  }
  if (!any_selectable)
    return refuse_gpu(device->sm);
  if (last_group == NULL)
    return FAIL(CUBINET_INVALID_ARGUMENT, "pattern \"%.100s\" matches no kernel for sm_%d%s",
                pattern, device->sm, filter_note().text);
  return CUBINET_OK;
}

cubinet_status cubinet_preload(const char *pattern, void *stream) {
  ContextScope scope;
  TRY(enter_context(stream, NULL, &scope));
  return leave_context(&scope, preload_matches(scope.state, pattern));
}

static cubinet_status unload_in_primary(DriverContext primary, void *unused) {
  (void)unused;
  TRY(DRIVER_CALL(cuCtxPushCurrent_v2, primary));
  return leave_context(&(ContextScope){.pushed = true}, unload_kernels(primary));
}

/* The driver cannot say whether some other context still exists, and the handle of one that does
 * not is dangling. So only contexts that can be found afresh are touched. */
cubinet_status cubinet_shutdown(void) {
  if (!has_context_states())
    return CUBINET_OK;
  DriverContext current = NULL;
  unsigned long long id = 0;
  TRY(DRIVER_CALL(cuCtxGetCurrent, &current));
  const DriverResult found = current != NULL ? driver.cuCtxGetId(current, &id) : DRIVER_SUCCESS;
  if (current != NULL && found != DRIVER_ERROR_CONTEXT_IS_DESTROYED) {
    TRY(driver_status("cuCtxGetId", found));
    TRY(unload_kernels(current));
  }
  int count = 0;
  TRY(DRIVER_CALL(cuDeviceGetCount, &count));
  for (int ordinal = 0; ordinal < count; ++ordinal)
    TRY(with_active_primary(ordinal, unload_in_primary, NULL));
  forget_context_states();
  return CUBINET_OK;
}

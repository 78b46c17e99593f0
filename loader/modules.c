/* States are keyed by context id. A context's address is reused once it is destroyed or reset, and
 * its modules are gone by then; an id never recurs.
 *
 * A warm call takes no lock: states and functions are published once, complete, and never change
 * until shutdown. */
#include "modules.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "device.h"

typedef struct LoadedKernel {
  _Atomic(DriverFunction) function;
  DriverModule module;
} LoadedKernel;

struct ContextState {
  ContextState *next;
  unsigned long long id;
  cubinet_device device;
  LoadedKernel kernels[]; /* one for each row */
};

static _Atomic(ContextState *) states;
static pthread_mutex_t change_lock = PTHREAD_MUTEX_INITIALIZER;

static ContextState *known_state(unsigned long long id) {
  ContextState *state = atomic_load_explicit(&states, memory_order_acquire);
  while (state != NULL && state->id != id)
    state = state->next;
  return state;
}

static cubinet_status add_state(unsigned long long id, ContextState **result) {
  cubinet_device device;
  TRY(describe_current_device(&device));
  ContextState *state =
      calloc(1, sizeof *state + (size_t)kernel_table.row_count * sizeof(LoadedKernel));
  if (state == NULL)
    return FAIL(CUBINET_OUT_OF_MEMORY, "no host memory for a context's list of kernels");
  state->next = atomic_load(&states);
  state->id = id;
  state->device = device;
  atomic_store(&states, state);
  *result = state;
  return CUBINET_OK;
}

cubinet_status find_context_state(DriverContext context, ContextState **state) {
  unsigned long long id = 0;
  TRY(DRIVER_CALL(cuCtxGetId, context, &id));
  if ((*state = known_state(id)) != NULL)
    return CUBINET_OK;
  pthread_mutex_lock(&change_lock);
  const cubinet_status status = (*state = known_state(id)) ? CUBINET_OK : add_state(id, state);
  pthread_mutex_unlock(&change_lock);
  return status;
}

const cubinet_device *context_device(const ContextState *state) {
  return &state->device;
}

unsigned long long context_id(const ContextState *state) {
  return state->id;
}

static cubinet_status load_image(const KernelRow *row, const void *image, DriverModule *module) {
  const DriverResult result = driver.cuModuleLoadData(module, image);
  switch (result) {
  case DRIVER_ERROR_INVALID_IMAGE:
  case DRIVER_ERROR_NO_BINARY_FOR_GPU:
  case DRIVER_ERROR_INVALID_PTX:
  case DRIVER_ERROR_UNSUPPORTED_PTX_VERSION:
  case DRIVER_ERROR_INVALID_SOURCE:
    return FAIL(
        CUBINET_BAD_IMAGE,
        "the driver refused %s with %s. It was compiled by CUDA %d.%d and the driver "
        "serves CUDA %d.%d: update the driver, or build cubinet with an NVRTC that it serves",
        row->name, driver_error_name(result), row->compiler_version / 1000,
        row->compiler_version % 1000 / 10, driver.version / 1000, driver.version % 1000 / 10);
  default:
    return driver_status("cuModuleLoadData", result);
  }
}

static cubinet_status load_module(const KernelRow *row, DriverModule *module) {
  char *image = calloc(1, row->image_bytes + 1); /* PTX ends at a zero byte */
  if (image == NULL)
    return FAIL(CUBINET_OUT_OF_MEMORY, "no host memory to unpack %s", row->name);
  cubinet_status status = unpack_image(row, image);
  if (status == CUBINET_OK)
    status = load_image(row, image, module);
  free(image);
  return status;
}

static cubinet_status prepare_function(const KernelRow *row, DriverModule module,
                                       DriverFunction *function) {
  TRY(DRIVER_CALL(cuModuleGetFunction, function, module, row->name));
  return DRIVER_CALL(cuFuncSetAttribute, *function,
                     DRIVER_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, row->shared_bytes);
}

static cubinet_status add_kernel(LoadedKernel *kernel, const KernelRow *row,
                                 DriverFunction *function) {
  DriverModule module = NULL;
  TRY(load_module(row, &module));
  const cubinet_status status = prepare_function(row, module, function);
  if (status != CUBINET_OK)
    return DRIVER_UNDO(status, cuModuleUnload, module);
  kernel->module = module;
  atomic_store(&kernel->function, *function);
  return CUBINET_OK;
}

cubinet_status load_kernel(ContextState *state, const KernelRow *row, DriverFunction *function) {
  LoadedKernel *kernel = &state->kernels[row_index(row)];
  if ((*function = atomic_load_explicit(&kernel->function, memory_order_acquire)) != NULL)
    return CUBINET_OK;
  pthread_mutex_lock(&change_lock);
  *function = atomic_load(&kernel->function);
  const cubinet_status status = *function != NULL ? CUBINET_OK : add_kernel(kernel, row, function);
  pthread_mutex_unlock(&change_lock);
  return status;
}

cubinet_status unload_kernels(DriverContext context) {
  unsigned long long id = 0;
  TRY(DRIVER_CALL(cuCtxGetId, context, &id));
  ContextState *state = known_state(id);
  for (int i = 0; state != NULL && i < kernel_table.row_count; ++i) {
    LoadedKernel *kernel = &state->kernels[i];
    if (atomic_load(&kernel->function) != NULL) {
      TRY(DRIVER_CALL(cuModuleUnload, kernel->module));
      atomic_store(&kernel->function, NULL);
    }
  }
  return CUBINET_OK;
}

bool has_context_states(void) {
  return atomic_load(&states) != NULL;
}

void forget_context_states(void) {
  for (ContextState *state = atomic_exchange(&states, NULL), *next; state != NULL; state = next) {
    next = state->next;
    free(state);
  }
}

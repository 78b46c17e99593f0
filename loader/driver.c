#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#include "sized.h"

Driver driver;

static atomic_bool is_open;
static pthread_mutex_t open_lock = PTHREAD_MUTEX_INITIALIZER;

const char *driver_error_name(DriverResult result) {
  const char *name = NULL;
  driver.cuGetErrorName(result, &name);
  return name != NULL ? name : "an unknown error";
}

static cubinet_status bind_functions(void *library) {
#define DRIVER_SLOT(name, ...) {#name, offsetof(Driver, name)},
  static const struct {
    const char *name;
    size_t offset;
  } slots[] = {DRIVER_FUNCTIONS(DRIVER_SLOT)};
  for (size_t i = 0; i < sizeof slots / sizeof *slots; ++i) {
    void *address = dlsym(library, slots[i].name);
    if (address == NULL)
      return FAIL(CUBINET_NO_DRIVER,
                  "the NVIDIA driver is too old: it has no %s; install one for CUDA 12 or later",
                  slots[i].name);
    memcpy((char *)&driver + slots[i].offset, &address, sizeof address);
  }
  return CUBINET_OK;
}

/* The driver is never closed: it does not survive being unloaded once it has started. */
static cubinet_status start_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == NULL)
    return FAIL(CUBINET_NO_DRIVER, "the NVIDIA driver was not found (%s)", dlerror());
  TRY(bind_functions(library));
  const DriverResult result = driver.cuInit(0);
  if (result != DRIVER_SUCCESS)
    return FAIL(CUBINET_NO_DRIVER, "the NVIDIA driver has no usable GPU: cuInit failed with %s",
                driver_error_name(result));
  return DRIVER_CALL(cuDriverGetVersion, &driver.version);
}

cubinet_status open_driver(void) {
  if (atomic_load_explicit(&is_open, memory_order_acquire))
    return CUBINET_OK;
  pthread_mutex_lock(&open_lock);
  const cubinet_status status = atomic_load(&is_open) ? CUBINET_OK : start_driver();
  atomic_store(&is_open, status == CUBINET_OK);
  pthread_mutex_unlock(&open_lock);
  return status;
}

cubinet_status cubinet_driver_query(cubinet_driver *result) {
  TRY(open_driver());
  cubinet_driver facts = {.version = driver.version};
  TRY(DRIVER_CALL(cuDeviceGetCount, &facts.device_count));
  return write_sized(SIZED_TYPE(cubinet_driver, device_count), &facts, result);
}

#include "device.h"

#include <stdio.h>

#include "driver.h"
#include "sized.h"

#define DEVICE_TYPE SIZED_TYPE(cubinet_device, name)

enum { LARGEST_SM = 999, MOST_SMS = 4096 };

static cubinet_status describe_device(int handle, cubinet_device *device) {
  *device = (cubinet_device){.size = sizeof *device};
  int major = 0, minor = 0;
  const struct {
    unsigned id;
    int *value;
  } attributes[] = {
      {DRIVER_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major},
      {DRIVER_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor},
      {DRIVER_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &device->sm_count},
      {DRIVER_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, &device->shared_bytes_per_block},
      {DRIVER_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, &device->shared_bytes_per_sm},
  };
  for (size_t i = 0; i < sizeof attributes / sizeof *attributes; ++i)
    TRY(DRIVER_CALL(cuDeviceGetAttribute, attributes[i].value, attributes[i].id, handle));
  device->sm = 10 * major + minor;
  return DRIVER_CALL(cuDeviceGetName, device->name, sizeof device->name - 1, handle);
}

cubinet_status describe_current_device(cubinet_device *device) {
  int handle = 0;
  TRY(DRIVER_CALL(cuCtxGetDevice, &handle));
  return describe_device(handle, device);
}

cubinet_status cubinet_device_query(int32_t ordinal, cubinet_device *result) {
  TRY(open_driver());
  int count = 0, handle = 0;
  TRY(DRIVER_CALL(cuDeviceGetCount, &count));
  if (ordinal < 0 || ordinal >= count)
    return FAIL(CUBINET_INVALID_ARGUMENT, "ordinal is %d, but the driver sees %d GPUs", ordinal,
                count);
  TRY(DRIVER_CALL(cuDeviceGet, &handle, ordinal));
  cubinet_device device;
  TRY(describe_device(handle, &device));
  return write_sized(DEVICE_TYPE, &device, result);
}

static cubinet_status describe_implied_device(cubinet_device *device) {
  TRY(open_driver());
  DriverContext current = NULL;
  TRY(DRIVER_CALL(cuCtxGetCurrent, &current));
  if (current != NULL)
    return describe_current_device(device);
  int count = 0;
  TRY(DRIVER_CALL(cuDeviceGetCount, &count));
  if (count != 1)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "device is null, but there are %d GPUs and this thread has no current context; "
                "pass one from cubinet_device_query",
                count);
  device->size = sizeof *device;
  return cubinet_device_query(0, device);
}

cubinet_status read_device(const cubinet_device *theirs, cubinet_device *device) {
  if (theirs == NULL)
    return describe_implied_device(device);
  TRY(read_sized(DEVICE_TYPE, theirs, device));
  if (device->sm < 10 || device->sm > LARGEST_SM)
    return FAIL(CUBINET_INVALID_ARGUMENT, "device.sm is %d; it must be a capability such as 90",
                device->sm);
  if (device->sm_count < 1 || device->sm_count > MOST_SMS)
    return FAIL(CUBINET_INVALID_ARGUMENT, "device.sm_count is %d; it must be from 1 to %d",
                device->sm_count, MOST_SMS);
  if (device->shared_bytes_per_block < 0 ||
      device->shared_bytes_per_sm < device->shared_bytes_per_block)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "device.shared_bytes_per_block is %d; it must be from 0 to shared_bytes_per_sm, %d",
                device->shared_bytes_per_block, device->shared_bytes_per_sm);
  return CUBINET_OK;
}

cubinet_status cubinet_device_model(int32_t sm, cubinet_device *result) {
  /* A capability that is not listed takes the figures of the nearest one below it. */
  static const struct {
    int sm, sm_count, shared_kib_per_block;
  } models[] = {{10, 40, 48},   {80, 108, 163},  {86, 84, 99},   {87, 16, 163},  {88, 128, 99},
                {90, 132, 227}, {100, 148, 227}, {110, 20, 227}, {120, 170, 99}, {121, 48, 99}};
  if (sm < models[0].sm || sm > LARGEST_SM)
    return FAIL(CUBINET_INVALID_ARGUMENT, "sm is %d; it must be a capability such as 90", sm);
  size_t i = sizeof models / sizeof *models - 1;
  while (i > 0 && models[i].sm > sm)
    --i;
  cubinet_device device = {.sm = sm,
                           .sm_count = models[i].sm_count,
                           .shared_bytes_per_block = models[i].shared_kib_per_block * 1024,
                           .shared_bytes_per_sm = (models[i].shared_kib_per_block + 1) * 1024};
  snprintf(device.name, sizeof device.name, "a typical sm_%d GPU", sm);
  return write_sized(DEVICE_TYPE, &device, result);
}

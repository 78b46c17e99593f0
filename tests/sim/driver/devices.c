/* Start-up, and the devices that the environment describes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "driver/state.h"

static Device devices[MOST_DEVICES];
static int device_count;
static pid_t initialised_in;

/* As with the real driver, a child forked after cuInit can use nothing. */
bool is_initialised(void) {
  return initialised_in == getpid();
}

int driver_version(void) {
  const char *text = getenv("CUBINET_SIM_VERSION");
  return text != NULL ? (int)strtol(text, NULL, 10) : 99000;
}

const Device *device_at(int ordinal) {
  return ordinal >= 0 && ordinal < device_count ? &devices[ordinal] : NULL;
}

static int usual_shared_kb(int sm) {
  if (sm < 80)
    return 64;
  if (sm == 80 || sm == 87)
    return 163;
  return sm >= 90 && sm < 120 ? 227 : 99;
}

static int optional_number(char **text, int otherwise) {
  return **text == '/' ? (int)strtol(*text + 1, text, 10) : otherwise;
}

static bool parse_devices(const char *text) {
  for (device_count = 0; device_count < MOST_DEVICES;) {
    char *rest = NULL;
    Device *device = &devices[device_count++];
    device->sm = (int)strtol(text, &rest, 10);
    device->sm_count = optional_number(&rest, 132);
    device->shared_bytes = 1024 * optional_number(&rest, usual_shared_kb(device->sm));
    if (device->sm <= 0 || device->sm_count <= 0 || device->shared_bytes <= 0)
      return false;
    if (*rest != ',')
      return *rest == '\0';
    text = rest + 1;
  }
  return false;
}

DriverResult cuInit(unsigned flags) {
  BEGIN_ANY_CALL();
  REQUIRE(flags == 0, INVALID_VALUE);
  if (initialised_in != 0)
    return is_initialised() ? DRIVER_SUCCESS : DRIVER_ERROR_NOT_INITIALIZED;
  const char *description = getenv("CUBINET_SIM_GPUS");
  REQUIRE(description == NULL || strcmp(description, "none") != 0, NO_DEVICE);
  if (!parse_devices(description != NULL ? description : "90")) {
    fprintf(stderr, "CUBINET_SIM_GPUS is \"%s\"; it takes a list such as 90,86/4/64\n",
            description);
    return DRIVER_ERROR_INVALID_VALUE;
  }
  initialised_in = getpid();
  return DRIVER_SUCCESS;
}

DriverResult cuDriverGetVersion(int *version) {
  BEGIN_ANY_CALL();
  *version = driver_version();
  return DRIVER_SUCCESS;
}

DriverResult cuDeviceGetCount(int *count) {
  BEGIN_CALL();
  *count = device_count;
  return DRIVER_SUCCESS;
}

DriverResult cuDeviceGet(int *handle, int ordinal) {
  BEGIN_CALL();
  REQUIRE(device_at(ordinal) != NULL, INVALID_DEVICE);
  *handle = ordinal;
  return DRIVER_SUCCESS;
}

DriverResult cuDeviceGetName(char *name, int size, int handle) {
  BEGIN_CALL();
  REQUIRE(device_at(handle) != NULL, INVALID_DEVICE);
  snprintf(name, (size_t)size, "Simulated sm_%d GPU", devices[handle].sm);
  return DRIVER_SUCCESS;
}

DriverResult cuDeviceGetAttribute(int *value, unsigned attribute, int handle) {
  BEGIN_CALL();
  const Device *device = device_at(handle);
  REQUIRE(device != NULL, INVALID_DEVICE);
  const int attributes[][2] = {
      {DRIVER_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device->sm / 10},
      {DRIVER_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device->sm % 10},
      {DRIVER_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device->sm_count},
      {DRIVER_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device->shared_bytes},
      {DRIVER_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, device->shared_bytes + 1024},
  };
  for (size_t i = 0; i < sizeof attributes / sizeof *attributes; ++i)
    if (attributes[i][0] == (int)attribute) {
      *value = attributes[i][1];
      return DRIVER_SUCCESS;
    }
  return DRIVER_ERROR_INVALID_VALUE;
}

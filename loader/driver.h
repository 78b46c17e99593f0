/* The NVIDIA driver, opened on first need. */
#pragma once

#include "driver_abi.h"
#include "status.h"

typedef struct Driver {
  DRIVER_FUNCTIONS(DRIVER_MEMBER)
  int version;
} Driver;

/* Valid once open_driver has succeeded. */
extern Driver driver;

/* A failure is not remembered: the next call tries again. */
cubinet_status open_driver(void);

const char *driver_error_name(DriverResult result);

static inline cubinet_status driver_status(const char *function, DriverResult result) {
  if (result == DRIVER_SUCCESS)
    return CUBINET_OK;
  return FAIL(result == DRIVER_ERROR_OUT_OF_MEMORY ? CUBINET_OUT_OF_MEMORY : CUBINET_DRIVER_ERROR,
              "%s failed with %s", function, driver_error_name(result));
}

/* Calls the driver, and turns a failure into a status and a message. */
#define DRIVER_CALL(function, ...) driver_status(#function, driver.function(__VA_ARGS__))

/* For a call that gives something back. Nobody else could, so a failure gets a second try. Yields
 * `status` unless that is CUBINET_OK and the first try failed. */
#define DRIVER_UNDO(status, function, argument)                                                    \
  __extension__({                                                                                  \
    const DriverResult undone = driver.function(argument);                                         \
    if (undone != DRIVER_SUCCESS)                                                                  \
      driver.function(argument);                                                                   \
    (status) != CUBINET_OK ? (status) : driver_status(#function, undone);                          \
  })

/* The driver's results that the loader has no name for. */
#pragma once

#include "driver_abi.h"

#define SIM_RESULTS(X)                                                                             \
  X(ERROR_NOT_INITIALIZED, 3)                                                                      \
  X(ERROR_NO_DEVICE, 100)                                                                          \
  X(ERROR_INVALID_DEVICE, 101)                                                                     \
  X(ERROR_INVALID_HANDLE, 400)                                                                     \
  X(ERROR_ILLEGAL_STATE, 401)                                                                      \
  X(ERROR_NOT_FOUND, 500)                                                                          \
  X(ERROR_LAUNCH_FAILED, 719)                                                                      \
  X(ERROR_NOT_SUPPORTED, 801)                                                                      \
  X(ERROR_STREAM_CAPTURE_UNSUPPORTED, 900)                                                         \
  X(ERROR_STREAM_CAPTURE_INVALIDATED, 901)                                                         \
  X(ERROR_UNKNOWN, 999)
enum { SIM_RESULTS(DRIVER_ENUMERATOR) };

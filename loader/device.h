/* The facts about a GPU that matching uses: from the driver, a model or the caller. */
#pragma once

#include "cubinet/core.h"

/* The driver must be open, and a context current. */
cubinet_status describe_current_device(cubinet_device *device);

/* Checks and copies a caller's description. Null stands for the current context's device, or for
 * the only one. */
cubinet_status read_device(const cubinet_device *theirs, cubinet_device *device);

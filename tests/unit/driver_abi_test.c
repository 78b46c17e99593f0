/* Compiles only if the project's own declarations of the driver agree with NVIDIA's cuda.h. */
#include <cuda.h>

#include "check/gpu_abi.h"
#include "sim/driver/results.h"

#define SAME_RESULT(name, value) _Static_assert(CUDA_##name == (value), #name);
#define SAME_CONSTANT(name, value) _Static_assert(CU_##name == (value), #name);
DRIVER_RESULTS(SAME_RESULT)
SIM_RESULTS(SAME_RESULT)
DRIVER_CONSTANTS(SAME_CONSTANT)

#define SAME_PLACE(ours, our_field, theirs, their_field)                                           \
  _Static_assert(sizeof(ours) == sizeof(theirs) &&                                                 \
                     offsetof(ours, our_field) == offsetof(theirs, their_field),                   \
                 #their_field)
SAME_PLACE(DriverLaunchAttribute, value, CUlaunchAttribute, value);
SAME_PLACE(DriverLaunchConfig, block, CUlaunchConfig, blockDimX);
SAME_PLACE(DriverLaunchConfig, shared_bytes, CUlaunchConfig, sharedMemBytes);
SAME_PLACE(DriverLaunchConfig, stream, CUlaunchConfig, hStream);
SAME_PLACE(DriverLaunchConfig, attributes, CUlaunchConfig, attrs);
SAME_PLACE(DriverLaunchConfig, attribute_count, CUlaunchConfig, numAttrs);
SAME_PLACE(DriverResource, sm_count, CUdevResource, sm.smCount);

#define DriverLaunchConfig CUlaunchConfig
#define SAME_SIGNATURE(name, ...)                                                                  \
  _Static_assert(_Generic(name, DriverResult(*)(__VA_ARGS__) : 1, default : 0), #name);
DRIVER_FUNCTIONS(SAME_SIGNATURE)

/* The two functions that every operator has, and the table that a runtime gets from its one dlsym.
 */
#include "cubinet/cubinet.h"

#include "operator.h"
#include "ops/list.h"

#define DEFINE_FUNCTIONS(name, others)                                                             \
  extern const Operator name##_operator;                                                           \
  cubinet_status cubinet_##name(const cubinet_##name##_args *args, void *stream) {                 \
    return launch_call(&name##_operator, args, stream);                                            \
  }                                                                                                \
  cubinet_status cubinet_##name##_match(const cubinet_##name##_args *args,                         \
                                        const cubinet_device *device, cubinet_plan *plan) {        \
    return match_call(&name##_operator, args, device, plan);                                       \
  }
OPERATORS(DEFINE_FUNCTIONS)

#define ALSO(function) .function = cubinet_##function,
#define MEMBERS(name, others) ALSO(name) ALSO(name##_match) others

const char *cubinet_version(void) {
  return CUBINET_VERSION;
}

const cubinet_api *cubinet_get_api(uint32_t api_version) {
  static const cubinet_api api = {.size = sizeof api,
                                  .api_version = CUBINET_API_VERSION,
                                  .version = cubinet_version,
                                  .last_error = cubinet_last_error,
                                  .status_name = cubinet_status_name,
                                  .dtype_name = cubinet_dtype_name,
                                  .kernel_count = cubinet_kernel_count,
                                  .kernel_query = cubinet_kernel_query,
                                  .kernel_image = cubinet_kernel_image,
                                  .kernel_runs_on = cubinet_kernel_runs_on,
                                  .driver_query = cubinet_driver_query,
                                  .device_query = cubinet_device_query,
                                  .device_model = cubinet_device_model,
                                  .preload = cubinet_preload,
                                  .shutdown = cubinet_shutdown,
                                  OPERATORS(MEMBERS)};
  if (api_version >= 1 && api_version <= CUBINET_API_VERSION)
    return &api;
  set_error("api_version is %u; cubinet %s serves 1 to %d", api_version, CUBINET_VERSION,
            CUBINET_API_VERSION);
  return NULL;
}

/* The table of functions that a runtime gets from its one dlsym. */
#include "cubinet/cubinet.h"

#include "status.h"

const char *cubinet_version(void) {
  return CUBINET_VERSION;
}

const cubinet_api *cubinet_get_api(uint32_t api_version) {
  static const cubinet_api api = {
      .size = sizeof api,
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
      .attention_match = cubinet_attention_match,
      .attention_workspace = cubinet_attention_workspace,
      .attention = cubinet_attention,
      .attention_validate = cubinet_attention_validate,
      .cache_write_match = cubinet_cache_write_match,
      .cache_write = cubinet_cache_write,
      .merge_match = cubinet_merge_match,
      .merge = cubinet_merge,
      .gemm_match = cubinet_gemm_match,
      .gemm_workspace = cubinet_gemm_workspace,
      .gemm = cubinet_gemm,
      .gemm_validate = cubinet_gemm_validate,
      .pack_query = cubinet_pack_query,
      .pack_match = cubinet_pack_match,
      .pack = cubinet_pack,
      .quantize_match = cubinet_quantize_match,
      .quantize = cubinet_quantize,
  };
  if (api_version >= 1 && api_version <= CUBINET_API_VERSION)
    return &api;
  set_error("api_version is %u; cubinet %s serves 1 to %d", api_version, CUBINET_VERSION,
            CUBINET_API_VERSION);
  return NULL;
}

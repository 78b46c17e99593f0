/* cubinet: precompiled CUDA kernels for LLM serving. This header brings in the whole interface.
 *
 * Link against libcubinet.so, or dlopen it and look up cubinet_get_api alone. */
#ifndef CUBINET_CUBINET_H
#define CUBINET_CUBINET_H

#include "cubinet/activation.h"
#include "cubinet/attention.h"
#include "cubinet/cache_write.h"
#include "cubinet/causal_conv.h"
#include "cubinet/core.h"
#include "cubinet/gather.h"
#include "cubinet/gemm.h"
#include "cubinet/grouped_gemm.h"
#include "cubinet/linear_attention.h"
#include "cubinet/merge.h"
#include "cubinet/moe.h"
#include "cubinet/norm.h"
#include "cubinet/pack.h"
#include "cubinet/quantize.h"
#include "cubinet/route.h"
#include "cubinet/sample.h"
#include "cubinet/select_keys.h"
#include "cubinet/write_rows.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Rises whenever cubinet_api gains members. */
#define CUBINET_API_VERSION 2

/* Every function of the library, each under its name less the prefix. Members are only ever
 * appended. */
typedef struct cubinet_api {
  uint32_t size;
  uint32_t api_version;
  const char *(*version)(void);
  const char *(*last_error)(void);
  const char *(*status_name)(cubinet_status status);
  const char *(*dtype_name)(cubinet_dtype dtype);
  int32_t (*kernel_count)(void);
  cubinet_status (*kernel_query)(int32_t index, cubinet_kernel *kernel);
  cubinet_status (*kernel_image)(int32_t index, void *buffer, size_t buffer_bytes);
  cubinet_status (*kernel_runs_on)(int32_t index, const cubinet_device *device);
  cubinet_status (*driver_query)(cubinet_driver *driver);
  cubinet_status (*device_query)(int32_t ordinal, cubinet_device *device);
  cubinet_status (*device_model)(int32_t sm, cubinet_device *device);
  cubinet_status (*preload)(const char *pattern, void *stream);
  cubinet_status (*shutdown)(void);
  cubinet_status (*attention_match)(const cubinet_attention_args *args,
                                    const cubinet_device *device, cubinet_plan *plan);
  cubinet_status (*attention_workspace)(const cubinet_attention_args *args,
                                        const cubinet_device *device, size_t *bytes);
  cubinet_status (*attention)(const cubinet_attention_args *args, void *stream);
  cubinet_status (*attention_validate)(const cubinet_attention_args *args, void *stream);
  cubinet_status (*cache_write_match)(const cubinet_cache_write_args *args,
                                      const cubinet_device *device, cubinet_plan *plan);
  cubinet_status (*cache_write)(const cubinet_cache_write_args *args, void *stream);
  cubinet_status (*merge_match)(const cubinet_merge_args *args, const cubinet_device *device,
                                cubinet_plan *plan);
  cubinet_status (*merge)(const cubinet_merge_args *args, void *stream);
  cubinet_status (*gemm_match)(const cubinet_gemm_args *args, const cubinet_device *device,
                               cubinet_plan *plan);
  cubinet_status (*gemm_workspace)(const cubinet_gemm_args *args, const cubinet_device *device,
                                   size_t *bytes);
  cubinet_status (*gemm)(const cubinet_gemm_args *args, void *stream);
  cubinet_status (*gemm_validate)(const cubinet_gemm_args *args, void *stream);
  cubinet_status (*pack_query)(const cubinet_pack_args *args, uint64_t *packing, size_t *bytes);
  cubinet_status (*pack_match)(const cubinet_pack_args *args, const cubinet_device *device,
                               cubinet_plan *plan);
  cubinet_status (*pack)(const cubinet_pack_args *args, void *stream);
  cubinet_status (*quantize_match)(const cubinet_quantize_args *args, const cubinet_device *device,
                                   cubinet_plan *plan);
  cubinet_status (*quantize)(const cubinet_quantize_args *args, void *stream);

  /* From version 2. */
  cubinet_status (*norm_match)(const cubinet_norm_args *args, const cubinet_device *device,
                               cubinet_plan *plan);
  cubinet_status (*norm)(const cubinet_norm_args *args, void *stream);
  cubinet_status (*activation_match)(const cubinet_activation_args *args,
                                     const cubinet_device *device, cubinet_plan *plan);
  cubinet_status (*activation)(const cubinet_activation_args *args, void *stream);
  cubinet_status (*gather_match)(const cubinet_gather_args *args, const cubinet_device *device,
                                 cubinet_plan *plan);
  cubinet_status (*gather)(const cubinet_gather_args *args, void *stream);
  cubinet_status (*sample_match)(const cubinet_sample_args *args, const cubinet_device *device,
                                 cubinet_plan *plan);
  cubinet_status (*sample_workspace)(const cubinet_sample_args *args, const cubinet_device *device,
                                     size_t *bytes);
  cubinet_status (*sample)(const cubinet_sample_args *args, void *stream);
  cubinet_status (*route_match)(const cubinet_route_args *args, const cubinet_device *device,
                                cubinet_plan *plan);
  cubinet_status (*route)(const cubinet_route_args *args, void *stream);
  cubinet_status (*grouped_gemm_match)(const cubinet_grouped_gemm_args *args,
                                       const cubinet_device *device, cubinet_plan *plan);
  cubinet_status (*grouped_gemm_workspace)(const cubinet_grouped_gemm_args *args,
                                           const cubinet_device *device, size_t *bytes);
  cubinet_status (*grouped_gemm)(const cubinet_grouped_gemm_args *args, void *stream);
  cubinet_status (*moe_match)(const cubinet_moe_args *args, const cubinet_device *device,
                              cubinet_plan *plan);
  cubinet_status (*moe_workspace)(const cubinet_moe_args *args, const cubinet_device *device,
                                  size_t *bytes);
  cubinet_status (*moe)(const cubinet_moe_args *args, void *stream);
  cubinet_status (*linear_attention_match)(const cubinet_linear_attention_args *args,
                                           const cubinet_device *device, cubinet_plan *plan);
  cubinet_status (*linear_attention_workspace)(const cubinet_linear_attention_args *args,
                                               const cubinet_device *device, size_t *bytes);
  cubinet_status (*linear_attention)(const cubinet_linear_attention_args *args, void *stream);
  cubinet_status (*causal_conv_match)(const cubinet_causal_conv_args *args,
                                      const cubinet_device *device, cubinet_plan *plan);
  cubinet_status (*causal_conv)(const cubinet_causal_conv_args *args, void *stream);
  cubinet_status (*select_keys_match)(const cubinet_select_keys_args *args,
                                      const cubinet_device *device, cubinet_plan *plan);
  cubinet_status (*select_keys_workspace)(const cubinet_select_keys_args *args,
                                          const cubinet_device *device, size_t *bytes);
  cubinet_status (*select_keys)(const cubinet_select_keys_args *args, void *stream);
  cubinet_status (*write_rows_match)(const cubinet_write_rows_args *args,
                                     const cubinet_device *device, cubinet_plan *plan);
  cubinet_status (*write_rows)(const cubinet_write_rows_args *args, void *stream);
} cubinet_api;

/* Pass CUBINET_API_VERSION. Returns null if the library is older than that. */
CUBINET_EXPORT const cubinet_api *cubinet_get_api(uint32_t api_version);
typedef const cubinet_api *(*cubinet_get_api_function)(uint32_t api_version);

#ifdef __cplusplus
}
#endif

#endif

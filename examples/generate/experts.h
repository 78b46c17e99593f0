/* Loads the experts of a layer: each as a linear layer, which is then copied to its place. */
#pragma once

#include "linear.h"

static void move_to(const void *stack, size_t offset, const void *own, size_t bytes) {
  if (bytes > 0)
    copy_on_device((char *)stack + offset, own, bytes);
  free_on_device(own);
}

static cubinet_expert_weights load_projection(int layer, const char *name, int n, int k) {
  cubinet_expert_weights all = {0};
  for (int expert = 0; expert < config.experts; ++expert) {
    Part part = {.n = n};
    snprintf(part.name, sizeof part.name, "model.layers.%d.mlp.experts.%d.%s", layer, expert, name);
    cubinet_gemm_args own;
    const Sizes sizes = load_matrix(&own, (Parts){&part, 1, k});
    if (expert == 0)
      all = (cubinet_expert_weights){
          .dtype = own.w_dtype,
          .flags = own.flags & CUBINET_GEMM_ROW_SCALES ? CUBINET_EXPERTS_ROW_SCALES : 0,
          .w = device_memory(sizes.w * (size_t)config.experts),
          .packing = own.w_packing,
          .scales = {device_memory(sizes.scales * (size_t)config.experts), own.w_scales.row_stride,
                     own.w_scales.k_stride},
          .expert_bytes = (int64_t)sizes.w,
          .scales_expert_stride = (int64_t)(sizes.scales / sizeof(float))};
    if (own.w_dtype != all.dtype || own.w_packing != all.packing ||
        own.w_scales.k_stride != all.scales.k_stride)
      fail("%s is not quantised as the layer's first expert is", part.name);
    move_to(all.w, sizes.w * (size_t)expert, own.w, sizes.w);
    move_to(all.scales.data, sizes.scales * (size_t)expert, own.w_scales.data, sizes.scales);
  }
  return all;
}

static cubinet_moe_args load_experts(int layer) {
  const int width = config.width, inner = config.expert_width;
  const cubinet_expert_weights gate = load_projection(layer, "gate_proj", inner, width),
                               up = load_projection(layer, "up_proj", inner, width);
  if (gate.dtype != up.dtype || gate.packing != up.packing || gate.flags != up.flags)
    fail("in layer %d, the experts' gate_proj is not quantised as their up_proj is", layer);
  return (cubinet_moe_args){.size = sizeof(cubinet_moe_args),
                            .flags = CUBINET_DEPENDENT_LAUNCH,
                            .dtype = config.dtype,
                            .hidden = width,
                            .intermediate = inner,
                            .experts = config.experts,
                            .top_k = config.top_k,
                            .up = up,
                            .down = load_projection(layer, "down_proj", width, inner),
                            .gate = gate.w,
                            .gate_scales = gate.scales.data,
                            .activation = CUBINET_ACTIVATION_SILU};
}

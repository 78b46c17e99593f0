#include <stdlib.h>

#include "driver.h"
#include "ops/pack/pack.h"

static cubinet_status resolve_blocks(cubinet_pack_args *args) {
  static const char reason[] = "FP4 and MXFP8 weights have none";
  const int block = scaled_block(args->w_dtype);
  if (args->layout != CUBINET_LAYOUT_PLAIN)
    return FAIL(CUBINET_UNSUPPORTED, "layout is %d; FP4 and MXFP8 weights have the plain one",
                args->layout);
  if (args->group_size != 0 && args->group_size != block)
    return FAIL(CUBINET_UNSUPPORTED, "group_size is %d; accepted for %s: %d", args->group_size,
                cubinet_dtype_name(args->w_dtype), block);
  args->group_size = block;
  TRY(CHECK_UNSET(args, zeros, reason));
  TRY(CHECK_UNSET(args, group_index, reason));
  TRY(check_unset("scale_dtype or CUBINET_PACK_FP32_SCALES",
                  args->scale_dtype != 0 || args->flags & CUBINET_PACK_FP32_SCALES,
                  "the format fixes the type of its scales"));
  args->scale_dtype = args->w_dtype == CUBINET_NVFP4 ? CUBINET_E4M3 : CUBINET_E8M0;
  return check_range("scale_layout", args->scale_layout, 0, CUBINET_SCALE_LAYOUT_128X4);
}

static cubinet_status resolve_integers(cubinet_pack_args *args) {
  const int size = args->group_size;
  TRY(CHECK_UNSET(args, scale_layout, "the weights are not FP4 or MXFP8"));
  if (args->flags & CUBINET_PACK_FP32_SCALES) {
    TRY(CHECK_UNSET(args, scale_dtype, "so is CUBINET_PACK_FP32_SCALES"));
    args->scale_dtype = CUBINET_FP32;
  }
  args->scale_dtype = args->scale_dtype != 0 ? args->scale_dtype : args->dtype;
  if (dtype_bits(args->scale_dtype) < 16)
    return FAIL(CUBINET_INVALID_ARGUMENT, "scale_dtype is %d (%s); it must be fp16, bf16 or fp32",
                args->scale_dtype, cubinet_dtype_name(args->scale_dtype));
  if (args->layout == CUBINET_LAYOUT_AWQ && args->w_dtype != CUBINET_INT4)
    return FAIL(CUBINET_UNSUPPORTED, "w_dtype is int8; AWQ's layout holds int4");
  if (size < 0 || (size < args->k && size % 32 != 0))
    return FAIL(size < 0 ? CUBINET_INVALID_ARGUMENT : CUBINET_UNSUPPORTED,
                "group_size is %d; accepted: multiples of 32, or 0 for a whole channel", size);
  args->group_size = size == 0 || size > args->k ? args->k : size;
  return CUBINET_OK;
}

Packing choose_packing(const cubinet_pack_args *args) {
  const bool is_grouped = is_block_scaled(args->w_dtype) || args->group_size < args->k;
  const int zeros = args->zeros == NULL                    ? ZEROS_NONE
                    : args->layout == CUBINET_LAYOUT_PLAIN ? ZEROS_ADDENDS
                                                           : ZEROS_POINTS;
  /* A group repeats its scale for each run of columns that no other group and no K block cuts. */
  const int columns = is_grouped ? args->group_size | K_BLOCK : K_BLOCK;
  const bool has_scales = is_grouped || zeros == ZEROS_ADDENDS;
  const bool outgrows_bf16 = args->scale_dtype == CUBINET_FP16 || args->scale_dtype == CUBINET_FP32;
  return (Packing){.version = PACKING_VERSION,
                   .dtype = args->dtype,
                   .w_dtype = args->w_dtype,
                   .n = args->n,
                   .k = args->k,
                   .group_shift = __builtin_ctz((unsigned)columns),
                   .has_scales = has_scales,
                   .is_fine = has_scales && outgrows_bf16 && args->dtype == CUBINET_BF16,
                   .zeros = zeros,
                   .has_order = is_grouped && args->group_index != NULL};
}

cubinet_status resolve_pack(void *given, bool *is_empty) {
  cubinet_pack_args *args = given;
  *is_empty = false;
  TRY(check_flags(args->flags, CUBINET_PACK_FP32_SCALES | CUBINET_PACK_GLOBAL_DIVIDES));
  TRY(check_16_bits(args->dtype));
  if (!needs_packing(args->w_dtype))
    return FAIL(CUBINET_UNSUPPORTED,
                "w_dtype is %d (%s); accepted: int4, int8, nvfp4, mxfp4, mxfp8%s", args->w_dtype,
                cubinet_dtype_name(args->w_dtype),
                args->w_dtype == CUBINET_E4M3 ? ". e4m3 needs no packing" : "");
  TRY(check_range("layout", args->layout, 0, CUBINET_LAYOUT_COMPRESSED_TENSORS));
  TRY(check_range("n", args->n, 1, GEMM_MOST_N));
  TRY(check_width("k", args->k, args->dtype));
  if (args->w_dtype != CUBINET_NVFP4)
    TRY(check_unset("global_scale or CUBINET_PACK_GLOBAL_DIVIDES",
                    args->global_scale != NULL || args->flags & CUBINET_PACK_GLOBAL_DIVIDES,
                    "the weights are not NVFP4"));
  return is_block_scaled(args->w_dtype) ? resolve_blocks(args) : resolve_integers(args);
}

cubinet_status check_pack_memory(const void *resolved) {
  const cubinet_pack_args *args = resolved;
  const Packing packing = choose_packing(args);
  const uintptr_t number = (uintptr_t)dtype_bits(args->scale_dtype) / 8;
  TRY(check_aligned("scales", args->scales, number));
  TRY(check_aligned("zeros", args->zeros, packing.zeros == ZEROS_ADDENDS ? number : 1));
  if (args->packed_bytes < packed_bytes(&packing))
    return FAIL(CUBINET_INVALID_ARGUMENT, "packed_bytes is %" PRIu64 ", but these weights take %zu",
                args->packed_bytes, packed_bytes(&packing));
  return CUBINET_OK;
}

static cubinet_status count_members(const int32_t *index, int k, int group_size, int32_t *members) {
  const int groups = divide_up(k, group_size);
  for (int i = 0; i < k; ++i) {
    if (index[i] < 0 || index[i] >= groups)
      return FAIL(CUBINET_INVALID_ARGUMENT, "group_index[%d] is %d; the groups are 0 to %d", i,
                  index[i], groups - 1);
    ++members[index[i]];
  }
  for (int group = 0; group + 1 < groups; ++group)
    if (members[group] != group_size)
      return FAIL(
          CUBINET_UNSUPPORTED,
          "group_index gives group %d %d columns; every group but the last needs all %d, so "
          "sort the columns before cutting a layer along k",
          group, members[group], group_size);
  return CUBINET_OK;
}

cubinet_status check_group_index(const int32_t *group_index, int k, int group_size, void *stream) {
  TRY(DRIVER_CALL(cuStreamSynchronize, stream));
  int32_t *index = calloc(2 * (size_t)k, sizeof *index);
  if (index == NULL)
    return FAIL(CUBINET_OUT_OF_MEMORY, "no host memory to check group_index");
  cubinet_status status =
      DRIVER_CALL(cuMemcpyDtoH_v2, index, (uintptr_t)group_index, sizeof *index * (size_t)k);
  if (status == CUBINET_OK)
    status = count_members(index, k, group_size, index + k);
  free(index);
  return status;
}

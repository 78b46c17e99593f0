#include <stdlib.h>

#include "driver.h"
#include "ops/pack/pack.h"
#include "pack/params.h"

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
  TRY(CHECK_UNSET(args, groups, reason));
  TRY(check_unset("scale_dtype or CUBINET_PACK_FP32_SCALES",
                  args->scale_dtype != 0 || args->flags & CUBINET_PACK_FP32_SCALES,
                  "the format fixes the type of its scales"));
  args->scale_dtype = args->w_dtype == CUBINET_NVFP4 ? CUBINET_E4M3 : CUBINET_E8M0;
  return check_range("scale_layout", args->scale_layout, 0, CUBINET_SCALE_LAYOUT_128X4);
}

static cubinet_status check_uneven_groups(const cubinet_pack_args *args) {
  TRY(check_required("group_index", args->group_index, 1));
  TRY(check_range("groups", args->groups, 1, MOST_UNEVEN_GROUPS));
  TRY(check_range("padded_k", args->padded_k, args->k, (int64_t)args->k + MOST_PADDING));
  if (args->group_size > 0 && args->group_size % LEAST_GROUP == 0 &&
      args->padded_k % args->group_size == 0)
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT,
              "group_size is %d; with uneven groups it must be a multiple of 16 that divides "
              "padded_k (%d)",
              args->group_size, args->padded_k);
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
  if (args->groups != 0)
    return check_uneven_groups(args);
  if (size < 0 || (size < args->k && size % LEAST_GROUP != 0))
    return FAIL(size < 0 ? CUBINET_INVALID_ARGUMENT : CUBINET_UNSUPPORTED,
                "group_size is %d; accepted: multiples of 16, or 0 for a whole channel", size);
  args->group_size = size == 0 || size > args->k ? args->k : size;
  return CUBINET_OK;
}

Packing choose_packing(const cubinet_pack_args *args) {
  const bool is_grouped =
      is_block_scaled(args->w_dtype) || args->group_size < args->k || args->groups != 0;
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
                   .depth = args->groups != 0 ? args->padded_k : least_depth(args->k),
                   .group_shift = __builtin_ctz((unsigned)columns),
                   .has_scales = has_scales,
                   .is_fine = has_scales && outgrows_bf16 && args->dtype == CUBINET_BF16,
                   .zeros = zeros,
                   .has_order = is_grouped && args->group_index != NULL};
}

cubinet_status resolve_pack(void *given, bool *is_empty) {
  cubinet_pack_args *args = given;
  const uint32_t global_flags = CUBINET_PACK_GLOBAL_DIVIDES | CUBINET_PACK_GLOBAL_OF_ROWS;
  *is_empty = false;
  TRY(check_flags(args->flags, CUBINET_PACK_FP32_SCALES | global_flags));
  TRY(check_16_bits(args->dtype));
  if (!needs_packing(args->w_dtype))
    return FAIL(CUBINET_UNSUPPORTED,
                "w_dtype is %d (%s); accepted: int4, int8, nvfp4, mxfp4, mxfp8%s", args->w_dtype,
                cubinet_dtype_name(args->w_dtype),
                args->w_dtype == CUBINET_E4M3 ? ". e4m3 needs no packing" : "");
  TRY(check_range("layout", args->layout, 0, CUBINET_LAYOUT_COMPRESSED_TENSORS));
  TRY(check_range("n", args->n, 1, GEMM_MOST_N));
  TRY(check_range("k", args->k, 1, GEMM_MOST_K));
  if (args->k % 8 != 0 || args->groups != 0) {
    TRY(check_range("n, with uneven groups or a k that is no multiple of 8,", args->n, 1,
                    MOST_PADDED_N));
    TRY(check_range("k, with uneven groups or if it is no multiple of 8,", args->k, 1,
                    MOST_PADDED_K));
  }
  if (args->groups == 0)
    TRY(CHECK_UNSET(args, padded_k, "groups is 0"));
  if (args->w_dtype != CUBINET_NVFP4)
    TRY(check_unset("global_scale or one of its flags",
                    args->global_scale != NULL || args->flags & global_flags,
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

static cubinet_status check_members(const cubinet_pack_args *args, const int32_t *members) {
  const int size = args->group_size;
  int64_t padded = 0;
  for (int group = 0; group < groups_of(args); ++group) {
    padded += (int64_t)divide_up(members[group], size) * size;
    if (args->groups == 0 && members[group] != size && group + 1 < groups_of(args))
      return FAIL(CUBINET_UNSUPPORTED,
                  "group_index gives group %d %d columns; every group but the last needs all %d, "
                  "unless groups and padded_k are set",
                  group, members[group], size);
  }
  if (args->groups == 0 || padded == args->padded_k)
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT,
              "padded_k is %d, but the groups, each padded to a multiple of %d, have %" PRId64
              " columns",
              args->padded_k, size, padded);
}

static cubinet_status count_members(const cubinet_pack_args *args, const int32_t *index,
                                    int32_t *members) {
  const int groups = groups_of(args);
  for (int i = 0; i < args->k; ++i) {
    if (index[i] < 0 || index[i] >= groups)
      return FAIL(CUBINET_INVALID_ARGUMENT, "group_index[%d] is %d; the groups are 0 to %d", i,
                  index[i], groups - 1);
    ++members[index[i]];
  }
  return check_members(args, members);
}

cubinet_status check_group_index(const cubinet_pack_args *args, void *stream) {
  const size_t k = (size_t)args->k;
  TRY(DRIVER_CALL(cuStreamSynchronize, stream));
  int32_t *index = calloc(k + (size_t)groups_of(args), sizeof *index);
  if (index == NULL)
    return FAIL(CUBINET_OUT_OF_MEMORY, "no host memory to check group_index");
  cubinet_status status =
      DRIVER_CALL(cuMemcpyDtoH_v2, index, (uintptr_t)args->group_index, sizeof *index * k);
  if (status == CUBINET_OK)
    status = count_members(args, index, index + k);
  free(index);
  return status;
}

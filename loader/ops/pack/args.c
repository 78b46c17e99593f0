#include "ops/pack/args.h"

#include <stdlib.h>

#include "driver.h"
#include "ops/shared/matrix.h"
#include "sized.h"

static cubinet_status resolve_fp4(cubinet_pack_args *args) {
  static const char reason[] = "FP4 weights have none";
  const int block = args->w_dtype == CUBINET_NVFP4 ? NVFP4_BLOCK : MXFP4_BLOCK;
  if (args->layout != CUBINET_LAYOUT_PLAIN)
    return FAIL(CUBINET_UNSUPPORTED, "layout is %d; FP4 weights have the plain one", args->layout);
  if (args->group_size != 0 && args->group_size != block)
    return FAIL(CUBINET_UNSUPPORTED, "group_size is %d; accepted for %s: %d", args->group_size,
                cubinet_dtype_name(args->w_dtype), block);
  args->group_size = block;
  TRY(CHECK_UNSET(args, zeros, reason));
  TRY(CHECK_UNSET(args, group_index, reason));
  TRY(check_unset("scale_dtype or CUBINET_PACK_FP32_SCALES",
                  args->scale_dtype != 0 || args->flags & CUBINET_PACK_FP32_SCALES,
                  "the format fixes the type of FP4 scales"));
  return check_range("scale_layout", args->scale_layout, 0, CUBINET_SCALE_LAYOUT_128X4);
}

static cubinet_status resolve_integers(cubinet_pack_args *args) {
  const int size = args->group_size;
  TRY(CHECK_UNSET(args, scale_layout, "the weights are not FP4"));
  if (args->flags & CUBINET_PACK_FP32_SCALES)
    TRY(CHECK_UNSET(args, scale_dtype, "so is CUBINET_PACK_FP32_SCALES"));
  args->scale_dtype = args->scale_dtype != 0 ? args->scale_dtype : args->dtype;
  if (dtype_bits(args->scale_dtype) != 16)
    return FAIL(CUBINET_INVALID_ARGUMENT, "scale_dtype is %d (%s); it must be fp16 or bf16",
                args->scale_dtype, cubinet_dtype_name(args->scale_dtype));
  if (args->layout == CUBINET_LAYOUT_AWQ && args->w_dtype != CUBINET_INT4)
    return FAIL(CUBINET_UNSUPPORTED, "w_dtype is int8; AWQ's layout holds int4");
  if (size < 0 || (size < args->k && size % 32 != 0))
    return FAIL(size < 0 ? CUBINET_INVALID_ARGUMENT : CUBINET_UNSUPPORTED,
                "group_size is %d; accepted: multiples of 32, or 0 for a whole channel", size);
  args->group_size = size == 0 || size > args->k ? args->k : size;
  return CUBINET_OK;
}

static Packing choose_packing(const cubinet_pack_args *args) {
  const bool is_grouped = is_fp4(args->w_dtype) || args->group_size < args->k;
  const int zeros = args->zeros == NULL                    ? ZEROS_NONE
                    : args->layout == CUBINET_LAYOUT_PLAIN ? ZEROS_ADDENDS
                                                           : ZEROS_POINTS;
  /* A group repeats its scale for each run of columns that no other group and no unit cuts. */
  const int columns = is_grouped ? args->group_size | UNIT_DEPTH : UNIT_DEPTH;
  const bool has_scales = is_grouped || zeros == ZEROS_ADDENDS;
  const bool outgrows_bf16 =
      args->scale_dtype == CUBINET_FP16 || args->flags & CUBINET_PACK_FP32_SCALES;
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

cubinet_status read_pack_args(const cubinet_pack_args *theirs, cubinet_pack_args *args,
                              Packing *packing) {
  TRY(read_sized(SIZED_TYPE(cubinet_pack_args, kernel_name), theirs, args));
  TRY(check_flags(args->flags, CUBINET_PACK_FP32_SCALES | CUBINET_PACK_GLOBAL_DIVIDES));
  TRY(check_16_bits(args->dtype));
  if (args->w_dtype != CUBINET_INT4 && args->w_dtype != CUBINET_INT8 && !is_fp4(args->w_dtype))
    return FAIL(CUBINET_UNSUPPORTED, "w_dtype is %d (%s); accepted: int4, int8, nvfp4, mxfp4%s",
                args->w_dtype, cubinet_dtype_name(args->w_dtype),
                args->w_dtype == CUBINET_E4M3 ? ". e4m3 needs no packing" : "");
  TRY(check_range("layout", args->layout, 0, CUBINET_LAYOUT_COMPRESSED_TENSORS));
  TRY(check_range("n", args->n, 1, GEMM_MOST_N));
  TRY(check_depth(args->k, args->dtype));
  if (args->w_dtype != CUBINET_NVFP4)
    TRY(check_unset("global_scale or CUBINET_PACK_GLOBAL_DIVIDES",
                    args->global_scale != NULL || args->flags & CUBINET_PACK_GLOBAL_DIVIDES,
                    "the weights are not NVFP4"));
  TRY(is_fp4(args->w_dtype) ? resolve_fp4(args) : resolve_integers(args));
  *packing = choose_packing(args);
  return CUBINET_OK;
}

cubinet_status check_pack_memory(const cubinet_pack_args *args, const Packing *packing) {
  const uintptr_t number = is_fp4(args->w_dtype)                    ? 1
                           : args->flags & CUBINET_PACK_FP32_SCALES ? 4
                                                                    : 2;
  TRY(check_required("codes", args->codes, 1));
  TRY(check_required("scales", args->scales, number));
  TRY(check_aligned("zeros", args->zeros, packing->zeros == ZEROS_ADDENDS ? number : 1));
  TRY(check_aligned("group_index", args->group_index, sizeof(int32_t)));
  TRY(check_aligned("global_scale", args->global_scale, sizeof(float)));
  TRY(check_required("packed", args->packed, TENSOR_ALIGNMENT));
  if (args->packed_bytes < packed_bytes(packing))
    return FAIL(CUBINET_INVALID_ARGUMENT, "packed_bytes is %" PRIu64 ", but these weights take %zu",
                args->packed_bytes, packed_bytes(packing));
  return CUBINET_OK;
}

static cubinet_status count_members(const cubinet_pack_args *args, void *stream, int32_t *index,
                                    int32_t *members) {
  const int groups = divide_up(args->k, args->group_size);
  TRY(DRIVER_CALL(cuStreamSynchronize, stream));
  TRY(DRIVER_CALL(cuMemcpyDtoH_v2, index, (uintptr_t)args->group_index,
                  sizeof *index * (size_t)args->k));
  for (int i = 0; i < args->k; ++i) {
    if (index[i] < 0 || index[i] >= groups)
      return FAIL(CUBINET_INVALID_ARGUMENT, "group_index[%d] is %d; the groups are 0 to %d", i,
                  index[i], groups - 1);
    ++members[index[i]];
  }
  for (int group = 0; group + 1 < groups; ++group)
    if (members[group] != args->group_size)
      return FAIL(
          CUBINET_UNSUPPORTED,
          "group_index gives group %d %d columns; every group but the last needs all %d, so "
          "sort the columns before cutting a layer along k",
          group, members[group], args->group_size);
  return CUBINET_OK;
}

cubinet_status check_group_index(const cubinet_pack_args *args, void *stream) {
  int32_t *index = calloc(2 * (size_t)args->k, sizeof *index);
  if (index == NULL)
    return FAIL(CUBINET_OUT_OF_MEMORY, "no host memory to check group_index");
  const cubinet_status status = count_members(args, stream, index, index + args->k);
  free(index);
  return status;
}

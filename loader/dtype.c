#include "dtype.h"

typedef struct Dtype {
  char name[8];
  int bits;
} Dtype;

static const Dtype *describe(cubinet_dtype dtype) {
  static const Dtype dtypes[] = {
      {"unknown", 0},
      [CUBINET_FP16] = {"fp16", 16},
      [CUBINET_BF16] = {"bf16", 16},
      [CUBINET_INT8] = {"int8", 8},
      [CUBINET_E4M3] = {"e4m3", 8},
      [CUBINET_INT4] = {"int4", 4},
      [CUBINET_NVFP4] = {"nvfp4", 4},
      [CUBINET_MXFP4] = {"mxfp4", 4},
  };
  return &dtypes[(size_t)dtype < sizeof dtypes / sizeof *dtypes ? dtype : 0];
}

int dtype_bits(cubinet_dtype dtype) {
  return describe(dtype)->bits;
}

const char *cubinet_dtype_name(cubinet_dtype dtype) {
  return describe(dtype)->name;
}

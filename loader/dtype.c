#include "dtype.h"

typedef struct Dtype {
  char name[8];
  int bits;
} Dtype;

#define DESCRIBE(constant, value, name, bits) [constant] = {name, bits},

static const Dtype *describe(cubinet_dtype dtype) {
  static const Dtype dtypes[] = {{"unknown", 0}, CUBINET_DTYPES(DESCRIBE)};
  return &dtypes[(size_t)dtype < sizeof dtypes / sizeof *dtypes ? dtype : 0];
}

int dtype_bits(cubinet_dtype dtype) {
  return describe(dtype)->bits;
}

const char *cubinet_dtype_name(cubinet_dtype dtype) {
  return describe(dtype)->name;
}

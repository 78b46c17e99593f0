/* The data types of tensors. */
#ifndef CUBINET_DTYPE_H
#define CUBINET_DTYPE_H

#include "cubinet/core.h"

/* 0 for a value that is no data type. */
int dtype_bits(cubinet_dtype dtype);

#endif

/* The data types of tensors. */
#pragma once

#include "cubinet/core.h"

/* 0 for a value that is no data type. */
int dtype_bits(cubinet_dtype dtype);

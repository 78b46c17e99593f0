/* The checks of weight packing; pack.c has the rest. */
#pragma once

#include "cubinet/pack.h"
#include "ops/shared/matrix.h"
#include "ops/shared/packing.h"

/* Afterwards scale_dtype is set, for FP4 too, and group_size is from 1 to k. */
cubinet_status resolve_pack(void *args, bool *is_empty);
cubinet_status check_pack_memory(const void *args);

Packing choose_packing(const cubinet_pack_args *args);

/* Reads it back, with the context current. Every group must have all its columns. */
cubinet_status check_group_index(const int32_t *group_index, int k, int group_size, void *stream);

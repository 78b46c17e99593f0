/* The checks of weight packing; pack.c has the rest. */
#pragma once

#include "cubinet/pack.h"
#include "ops/shared/matrix.h"
#include "ops/shared/packing.h"

/* Afterwards scale_dtype is set, for FP4 too, and group_size is positive. */
cubinet_status resolve_pack(void *args, bool *is_empty);
cubinet_status check_pack_memory(const void *args);

Packing choose_packing(const cubinet_pack_args *args);

static inline int groups_of(const cubinet_pack_args *args) {
  return args->groups != 0 ? args->groups : divide_up(args->k, args->group_size);
}

/* Reads it back, with the context current. The groups must have the sizes that `args` says. */
cubinet_status check_group_index(const cubinet_pack_args *args, void *stream);

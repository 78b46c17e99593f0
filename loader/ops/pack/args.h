/* Checks the arguments of packing, and works out what they stand for. */
#ifndef CUBINET_PACK_ARGS_H
#define CUBINET_PACK_ARGS_H

#include "cubinet/pack.h"
#include "ops/shared/packing.h"

/* Afterwards scale_dtype is set, and group_size is from 1 to k. */
cubinet_status read_pack_args(const cubinet_pack_args *theirs, cubinet_pack_args *args,
                              Packing *packing);

cubinet_status check_pack_memory(const cubinet_pack_args *args, const Packing *packing);

/* Reads it back, with the context current. Every group must have all its columns. */
cubinet_status check_group_index(const cubinet_pack_args *args, void *stream);

#endif

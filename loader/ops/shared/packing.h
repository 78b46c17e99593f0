/* What a packed buffer holds, and the 64-bit tag that says so to callers and in its header. */
#pragma once

#include "common/weights/packing.h"
#include "status.h"

typedef struct Packing {
  int version;
  cubinet_dtype dtype;
  cubinet_dtype w_dtype;
  int n;
  int k;
  int group_shift; /* as in PackedParams */
  int has_scales;  /* in its K blocks */
  int is_fine;     /* those are fp16, under bf16 activations */
  int zeros;
  int has_order;
} Packing;

uint64_t packing_tag(const Packing *packing);
Packing read_tag(uint64_t tag);

size_t packed_bytes(const Packing *packing);
PackedParams packed_params(uint64_t tag, const void *buffer);

/* Such as "int4 weights of 4096 x 512 for bf16". */
Phrase describe_packing(const Packing *packing);

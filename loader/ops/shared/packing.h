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
  int depth;       /* the columns of the buffer, padding included: k, or else a multiple of 16 */
  int group_shift; /* as in PackedParams */
  int has_scales;  /* in its K blocks */
  int is_fine;     /* those are fp16, under bf16 activations */
  int zeros;
  int has_order;
} Packing;

/* What a tag has room for, where k is no multiple of 8 or the groups are uneven. */
enum { MOST_PADDED_N = (1 << 19) - 1, MOST_PADDED_K = (1 << 17) - 1, MOST_PADDING = 1023 * 16 };

static inline int least_depth(int k) {
  return k % 8 == 0 ? k : (k + LEAST_GROUP - 1) & -LEAST_GROUP;
}

uint64_t packing_tag(const Packing *packing);
Packing read_tag(uint64_t tag);

size_t packed_bytes(const Packing *packing);
PackedParams packed_params(uint64_t tag, const void *buffer);

/* Such as "int4 weights of 4096 x 512 for bf16". */
Phrase describe_packing(const Packing *packing);

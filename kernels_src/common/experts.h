/* The experts that tokens have chosen. Valid as C11 and under NVRTC. A slot is one choice of one
 * token: number token * top_k + choice. */
#pragma once

#include "common/integers.h"

enum { MOST_EXPERTS = 4096, MOST_TOP_K = 32, MOST_SLOTS = 1 << 21 };

typedef struct ExpertIds {
  const void *ids; /* [slots] */
  const int *map;  /* [mapped], to the local experts; or null */
  int is_int64;
  int mapped;
  int experts; /* local ones */
  int unused;
} ExpertIds;

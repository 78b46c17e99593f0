/* cubinet-check --busy: a call must give its quiet bits while other streams load the GPU. */
#pragma once

#include "check/buffer.h"
#include "check/report.h"

enum { MOST_OUTPUTS = 3 };

typedef struct Call {
  const char *name; /* for a failure's message */
  void (*queue)(const void *context, Verdict *verdict);
  const void *context;
  uint32_t *flags;                     /* of the arguments in that context */
  const Buffer *outputs[MOST_OUTPUTS]; /* null, or never created, where there are fewer */
} Call;

extern bool is_busy_mode;

/* If set, it sees every check's calls before they run. It must leave their outputs as they are. */
extern void (*call_observer)(const Call *call);

/* In busy mode, runs the call alone, then many times beside each neighbour, and then as a dependent
 * launch under a late producer, and compares the bits. Every run starts from what the outputs hold
 * now, and they hold that again afterwards. */
bool check_when_busy(const Call *call, Verdict *verdict);

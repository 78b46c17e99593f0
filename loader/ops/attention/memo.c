#include "ops/attention/memo.h"

#include <string.h>

#include "ops/shared/layer_args.h"

enum { MEMOS = 4 };

static _Thread_local struct {
  AttentionMemo memos[MEMOS];
  unsigned next;
} recent;

#define REDUCE(field) key->args.field = (void *)(uintptr_t)(args->field != NULL)

/* These are the pointers that differ between layers. The others are compared as they are. */
void make_attention_key(const cubinet_attention_args *args, AttentionKey *key) {
  key->args = *args;
  REDUCE(q);
  REDUCE(out);
  REDUCE(lse);
  REDUCE(k.data);
  REDUCE(v.data);
  REDUCE(k.scales);
  REDUCE(v.scales);
  REDUCE(k.page_table);
  key->args.v.page_table = (void *)(uintptr_t)((args->v.page_table != NULL) + table_gap(args));
  REDUCE(k.zero_points);
  REDUCE(v.zero_points);
  REDUCE(out_shift);
  REDUCE(out_smooth);
  REDUCE(sinks);
  REDUCE(workspace);
}

/* The arguments have no padding, so their bytes can be compared. */
AttentionMemo *recall_attention(const AttentionKey *key) {
  AttentionMemo *memos = recent.memos;
  for (int i = 0; i < MEMOS; ++i)
    if (memcmp((const char *)&memos[i].key, (const char *)key, sizeof *key) == 0)
      return &memos[i];
  return NULL;
}

AttentionMemo *new_attention_memo(void) {
  return &recent.memos[recent.next++ % MEMOS];
}

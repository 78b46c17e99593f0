/* The calls that this thread prepared last. A model's layers repeat a few calls with other
 * pointers, and checking and planning one takes five times as long as the rest of its host work. */
#ifndef CUBINET_ATTENTION_MEMO_H
#define CUBINET_ATTENTION_MEMO_H

#include "ops/attention/attention.h"

/* The arguments, with the pointers of bind_attention_memory reduced to whether they are set. */
typedef struct AttentionKey {
  cubinet_attention_args args;
} AttentionKey;

typedef struct AttentionMemo {
  AttentionKey key;
  unsigned long long context_id;
  AttentionPlan plan;
  AttentionParams params;
} AttentionMemo;

void make_attention_key(const cubinet_attention_args *args, AttentionKey *key);

/* Null if there is none. Its arguments passed every check but those of check_attention_memory. */
AttentionMemo *recall_attention(const AttentionKey *key);

/* The place of the oldest, for the caller to fill. */
AttentionMemo *new_attention_memo(void);

#endif

/* The benchmark cases. A name is a case's whole description; docs/performance.md has the grammar.
 */
#pragma once

#include "check/attention/case.h"

enum { MOST_REQUESTS = 4096 };

typedef struct BenchCase {
  AttentionSpec spec;
  int lengths[MOST_REQUESTS];
  int queries[MOST_REQUESTS];
  Prefix prefixes[MOST_REQUESTS];
  bool writes; /* it times the cache write of the queries' tokens, not attention */
  bool plain;  /* it has no options */
} BenchCase;

/* Ends in null. */
extern const char *const usual_attention_cases[];

bool parse_case(const char *name, BenchCase *result);

/* Of K and V together. */
size_t token_channels(const AttentionSpec *spec);
size_t token_bytes(const AttentionSpec *spec);

size_t query_count(const AttentionSpec *spec);
size_t query_bytes(const AttentionSpec *spec);

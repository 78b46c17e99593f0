/* The ways in which people write numbers, capabilities and formats. Case never matters, nor does
 * the choice between - and _. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct Spelling {
  bool (*parse)(const char *normalised, int *value);
  const char *expected;
} Spelling;

/* The same word, but for case and for - in place of _. */
bool is_spelled(const char *text, const char *name);

extern const Spelling counts, positives, capabilities;
extern const Spelling dtypes, cache_dtypes, output_dtypes, scale_modes, activation_dtypes,
    weight_formats, rules;

/* What --kv-dtype any and --act-dtype any stand for. */
enum { ANY_DTYPE = -1 };

bool parse_value(const Spelling *spelling, const char *text, int *value);

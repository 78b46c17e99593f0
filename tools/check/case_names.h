/* Reads the parts of a benchmark case's name. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* Each of these moves `*text` past what it reads. */
static inline bool take_word(const char **text, const char *word) {
  if (strncmp(*text, word, strlen(word)) != 0)
    return false;
  *text += strlen(word);
  return true;
}

static inline bool take_number(const char **text, long min, long max, int *number,
                               const char *then) {
  char *end = NULL;
  const long value = strtol(*text, &end, 10);
  if (end == *text || value < min || value > max)
    return false;
  *number = (int)value;
  *text = end;
  return take_word(text, then);
}

/* Numbers that the test programs are given. A bad one ends the program with status 2. */
#pragma once

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static inline uint64_t parse_number(const char *text, uint64_t least, uint64_t most,
                                    const char *complaint) {
  char *end = NULL;
  errno = 0;
  const uint64_t number = strtoull(text, &end, 10);
  if (*text < '0' || *text > '9' || *end != '\0' || errno != 0 || number < least || number > most) {
    fprintf(stderr, "%s: %s \"%s\"\n", program_invocation_short_name, complaint, text);
    exit(2);
  }
  return number;
}

static inline uint64_t parse_seed(const char *text) {
  return parse_number(text, 0, UINT64_MAX, "a seed is a whole number, not");
}

static inline uint64_t environment_seed(uint64_t if_unset) {
  const char *text = getenv("CUBINET_SEED");
  return text != NULL ? parse_seed(text) : if_unset;
}

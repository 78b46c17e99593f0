/* Failures: a status for the caller, and a message for the calling thread. */
#pragma once

#include "cubinet/core.h"

void set_error(const char *format, ...) __attribute__((cold, format(printf, 1, 2)));

/* Records the message and yields `status`. */
#define FAIL(status, ...) (set_error(__VA_ARGS__), (cubinet_status)(status))

#define TRY(call)                                                                                  \
  do {                                                                                             \
    const cubinet_status tried = (call);                                                           \
    if (tried != CUBINET_OK)                                                                       \
      return tried;                                                                                \
  } while (0)

/* A piece of a message, built up in parts. What does not fit is cut off. */
typedef struct Phrase {
  char text[320];
} Phrase;

void phrase_add(Phrase *phrase, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Results, as lines or as JSON, and the count that decides the exit status. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

typedef enum Outcome { PASSED, FAILED, SKIPPED } Outcome;

/* Starts as a pass. */
typedef struct Verdict {
  Outcome outcome;
  double error;     /* the largest relative L2 error of a row */
  char reason[768]; /* of the first failure, or of the skip */
} Verdict;

/* Both keep the first reason, and return false. */
bool fail(Verdict *verdict, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool skip(Verdict *verdict, const char *reason);

typedef struct Result {
  const char *name;   /* of the case; null for a table entry */
  const char *kernel; /* null if none was chosen */
  Verdict verdict;
  double us; /* 0 unless it was timed */
  double floor_us;
  double bytes;
  json_t *request; /* for the peers' benchmark, or null; `report` releases it */
} Result;

/* `device` is null without a GPU. */
void begin_report(bool json, const char *device, uint64_t seed);
void report(const Result *result);

/* The exit status: 1 if anything failed, or if there is a GPU and nothing ran on it. */
int end_report(void);

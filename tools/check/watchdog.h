/* Ends the report, and the process, if a kernel hangs. */
#pragma once

#include "check/report.h"

/* Until then the others do nothing. False if it has no thread. */
bool start_watchdog(int milliseconds);

/* In between, a result with these names fails once the time is up. */
void watch(const Result *result);
void stop_watching(void);

/* For a process that is about to end: so does the report, with that result as a failure. */
void fail_watched(const char *reason);

double seconds_now(void);

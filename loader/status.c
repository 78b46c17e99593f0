#include "status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[512];

void set_error(const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
}

void phrase_add(Phrase *phrase, const char *format, ...) {
  const size_t used = strlen(phrase->text);
  va_list values;
  va_start(values, format);
  vsnprintf(phrase->text + used, sizeof phrase->text - used, format, values);
  va_end(values);
}

const char *cubinet_last_error(void) {
  return last_error;
}

const char *cubinet_status_name(cubinet_status status) {
  static const char *const names[] = {
      [CUBINET_OK] = "ok",
      [CUBINET_INVALID_ARGUMENT] = "invalid argument",
      [CUBINET_UNSUPPORTED] = "unsupported",
      [CUBINET_UNSUPPORTED_DEVICE] = "unsupported device",
      [CUBINET_WORKSPACE_TOO_SMALL] = "workspace too small",
      [CUBINET_NO_DRIVER] = "no driver",
      [CUBINET_DRIVER_ERROR] = "driver error",
      [CUBINET_BAD_IMAGE] = "bad image",
      [CUBINET_OUT_OF_MEMORY] = "out of memory",
  };
  return (size_t)status < sizeof names / sizeof *names ? names[status] : "unknown";
}

#include "environment.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static Environment variables;

static bool is_set(const char *name) {
  const char *value = getenv(name);
  return value != NULL && *value != '\0' && strcmp(value, "0") != 0;
}

static void read_variables(void) {
  variables = (Environment){.log = is_set("CUBINET_LOG"),
                            .portable = is_set("CUBINET_PORTABLE"),
                            .unproven = is_set("CUBINET_UNPROVEN")};
}

const Environment *environment(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_variables);
  return &variables;
}

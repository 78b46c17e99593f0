/* The environment variables, read once, on first need. */
#pragma once

#include <stdbool.h>

typedef struct Environment {
  bool log;      /* CUBINET_LOG */
  bool portable; /* CUBINET_PORTABLE */
  bool unproven; /* CUBINET_UNPROVEN */
} Environment;

const Environment *environment(void);

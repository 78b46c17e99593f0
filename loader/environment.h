/* The environment variables, read once, on first need. */
#ifndef CUBINET_ENVIRONMENT_H
#define CUBINET_ENVIRONMENT_H

#include <stdbool.h>

typedef struct Environment {
  bool log;      /* CUBINET_LOG */
  bool portable; /* CUBINET_PORTABLE */
} Environment;

const Environment *environment(void);

#endif

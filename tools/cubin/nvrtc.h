/* NVRTC, opened when something must be compiled: a tree whose cubins are current needs none. */
#pragma once

#include "sources.h"
#include "support.h"

typedef struct Compiled {
  Bytes cubin;
  Bytes ptx;
} Compiled;

/* Uses the library that the variable NVRTC names, or else searches the usual places. False if
 * there is none. */
bool open_nvrtc(void);

/* Ends the process on an error or a warning, after printing the compiler's log. */
Compiled compile_with_nvrtc(const Sources *sources, const char *const *options, int option_count);

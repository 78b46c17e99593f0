/* Reads what a cubin, an ELF file, says about its one kernel. */
#pragma once

#include "common/traits.h"
#include "support.h"

typedef struct CubinFacts {
  KernelTraits traits;
  KernelProperty properties[KERNEL_MAX_PROPERTIES]; /* zeros after the last */
  int property_count;
  KernelOrigin origin;
  int registers;
  int stack_bytes; /* local memory of each thread: spills, and arrays indexed at run time */
} CubinFacts;

/* False if `image` is damaged, or is not the cubin of a kernel called `name`. */
bool read_cubin(Bytes image, const char *name, CubinFacts *facts);

/* Whether the code, for sm_90 or later, has an asynchronous copy that ptxas is known to miscompile:
 * one with a cache policy and a uniform register in its target address. */
bool has_miscompiled_copy(Bytes image, const char *name);

/* The compiler may move a load of constant data above await_previous_kernel. For sm_90 and later.
 */
bool loads_before_waiting(Bytes image, const char *name);

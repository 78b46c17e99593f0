/* The benchmark cases of the GEMM, packing and quantising; docs/performance.md has their grammar.
 */
#ifndef CUBINET_HARNESS_GEMM_CASES_H
#define CUBINET_HARNESS_GEMM_CASES_H

#include "check/gemm/case.h"

typedef struct GemmBench {
  enum { MULTIPLYING, PACKING, QUANTISING } work;
  GemmSpec spec;
  bool plain; /* it has no options */
} GemmBench;

/* Ends in null. */
extern const char *const usual_gemm_cases[];

bool parse_gemm_case(const char *name, GemmBench *result);

#endif

/* What the checks and benchmarks of the GEMM and of packing share. */
#pragma once

#include "check/gemm/case.h"
#include "check/operator.h"

Check check_gemm, check_prepare, check_permute, check_combine_parts;

/* One that the kernel's property accepts. */
int any_value(const cubinet_kernel *kernel, const char *name, Random *random);

/* Case `turn` goes through the groups and layouts in order; the rest is drawn. */
void draw_weights(GemmSpec *spec, int turn, Random *random);

/* Changes groups that the kernel does not serve, and perhaps k. */
void fit_groups(GemmSpec *spec, const cubinet_kernel *kernel, int turn);

/* A helper is reached through a main kernel of its own target. */
void run_with_helper(int index, GemmSpec spec, Random *random, Verdict *verdict);

typedef struct GemmBench {
  GemmSpec spec;
  bool plain; /* it has no options */
} GemmBench;

extern const char *const usual_gemm_cases[];

/* docs/performance.md has the grammar. The first reads a format of weights, and its slash. */
bool take_format(const char **text, GemmSpec *spec);
bool parse_gemm_case(const char *name, bool of_packing, GemmBench *result);

static inline size_t checkpoint_bytes(const GemmCase *test) {
  return test->codes.bytes + test->scales.bytes + test->zeros.bytes;
}

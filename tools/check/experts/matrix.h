/* Random weights for each of many experts, and the fp64 products with them. */
#pragma once

#include "check/formats.h"
#include "check/gemm/check.h"

/* Expert e has a copy of the weights of kind e mod `kinds`. */
enum { MOST_KINDS = 7 };

typedef struct ExpertMatrix {
  GemmCase of_kind[MOST_KINDS];
  int kinds;
  Buffer w, scales, bias;
  cubinet_expert_weights weights;
} ExpertMatrix;

/* Of `spec` it takes the weights, the bias, n and k. False, with the verdict failed, if the library
 * refuses. */
bool create_expert_matrix(ExpertMatrix *matrix, GemmSpec spec, int experts, int kinds,
                          Random *random, Verdict *verdict);
void destroy_expert_matrix(ExpertMatrix *matrix);

/* Returns [rows][n], for the caller to free, from x [rows][k]. A row whose expert is -1 gets zeros.
 */
double *apply_experts(const ExpertMatrix *matrix, const int *experts, int rows, const double *x);

/* Those that the kernel serves; see draw_weights. */
GemmSpec draw_expert_weights(const cubinet_kernel *kernel, int n, int k, int turn, Random *random);

/* The relative L2 error of a row of 16-bit values. A row of zeros must be exact. */
double error_of_row(const Buffer *found, cubinet_dtype dtype, size_t first, const double *right,
                    int width);

/* Whether so many 16-bit values of the host copy were never written. */
bool is_untouched(const Buffer *buffer, size_t first, size_t count);

/* In moe.c: a few calls of cubinet_moe, with this kernel for both projections unless it is a
 * helper. */
void check_moe_with(const cubinet_kernel *kernel, Random *random, Verdict *verdict);

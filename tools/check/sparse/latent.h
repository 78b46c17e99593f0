/* MLA over lists, in the caches that only the kernels of the role sparse_latent read. */
#pragma once

#include "check/operator.h"

Check check_sparse_latent;

bool is_sparse_latent_case(const char *name);
void bench_sparse_latent(const char *kernel_name, Random *random, Result *result);

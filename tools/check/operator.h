/* What each family of kernels gives to cubinet-check. */
#ifndef CUBINET_HARNESS_FAMILIES_H
#define CUBINET_HARNESS_FAMILIES_H

#include "check/random.h"
#include "check/report.h"
#include "cubinet/cubinet.h"

/* Each runs a table entry, which the GPU can run, against the reference. */
void check_decode(int index, Random *random, Verdict *verdict);
void check_combine(int index, Random *random, Verdict *verdict);
void check_options_combine(int index, Random *random, Verdict *verdict);
void check_latent(int index, Random *random, Verdict *verdict);
void check_latent_combine(int index, Random *random, Verdict *verdict);
void check_append(int index, Random *random, Verdict *verdict);
void check_append_helper(int index, Random *random, Verdict *verdict);
void check_write(int index, Random *random, Verdict *verdict);
void check_merge(int index, Random *random, Verdict *verdict);
void check_gemm(int index, Random *random, Verdict *verdict);
void check_prepare(int index, Random *random, Verdict *verdict);
void check_combine_parts(int index, Random *random, Verdict *verdict);
void check_pack(int index, Random *random, Verdict *verdict);
void check_order(int index, Random *random, Verdict *verdict);
void check_quantize(int index, Random *random, Verdict *verdict);

/* Each checks and times the case that result->name describes. A null kernel_name leaves the
 * choice to the library. */
void bench_layer(const char *kernel_name, Random *random, Result *result);
void bench_gemm(const char *kernel_name, Random *random, Result *result);
void bench_host_time(const char *kernel_name, Random *random, Result *result);

#endif

/* One call of an operator that makes rows, with random operands. */
#pragma once

#include "check/buffer.h"
#include "check/operator.h"

enum { MOST_ROW_INPUTS = 8 };

typedef struct RowCase RowCase;

struct RowCase {
  union {
    cubinet_norm_args norm;
    cubinet_activation_args activation;
    cubinet_gather_args gather;
    cubinet_sample_args sample;
    cubinet_attention_args attention;
    cubinet_select_keys_args select_keys;
    cubinet_write_rows_args write_rows;
  };
  cubinet_status (*launch)(const RowCase *test);
  void (*verify)(const RowCase *test, Verdict *verdict); /* once the outputs are downloaded */
  const void *shape; /* what `verify` needs besides the arguments */
  Buffer out, second_out, workspace;
  Buffer inputs[MOST_ROW_INPUTS];
  size_t unread_bytes; /* of the inputs */
};

void destroy_row_case(RowCase *test);

/* Launches and verifies it. Its flags are at the same place whichever operator it is for. */
void run_row_case(RowCase *test, Verdict *verdict);

/* The shape of a 16-bit output, and the fp64 values of one of its rows. */
typedef struct Expected {
  cubinet_dtype dtype;
  int m, n;
  int64_t stride;
  void (*row)(const RowCase *test, size_t row, double *values);
  bool is_exact; /* once they are rounded */
} Expected;

/* Of a large output it checks a sample of the rows. */
void verify_rows(const RowCase *test, const Buffer *out, Expected expected, Verdict *verdict);

/* A quantised output must have the bits that cubinet_quantize makes of test->out, which is there
 * already. redirect(test, rows) gives the case the output of `rows`. */
void check_fused_quantisation(const RowCase *test, Expected shape,
                              void (*redirect)(RowCase *test, const cubinet_quantize_args *rows),
                              Random *random, Verdict *verdict);

#define TAKE_OUTPUT(args, rows)                                                                    \
  ((args).flags |= (rows)->flags, (args).out_dtype = (rows)->out_dtype, (args).out = (rows)->out,  \
   (args).out_stride = (rows)->out_stride, (args).scales = (rows)->scales,                         \
   (args).nvfp4_scales = (rows)->nvfp4_scales, (args).global_scale = (rows)->global_scale,         \
   (args).scale_layout = (rows)->scale_layout)

/* A benchmark case is called OPERATOR/MxN, and may end in one of the operator's options. */
typedef struct RowShape {
  int m, n;
  int option; /* its index among them, from 1; 0 for none */
  const char *kernel_name;
  void *more; /* for a shape that these do not describe */
} RowShape;

/* Also says what the call would launch. */
typedef cubinet_status CreateRowCase(RowCase *test, RowShape shape, Random *random,
                                     cubinet_plan *plan);

typedef struct RowBench {
  const char *name;
  const char *const *options;
  CreateRowCase *create;
} RowBench;

bool parse_row_case(const RowBench *family, const char *name, RowShape *shape);

/* The floor is a copy of as many bytes. */
void time_row_case(CreateRowCase *create, RowShape shape, Random *random, Result *result);
void bench_row_case(const RowBench *family, const char *kernel_name, Random *random,
                    Result *result);

/* Defines NAME_checks, given `roles`, `usual_cases` and a RowBench called `family`. */
#define DEFINE_ROW_CHECKS(name)                                                                    \
  static bool is_case(const char *text) {                                                          \
    return parse_row_case(&family, text, &(RowShape){0});                                          \
  }                                                                                                \
  static void bench(const char *kernel_name, Random *random, Result *result) {                     \
    bench_row_case(&family, kernel_name, random, result);                                          \
  }                                                                                                \
  const Checks name##_checks = {roles, usual_cases, is_case, bench}

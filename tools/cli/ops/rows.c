/* The operators whose request is just rows: norm, activation, gather, sample and causal_conv. */
#include "cli/operator.h"

enum { USUAL_VOCABULARY = 128256 };

/* Declares `args`, and words it. */
#define READ_ROWS(name, usual_n)                                                                   \
  cubinet_##name##_args args = {.size = sizeof args,                                               \
                                .dtype = value_or(&dtype_flag, CUBINET_BF16),                      \
                                .m = value_or(&m_flag, USUAL_M),                                   \
                                .n = value_or(&n_flag, usual_n),                                   \
                                .kernel_name = text_of(&kernel_flag)};                             \
  add_text(request, "%d x %d of %s", args.m, args.n, cubinet_dtype_name(args.dtype))

static cubinet_status match_norm(Request *request) {
  READ_ROWS(norm, USUAL_SIDE);
  return cubinet_norm_match(&args, &request->device, &request->plan);
}

static cubinet_status match_activation(Request *request) {
  READ_ROWS(activation, USUAL_SIDE);
  return cubinet_activation_match(&args, &request->device, &request->plan);
}

static cubinet_status match_gather(Request *request) {
  READ_ROWS(gather, USUAL_SIDE);
  args.table_rows = USUAL_VOCABULARY;
  return cubinet_gather_match(&args, &request->device, &request->plan);
}

static cubinet_status match_sample(Request *request) {
  READ_ROWS(sample, USUAL_VOCABULARY);
  return cubinet_sample_match(&args, &request->device, &request->plan);
}

static cubinet_status match_causal_conv(Request *request) {
  const cubinet_causal_conv_args args = {
      .size = sizeof args,
      .dtype = value_or(&dtype_flag, CUBINET_BF16),
      .channels = value_or(&n_flag, USUAL_SIDE),
      .width = 4,
      .states = {.batch = 1, .tokens = value_or(&m_flag, USUAL_M)},
      .kernel_name = text_of(&kernel_flag)};
  add_text(request, "one request of %d x %d of %s", args.states.tokens, args.channels,
           cubinet_dtype_name(args.dtype));
  return cubinet_causal_conv_match(&args, &request->device, &request->plan);
}

/* A kernel that has no property for a size serves all. */
static bool passes(const cubinet_kernel *kernel, const Flag *flag) {
  const bool is_size = flag == &m_flag || flag == &n_flag;
  return (is_size && find_property(kernel, flag->property) == NULL) || passes_filter(kernel, flag);
}

#define ROW_FLAGS FLAGS(&dtype_flag, &m_flag, &n_flag, &portable_flag)

const Matcher norm_matcher = {ROW_FLAGS, match_norm, passes};
const Matcher activation_matcher = {ROW_FLAGS, match_activation, passes};
const Matcher gather_matcher = {ROW_FLAGS, match_gather, passes};
const Matcher causal_conv_matcher = {ROW_FLAGS, match_causal_conv, passes};
const Matcher sample_matcher = {ROW_FLAGS, match_sample, passes};

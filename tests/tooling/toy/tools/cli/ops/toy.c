#include "cubinet/toy.h"

#include "cli/operator.h"

static const Flag count_flag = {"count", "N", &counts, "toy: how many floats", true, "count"};

static cubinet_status match_toy(Request *request) {
  const cubinet_toy_args args = {sizeof args, value_or(&count_flag, 1024),
                                 .kernel_name = text_of(&kernel_flag)};
  add_text(request, "%d floats", args.count);
  return cubinet_toy_match(&args, &request->device, &request->plan);
}

const Matcher toy_matcher = {FLAGS(&count_flag), match_toy};

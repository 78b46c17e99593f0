/* cubinet match. It asks about a model of a GPU, so it needs no driver and answers alike on every
 * machine. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "commands.h"
#include "json.h"
#include "requests.h"
#include "spellings.h"

static int refuse(const Options *options, const char *reason) {
  if (has(options, FLAG_JSON)) {
    print_json_member("{\"kernel\": null, ", "reason", reason);
    printf("}\n");
  }
  fprintf(stderr, "cubinet: %s\n", reason);
  return EXIT_REFUSED;
}

static cubinet_device choose_device(const Options *options) {
  int usual_sm = 0;
  for (int i = 0; i < cubinet_kernel_count() && usual_sm != 90; ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    if (i == 0 || kernel_capability(&kernel) == 90)
      usual_sm = kernel_capability(&kernel);
  }
  cubinet_device device = {.size = sizeof device};
  if (cubinet_device_model(value_or(options, FLAG_SM, usual_sm), &device) != CUBINET_OK)
    misused("%s", cubinet_last_error());
  device.sm_count = value_or(options, FLAG_SM_COUNT, device.sm_count);
  return device;
}

void forbid_flags(const Request *request, Flag first, Flag last) {
  for (Flag flag = first; flag <= last; ++flag)
    if (has(request->options, flag))
      misused("--%s does not apply to %s", flag_name(flag), request->op);
}

void add_text(Request *request, const char *format, ...) {
  const size_t length = strlen(request->text);
  va_list values;
  va_start(values, format);
  vsnprintf(request->text + length, sizeof request->text - length, format, values);
  va_end(values);
}

static void print_json(const cubinet_device *device, const cubinet_plan *plan) {
  const cubinet_kernel kernel = kernel_at(plan->launches[plan->main_launch].kernel);
  printf("{\"kernel\": ");
  print_kernel_json(&kernel);
  printf(",\n \"device\": {\"sm\": %d, \"sm_count\": %d},\n \"launches\": [", device->sm,
         device->sm_count);
  for (int i = 0; i < plan->launch_count; ++i) {
    const cubinet_launch *launch = &plan->launches[i];
    print_json_member(i > 0 ? ",\n  {" : "\n  {", "name", kernel_at(launch->kernel).name);
    printf(", \"grid\": [%u, %u, %u], \"cluster\": %u, \"threads\": %u, \"shared_bytes\": %u}",
           launch->grid[0], launch->grid[1], launch->grid[2], launch->cluster, launch->threads,
           launch->shared_bytes);
  }
  printf("],\n \"workspace_bytes\": %" PRIu64 "}\n", plan->workspace_bytes);
}

static void print_text(const Request *request) {
  const cubinet_plan *plan = &request->plan;
  printf("request    %s\ndevice     sm_%d with %d SMs\n", request->text, request->device.sm,
         request->device.sm_count);
  for (int i = 0; i < plan->launch_count; ++i) {
    const cubinet_launch *launch = &plan->launches[i];
    printf("%-10s %s\n           grid %u x %u x %u",
           i == plan->main_launch  ? "kernel"
           : i < plan->main_launch ? "first"
                                   : "then",
           kernel_at(launch->kernel).name, launch->grid[0], launch->grid[1], launch->grid[2]);
    if (launch->cluster != 0)
      printf(" in clusters of %u", launch->cluster);
    printf(", %u threads, %u bytes of shared memory\n", launch->threads, launch->shared_bytes);
  }
  printf("workspace  %" PRIu64 " bytes\n", plan->workspace_bytes);
}

int match_request(const Options *options) {
  static const struct Operator {
    const char *name;
    cubinet_status (*match)(Request *request);
  } operators[] = {{"attention", match_attention},
                   {"cache-write", match_cache_write},
                   {"merge", match_merge},
                   {"gemm", match_gemm},
                   {"pack", match_pack},
                   {"quantize", match_quantize},
                   {NULL}};
  const char *op = options->operand != NULL ? options->operand : options->texts[FLAG_OP];
  if (op == NULL)
    misused("match needs an operator: " OPERATOR_NAMES);
  if (has(options, FLAG_OP) && !is_spelled(op, options->texts[FLAG_OP]))
    misused("--op is \"%s\", but the operator is %s", options->texts[FLAG_OP], op);
  const struct Operator *found = operators;
  while (found->name != NULL && !is_spelled(op, found->name))
    ++found;
  if (found->name == NULL)
    misused("the operator is \"%s\"; match takes " OPERATOR_NAMES, op);

  Request request = {op, options, choose_device(options), {.size = sizeof request.plan}};
  if (found->match(&request) != CUBINET_OK)
    return refuse(options, request.refusal != NULL ? request.refusal : cubinet_last_error());
  if (has(options, FLAG_JSON))
    print_json(&request.device, &request.plan);
  else
    print_text(&request);
  return 0;
}

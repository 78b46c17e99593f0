/* cubinet match. It asks about a model of a GPU, so it needs no driver and answers alike on every
 * machine. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "cli/commands.h"
#include "ops/list.h"

#define DECLARE(name, functions) extern const Matcher name##_matcher;
#define ENTRY(name, functions) {#name, &name##_matcher},
#define NAME(name, functions) ", " #name

OPERATORS(DECLARE)
static const struct Entry {
  const char *op;
  const Matcher *matcher;
} entries[] = {OPERATORS(ENTRY){NULL}};

const char *const operator_names = &OPERATORS(NAME)[2];

const Matcher *find_matcher(const char *op) {
  const struct Entry *entry = entries;
  while (entry->op != NULL && !is_spelled(op, entry->op))
    ++entry;
  return entry->matcher;
}

void accept_operators_flags(bool only_filters) {
  for (const struct Entry *entry = entries; entry->op != NULL; ++entry)
    for (const Flag *const *flag = entry->matcher->flags; *flag != NULL; ++flag)
      if ((*flag)->filters || !only_filters)
        accept_flag(*flag);
}

static bool is_among(const Flag *wanted, const Flag *const *flags) {
  while (*flags != NULL && strcmp((*flags)->name, wanted->name) != 0)
    ++flags;
  return *flags != NULL;
}

static void refuse_foreign_flags(const Matcher *matcher, const char *op) {
  for (const Option *option = options; option->flag != NULL; ++option)
    for (const struct Entry *entry = entries; entry->op != NULL; ++entry)
      if (option->text != NULL && is_among(option->flag, entry->matcher->flags) &&
          !is_among(option->flag, matcher->flags))
        misused("--%s does not apply to %s", option->flag->name, op);
}

static int refuse(const char *reason) {
  if (has(&json_flag))
    print_json(json_pack("{s:n, s:o}", "kernel", "reason", json_message(reason)));
  fprintf(stderr, "cubinet: %s\n", reason);
  return EXIT_REFUSED;
}

static cubinet_device choose_device(void) {
  int usual_sm = 0;
  for (int i = 0; i < cubinet_kernel_count() && usual_sm != 90; ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    if (i == 0 || kernel_capability(&kernel) == 90)
      usual_sm = kernel_capability(&kernel);
  }
  cubinet_device device = {.size = sizeof device};
  if (cubinet_device_model(value_or(&sm_flag, usual_sm), &device) != CUBINET_OK)
    misused("%s", cubinet_last_error());
  device.sm_count = value_or(&sm_count_flag, device.sm_count);
  return device;
}

void add_text(Request *request, const char *format, ...) {
  const size_t length = strlen(request->text);
  va_list values;
  va_start(values, format);
  vsnprintf(request->text + length, sizeof request->text - length, format, values);
  va_end(values);
}

static json_t *plan_json(const cubinet_device *device, const cubinet_plan *plan) {
  const cubinet_kernel kernel = main_kernel(plan);
  json_t *launches = json_array();
  for (const cubinet_launch *launch = plan->launches; launch < plan->launches + plan->launch_count;
       ++launch)
    json_array_append_new(
        launches,
        json_pack("{s:s, s:[iii], s:i, s:i, s:i}", "name", kernel_at(launch->kernel).name, "grid",
                  launch->grid[0], launch->grid[1], launch->grid[2], "cluster", launch->cluster,
                  "threads", launch->threads, "shared_bytes", launch->shared_bytes));
  return json_pack("{s:o, s:{s:i, s:i}, s:o, s:I}", "kernel", kernel_json(&kernel), "device", "sm",
                   device->sm, "sm_count", device->sm_count, "launches", launches,
                   "workspace_bytes", (json_int_t)plan->workspace_bytes);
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

int match_request(const char *op) {
  op = op != NULL ? op : text_of(&op_flag);
  if (op == NULL)
    misused("match needs an operator: %s", operator_names);
  if (has(&op_flag) && !is_spelled(op, text_of(&op_flag)))
    misused("--op is \"%s\", but the operator is %s", text_of(&op_flag), op);
  const Matcher *matcher = find_matcher(op);
  if (matcher == NULL)
    misused("the operator is \"%s\"; match takes one of %s", op, operator_names);
  refuse_foreign_flags(matcher, op);

  Request request = {choose_device(), {.size = sizeof request.plan}};
  if (matcher->match(&request) != CUBINET_OK)
    return refuse(request.refusal != NULL ? request.refusal : cubinet_last_error());
  if (has(&json_flag))
    print_json(plan_json(&request.device, &request.plan));
  else
    print_text(&request);
  return 0;
}

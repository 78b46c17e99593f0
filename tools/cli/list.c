/* cubinet list-kernels */
#include <inttypes.h>
#include <stdio.h>

#include "cli/commands.h"

enum { CELL_SIZE = 32 };

static bool has_target(int sm) {
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    if (kernel_capability(&kernel) == sm && kernel.features & CUBINET_KERNEL_PORTABLE)
      return true;
  }
  return false;
}

/* The target of that number or, if that has no portable kernels, whatever runs on such a GPU. */
static bool passes_sm(int index, int sm, bool is_target) {
  const cubinet_kernel kernel = kernel_at(index);
  cubinet_device device = {.size = sizeof device};
  if (is_target)
    return kernel_capability(&kernel) == sm;
  return cubinet_device_model(sm, &device) == CUBINET_OK &&
         cubinet_kernel_runs_on(index, &device) == CUBINET_OK;
}

static bool passes_op(const cubinet_kernel *kernel, const char *op) {
  return op == NULL || is_spelled(op, kernel->op) || is_spelled(op, kernel->role);
}

static bool passes_properties(const cubinet_kernel *kernel) {
  const Matcher *matcher = find_matcher(kernel->op);
  for (const Option *option = options; option->flag != NULL; ++option)
    if (option->flag->property != NULL &&
        !(matcher->passes != NULL ? matcher->passes : passes_filter)(kernel, option->flag))
      return false;
  return !has(&portable_flag) || (kernel->features & CUBINET_KERNEL_PORTABLE);
}

static void check_op(const char *op) {
  bool known = op == NULL;
  for (int i = 0; i < cubinet_kernel_count() && !known; ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    known = passes_op(&kernel, op);
  }
  if (!known)
    misused("--op is \"%s\"; it takes %s, or a role such as decode", op, operator_names);
}

/* Such as "bf16", or "nvfp4|mxfp4" for a kernel that serves both. */
static void name_dtypes(const cubinet_property *property, char text[CELL_SIZE]) {
  snprintf(text, CELL_SIZE, property->min == property->max ? "%s" : "%s|%s",
           cubinet_dtype_name(property->min), cubinet_dtype_name(property->max));
}

static json_t *property_json(const cubinet_property *property) {
  char names[CELL_SIZE];
  if (property->kind == CUBINET_PROPERTY_RANGE)
    return json_pack("{s:i, s:i, s:i}", "min", property->min, "max", property->max, "step",
                     property->multiple > 1 ? property->multiple : 1);
  if (property->kind == CUBINET_PROPERTY_NUMBER)
    return json_integer(property->min);
  name_dtypes(property, names);
  return json_string(names);
}

json_t *kernel_json(const cubinet_kernel *kernel) {
  json_t *row = json_pack("{s:s, s:s, s:s, s:s}", "name", kernel->name, "op", kernel->op, "role",
                          kernel->role, "sm", kernel->target);
  for (int i = 0; i < kernel->property_count; ++i)
    json_object_set_new(row, kernel->properties[i].name, property_json(&kernel->properties[i]));
  static const char *const features[] = {"portable", "dependent_launch", "ptx", "proven"};
  for (unsigned bit = 0; bit < sizeof features / sizeof *features; ++bit)
    json_object_set_new(row, features[bit], json_boolean(kernel->features >> bit & 1));
  json_object_update_new(
      row, json_pack("{s:i, s:i, s:i, s:I, s:I, s:o, s:s}", "threads", kernel->threads,
                     "shared_bytes", kernel->shared_bytes, "registers", kernel->registers,
                     "cubin_bytes", (json_int_t)kernel->image_bytes, "embedded_bytes",
                     (json_int_t)kernel->embedded_bytes, "compiler",
                     version_json(kernel->compiler_version), "sha256", kernel->sha256));
  return row;
}

static const struct {
  const char *property, *heading;
} columns[] = {{"dtype", "DTYPE    "},   {"weight", "WEIGHTS    "}, {"kv_dtype", "CACHE"},
               {"head_dim", "HEAD DIM"}, {"q_per_kv", "Q PER KV"},  {"page_size", "PAGE SIZE"}};

static void print_heading(void) {
  printf("%-54s %-11s %-4s", "NAME", "OP", "SM");
  for (size_t i = 0; i < sizeof columns / sizeof *columns; ++i)
    printf("  %s", columns[i].heading);
  printf("  THREADS  SHARED  REGS   BYTES  PROVEN\n");
}

static void print_line(const cubinet_kernel *kernel) {
  printf("%-54s %-11s %-4s", kernel->name, kernel->op, kernel->target);
  for (size_t i = 0; i < sizeof columns / sizeof *columns; ++i) {
    const cubinet_property *property = find_property(kernel, columns[i].property);
    char cell[CELL_SIZE] = "-";
    if (property != NULL && property->kind == CUBINET_PROPERTY_DTYPE)
      name_dtypes(property, cell);
    else if (property != NULL && property->max >= 1 << 30)
      snprintf(cell, sizeof cell, "any");
    else if (property != NULL)
      snprintf(cell, sizeof cell, property->min == property->max ? "%d" : "%d-%d", property->min,
               property->max);
    printf("  %-*s", (int)strlen(columns[i].heading), cell);
  }
  printf("  %7d  %6d  %4d  %6" PRIu64 "  %s\n", kernel->threads, kernel->shared_bytes,
         kernel->registers, kernel->image_bytes,
         kernel->features & CUBINET_KERNEL_PROVEN ? "yes" : "no");
}

int list_kernels(const char *operand) {
  (void)operand;
  check_op(text_of(&op_flag));
  const int sm = value_or(&sm_flag, 0);
  const bool is_target = has_target(sm);
  json_t *rows = has(&json_flag) ? json_array() : NULL;
  int shown = 0;
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    if (!passes_op(&kernel, text_of(&op_flag)) || !passes_properties(&kernel) ||
        (sm != 0 && !passes_sm(i, sm, is_target)))
      continue;
    if (rows != NULL) {
      json_array_append_new(rows, kernel_json(&kernel));
      continue;
    }
    if (shown++ == 0)
      print_heading();
    print_line(&kernel);
  }
  if (rows != NULL)
    print_json(rows);
  else
    printf("%d of %d kernels\n", shown, cubinet_kernel_count());
  return 0;
}

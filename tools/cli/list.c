/* cubinet list-kernels */
#include <inttypes.h>
#include <stdio.h>

#include "commands.h"
#include "json.h"
#include "spellings.h"

enum { CELL_SIZE = 32 };

static bool has_target(int sm) {
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    if (kernel_capability(&kernel) == sm)
      return true;
  }
  return false;
}

/* The target of that number or, if the build has none, whatever runs on such a GPU. */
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

/* The table has what a kernel meets: NVFP4 activations reach it in 16 bits, and groups of more than
 * 128 columns as several of 128. */
static bool serves(const cubinet_kernel *kernel, const cubinet_property *property, Flag flag,
                   int value) {
  if (flag == FLAG_ACT_DTYPE && value == CUBINET_NVFP4 && strcmp(kernel->op, "gemm") == 0)
    return property_accepts(find_property(kernel, "weight"), value);
  return property_accepts(property, flag == FLAG_GROUP_SIZE ? value % 128 : value);
}

static bool passes_properties(const cubinet_kernel *kernel, const Options *options) {
  for (Flag flag = 0; flag < FLAG_COUNT; ++flag) {
    const bool follows_dtype =
        flag == FLAG_KV_DTYPE || (flag == FLAG_ACT_DTYPE && strcmp(kernel->op, "gemm") == 0);
    const Flag source = follows_dtype && !has(options, flag) ? FLAG_DTYPE : flag;
    const int value = options->values[source];
    if (flag_property(flag) == NULL || !has(options, source) || value == ANY_DTYPE)
      continue;
    const cubinet_property *property = find_property(kernel, flag_property(flag));
    if (property == NULL ? source == flag : !serves(kernel, property, flag, value))
      return false;
  }
  return !has(options, FLAG_PORTABLE) || (kernel->features & CUBINET_KERNEL_PORTABLE);
}

static void check_op(const char *op) {
  bool known = op == NULL;
  for (int i = 0; i < cubinet_kernel_count() && !known; ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    known = passes_op(&kernel, op);
  }
  if (!known)
    misused("--op is \"%s\"; it takes " OPERATOR_NAMES ", or a role such as decode", op);
}

/* Such as "bf16", or "nvfp4|mxfp4" for a kernel that serves both. */
static void name_dtypes(const cubinet_property *property, char text[CELL_SIZE]) {
  snprintf(text, CELL_SIZE, property->min == property->max ? "%s" : "%s|%s",
           cubinet_dtype_name(property->min), cubinet_dtype_name(property->max));
}

void print_kernel_json(const cubinet_kernel *kernel) {
  print_json_member("{", "name", kernel->name);
  print_json_member(", ", "op", kernel->op);
  print_json_member(", ", "role", kernel->role);
  print_json_member(", ", "sm", kernel->target);
  for (int i = 0; i < kernel->property_count; ++i) {
    const cubinet_property *property = &kernel->properties[i];
    char names[CELL_SIZE];
    name_dtypes(property, names);
    if (property->kind == CUBINET_PROPERTY_DTYPE)
      print_json_member(", ", property->name, names);
    else if (property->kind == CUBINET_PROPERTY_RANGE)
      printf(", \"%s\": {\"min\": %d, \"max\": %d, \"step\": %d}", property->name, property->min,
             property->max, property->multiple > 1 ? property->multiple : 1);
    else
      printf(", \"%s\": %d", property->name, property->min);
  }
  static const char *const features[] = {"portable", "dependent_launch", "ptx"};
  for (unsigned bit = 0; bit < sizeof features / sizeof *features; ++bit)
    printf(", \"%s\": %s", features[bit], kernel->features >> bit & 1 ? "true" : "false");
  printf(", \"threads\": %d, \"shared_bytes\": %d, \"registers\": %d, \"cubin_bytes\": %" PRIu64
         ", \"embedded_bytes\": %" PRIu64 ", \"compiler\": \"%d.%d\"",
         kernel->threads, kernel->shared_bytes, kernel->registers, kernel->image_bytes,
         kernel->embedded_bytes, kernel->compiler_version / 1000,
         kernel->compiler_version % 1000 / 10);
  print_json_member(", ", "sha256", kernel->sha256);
  putchar('}');
}

static const struct {
  const char *property, *heading;
} columns[] = {{"dtype", "DTYPE    "},   {"weight", "WEIGHTS    "}, {"kv_dtype", "CACHE"},
               {"head_dim", "HEAD DIM"}, {"q_per_kv", "Q PER KV"},  {"page_size", "PAGE SIZE"}};

static void print_heading(void) {
  printf("%-54s %-11s %-4s", "NAME", "OP", "SM");
  for (size_t i = 0; i < sizeof columns / sizeof *columns; ++i)
    printf("  %s", columns[i].heading);
  printf("  THREADS  SHARED  REGS   BYTES\n");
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
  printf("  %7d  %6d  %4d  %6" PRIu64 "\n", kernel->threads, kernel->shared_bytes,
         kernel->registers, kernel->image_bytes);
}

int list_kernels(const Options *options) {
  check_op(options->texts[FLAG_OP]);
  const bool json = has(options, FLAG_JSON), is_target = has_target(options->values[FLAG_SM]);
  int shown = 0;
  if (json)
    putchar('[');
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    if (!passes_op(&kernel, options->texts[FLAG_OP]) || !passes_properties(&kernel, options) ||
        (has(options, FLAG_SM) && !passes_sm(i, options->values[FLAG_SM], is_target)))
      continue;
    if (json) {
      printf("%s\n  ", shown > 0 ? "," : "");
      print_kernel_json(&kernel);
    } else {
      if (shown == 0)
        print_heading();
      print_line(&kernel);
    }
    ++shown;
  }
  if (json)
    printf("%s]\n", shown > 0 ? "\n" : "");
  else
    printf("%d of %d kernels\n", shown, cubinet_kernel_count());
  return 0;
}

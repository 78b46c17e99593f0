/* cubinet doctor */
#include <stdio.h>

#include "commands.h"
#include "json.h"

typedef struct Diagnosis {
  cubinet_device device;
  const char *target; /* that serves it, or null */
  int kernels;
  char problem[600];
} Diagnosis;

/* Keep this in step with docs/testing.md. */
static const char *how_checked(const char *target) {
  if (strcmp(target, "90a") == 0)
    return "run on this kind of GPU";
  if (strcmp(target, "80") == 0 || strcmp(target, "86") == 0 || strcmp(target, "89") == 0)
    return "run by proxy, as PTX on Hopper";
  return "only compiled and simulated";
}

static void print_targets(bool json) {
  for (int first = 0, end = 0; first < cubinet_kernel_count(); first = end) {
    const char *target = kernel_at(first).target;
    while (end < cubinet_kernel_count() && strcmp(kernel_at(end).target, target) == 0)
      ++end;
    if (json)
      printf("%s{\"sm\": \"%s\", \"kernels\": %d, \"checked\": \"%s\"}", first > 0 ? ", " : "",
             target, end - first, how_checked(target));
    else
      printf("  sm_%-5s %d kernels; %s\n", target, end - first, how_checked(target));
  }
}

/* Asks for a common request, whose refusal also says what to do. */
static Diagnosis diagnose(int ordinal, int driver_version) {
  Diagnosis found = {.device.size = sizeof found.device};
  const cubinet_attention_args request = {.size = sizeof request,
                                          .dtype = CUBINET_BF16,
                                          .batch = 1,
                                          .q_heads = 1,
                                          .kv_heads = 1,
                                          .head_dim = 128,
                                          .max_kv_len = 1};
  cubinet_plan plan = {.size = sizeof plan};
  if (cubinet_device_query(ordinal, &found.device) != CUBINET_OK ||
      cubinet_attention_match(&request, &found.device, &plan) != CUBINET_OK) {
    snprintf(found.problem, sizeof found.problem, "%s", cubinet_last_error());
    return found;
  }
  const cubinet_kernel kernel = kernel_at(plan.launches[0].kernel);
  if (kernel.compiler_version / 1000 > driver_version / 1000) {
    snprintf(
        found.problem, sizeof found.problem,
        "the kernels need a driver for CUDA %d, and this one serves CUDA %d. Update the driver "
        "(580 or later for CUDA 13), or rebuild with NVRTC 12.9",
        kernel.compiler_version / 1000, driver_version / 1000);
    return found;
  }
  found.target = kernel.target;
  for (int i = 0; i < cubinet_kernel_count(); ++i)
    found.kernels += strcmp(kernel_at(i).target, kernel.target) == 0 &&
                     cubinet_kernel_runs_on(i, &found.device) == CUBINET_OK;
  return found;
}

static void print_gpu(int ordinal, const Diagnosis *found, bool json) {
  const cubinet_device *device = &found->device;
  const char *checked = found->target != NULL ? how_checked(found->target) : NULL;
  if (json) {
    print_json_member(ordinal > 0 ? ",\n  {" : "\n  {", "name", device->name);
    printf(", \"sm\": %d, \"sm_count\": %d, \"kernels\": %d", device->sm, device->sm_count,
           found->kernels);
    if (found->target != NULL)
      printf(", \"target\": \"%s\", \"checked\": \"%s\"", found->target, checked);
    else
      print_json_member(", \"target\": null, ", "problem", found->problem);
    putchar('}');
    return;
  }
  printf("GPU %d: %s, sm_%d, %d SMs\n", ordinal, device->name, device->sm, device->sm_count);
  if (found->target != NULL)
    printf("  served by %d kernels for sm_%s; %s\n", found->kernels, found->target, checked);
  else
    printf("  not served: %s\n", found->problem);
}

static void print_driver(const cubinet_driver *driver, bool found, bool json) {
  const int major = driver->version / 1000, minor = driver->version % 1000 / 10;
  if (json && found)
    printf("],\n \"driver\": {\"cuda\": \"%d.%d\"},\n \"gpus\": [", major, minor);
  else if (json) {
    print_json_member("],\n \"driver\": null, ", "problem", cubinet_last_error());
    printf(",\n \"gpus\": [");
  } else if (found)
    printf("Driver: serves CUDA %d.%d\n", major, minor);
  else
    printf("Driver: %s\n  Launching needs an NVIDIA GPU and its driver; in a container, pass them "
           "in (docker run --gpus all).\n  list-kernels, match and extract work without.\n",
           cubinet_last_error());
}

int run_doctor(const Options *options) {
  const bool json = has(options, FLAG_JSON);
  const int compiler = kernel_at(0).compiler_version;
  printf(json ? "{\"version\": \"%s\", \"compiler\": \"%d.%d\",\n \"targets\": ["
              : "cubinet %s, with kernels compiled by CUDA %d.%d\n",
         cubinet_version(), compiler / 1000, compiler % 1000 / 10);
  print_targets(json);

  cubinet_driver driver = {.size = sizeof driver};
  print_driver(&driver, cubinet_driver_query(&driver) == CUBINET_OK, json);
  int served = 0;
  for (int ordinal = 0; ordinal < driver.device_count; ++ordinal) {
    const Diagnosis found = diagnose(ordinal, driver.version);
    print_gpu(ordinal, &found, json);
    served += found.target != NULL;
  }
  if (json)
    printf("]}\n");
  return served > 0 ? 0 : EXIT_REFUSED;
}

/* cubinet doctor */
#include <stdio.h>

#include "cli/commands.h"

typedef struct Diagnosis {
  cubinet_device device;
  const char *target; /* that serves it, or null */
  int kernels;
  char problem[600];
} Diagnosis;

/* Each finding is both said and put into the JSON, and one of the two is printed. */
#define say(...) (void)(has(&json_flag) || printf(__VA_ARGS__))

/* Keep this in step with docs/testing.md. */
static const char *how_checked(const char *target) {
  if (strcmp(target, "90a") == 0)
    return "run on this kind of GPU";
  if (strcmp(target, "80") == 0 || strcmp(target, "86") == 0 || strcmp(target, "89") == 0)
    return "run by proxy, as PTX on Hopper";
  return "only compiled and simulated";
}

static json_t *describe_targets(void) {
  json_t *targets = json_array();
  for (int first = 0, end = 0; first < cubinet_kernel_count(); first = end) {
    const char *target = kernel_at(first).target;
    int unproven = 0;
    for (; end < cubinet_kernel_count() && strcmp(kernel_at(end).target, target) == 0; ++end)
      unproven += !(kernel_at(end).features & CUBINET_KERNEL_PROVEN);
    json_array_append_new(targets, json_pack("{s:s, s:i, s:s, s:i, s:b}", "sm", target, "kernels",
                                             end - first, "checked", how_checked(target),
                                             "unproven", unproven, "proven", unproven == 0));
    say("  sm_%-5s %d kernels; %s; %d unproven\n", target, end - first, how_checked(target),
        unproven);
  }
  return targets;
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

static json_t *describe_gpu(int ordinal, const Diagnosis *found) {
  const cubinet_device *device = &found->device;
  const char *checked = found->target != NULL ? how_checked(found->target) : NULL;
  say("GPU %d: %s, sm_%d, %d SMs\n", ordinal, device->name, device->sm, device->sm_count);
  if (checked != NULL)
    say("  served by %d kernels for sm_%s; %s\n", found->kernels, found->target, checked);
  else
    say("  not served: %s\n", found->problem);
  return json_pack("{s:o, s:i, s:i, s:i, s:s?, s:s*, s:o*}", "name", json_message(device->name),
                   "sm", device->sm, "sm_count", device->sm_count, "kernels", found->kernels,
                   "target", found->target, "checked", checked, "problem",
                   checked == NULL ? json_message(found->problem) : NULL);
}

static json_t *describe_driver(cubinet_driver *driver) {
  if (cubinet_driver_query(driver) == CUBINET_OK) {
    say("Driver: serves CUDA %d.%d\n", driver->version / 1000, driver->version % 1000 / 10);
    return json_pack("{s:{s:o}}", "driver", "cuda", version_json(driver->version));
  }
  say("Driver: %s\n  Launching needs an NVIDIA GPU and its driver; in a container, pass them "
      "in (docker run --gpus all).\n  list-kernels, match and extract work without.\n",
      cubinet_last_error());
  return json_pack("{s:n, s:o}", "driver", "problem", json_message(cubinet_last_error()));
}

int run_doctor(const char *operand) {
  (void)operand;
  const int compiler = kernel_at(0).compiler_version;
  say("cubinet %s, with kernels compiled by CUDA %d.%d\n", cubinet_version(), compiler / 1000,
      compiler % 1000 / 10);
  json_t *gpus = json_array(),
         *report = json_pack("{s:s, s:o, s:o, s:o}", "version", cubinet_version(), "compiler",
                             version_json(compiler), "targets", describe_targets(), "gpus", gpus);
  cubinet_driver driver = {.size = sizeof driver};
  json_object_update_new(report, describe_driver(&driver));
  int served = 0;
  for (int ordinal = 0; ordinal < driver.device_count; ++ordinal) {
    const Diagnosis found = diagnose(ordinal, driver.version);
    json_array_append_new(gpus, describe_gpu(ordinal, &found));
    served += found.target != NULL;
  }
  if (has(&json_flag))
    print_json(json_incref(report));
  json_decref(report);
  return served > 0 ? 0 : EXIT_REFUSED;
}

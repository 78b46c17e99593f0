/* cubinet-wrappers: compares the simulator's version of each PTX wrapper with the real one. */
#include <stdlib.h>
#include <string.h>

#include "check/buffer.h"
#include "check/report.h"
#include "engine/engine.h"
#include "wrappers/probe.h"

enum { BLOCKS = 256, THREADS = BLOCKS * PROBE_THREADS };

/* Generated: the probe's cubin for each target, up to a null name. */
extern const struct ProbeImage {
  const char *name;
  int target;
  const unsigned char *data;
} probe_images[];

typedef struct Wrapper {
  const char *name;
  size_t offset;
  size_t words;
  double tolerance;
} Wrapper;

#define DESCRIBE(wrapper, words, tolerance)                                                        \
  {#wrapper, offsetof(ProbeResults, wrapper), words, tolerance},
static const Wrapper wrappers[] = {PROBED_WRAPPERS(DESCRIBE)};

static Buffer inputs, results;
static ProbeResults simulated[THREADS];

static bool is_mapped(const void *address, size_t bytes) {
  return (uintptr_t)address - (uintptr_t)inputs.host + bytes <= inputs.bytes ||
         (uintptr_t)address - (uintptr_t)simulated + bytes <= sizeof simulated;
}

static void run_both(const struct ProbeImage *image, DriverModule module) {
  inputs = create_input(sizeof(unsigned) * PROBE_INPUTS * THREADS);
  results = create_output(sizeof simulated);
  Random random = {1};
  for (size_t i = 0; i < inputs.bytes / sizeof(unsigned); ++i)
    ((unsigned *)inputs.host)[i] = random_bits(&random);
  upload(&inputs);

  DriverFunction function = NULL;
  GPU_CALL(cuModuleGetFunction, &function, module, image->name);
  ProbeParams params = {device_pointer(&inputs, 0), device_pointer(&results, 0)};
  GPU_CALL(cuLaunchKernel, function, BLOCKS, 1, 1, PROBE_THREADS, 1, 1, PROBE_SHARED_BYTES,
           gpu.stream, (void *[]){&params}, NULL);
  if (!download(&results))
    give_up("the probe wrote outside its results");

  params = (ProbeParams){(const unsigned *)inputs.host, simulated};
  const char *fault = run_grid(&(Grid){.kernel = find_host_kernel("wrapper_probe"),
                                       .params = &params,
                                       .blocks = {BLOCKS, 1, 1},
                                       .threads = PROBE_THREADS,
                                       .shared_bytes = PROBE_SHARED_BYTES,
                                       .target = image->target,
                                       .is_mapped = is_mapped});
  if (fault != NULL)
    give_up("%s", fault);
}

static bool agree(const unsigned char *real, const unsigned char *host, double tolerance) {
  float a = 0, b = 0;
  memcpy(&a, real, sizeof a);
  memcpy(&b, host, sizeof b);
  return memcmp(real, host, sizeof a) == 0 ||
         (tolerance > 0 && isfinite(a) && fabsf(a - b) <= tolerance * (1 + fabsf(a)));
}

static void compare(const Wrapper *wrapper, Verdict *verdict) {
  for (size_t i = 0; i < THREADS * wrapper->words; ++i) {
    const size_t thread = i / wrapper->words, word = i % wrapper->words;
    const size_t at = thread * sizeof(ProbeResults) + wrapper->offset + word * sizeof(unsigned);
    const unsigned char *real = results.host + at, *host = (unsigned char *)simulated + at;
    if (!agree(real, host, wrapper->tolerance))
      fail(verdict, "thread %zu, word %zu: 0x%08x on the GPU, 0x%08x on the host", thread, word,
           *(const unsigned *)real, *(const unsigned *)host);
  }
}

int main(void) {
  Verdict absence = {0};
  if (!open_gpu() || gpu.sim != NULL)
    skip(&absence, "needs a real GPU");
  DriverModule module = NULL;
  for (const struct ProbeImage *image = probe_images;
       image->name != NULL && absence.outcome != SKIPPED; ++image)
    if (gpu.cuModuleLoadData(&module, image->data) == DRIVER_SUCCESS)
      run_both(image, module);
  if (results.host == NULL)
    skip(&absence, "the probe was not compiled for this GPU");

  begin_report(false, results.host != NULL ? gpu.device.name : NULL, 1);
  for (size_t i = 0; i < sizeof wrappers / sizeof *wrappers; ++i) {
    Result result = {.name = wrappers[i].name, .verdict = absence};
    if (absence.outcome != SKIPPED)
      compare(&wrappers[i], &result.verdict);
    report(&result);
  }
  return end_report();
}

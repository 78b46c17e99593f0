/* Compiles one variant for one target, unless its cubin came from this very source.
 *
 * The cubin carries a digest of its sources and options. Comparing that, and not file times, lets
 * a filled cubins folder be copied into a fresh checkout. */
#include <sha2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cubin.h"
#include "nvrtc.h"

static const char usage[] =
    "usage: compile-cubin [--ptx] SOURCE_FOLDER SOURCE OUTPUT_FOLDER NAME TARGET [MACRO=VALUE...]\n"
    "       compile-cubin --find-nvrtc";

enum { MAX_OPTIONS = 64 };

/* What a context starts with. The driver makes more when a kernel needs it, and synchronises. */
enum { RESERVED_STACK_BYTES = 1024 };

typedef struct Job {
  const char *name;
  const char *cubin_path;
  const char *ptx_path; /* null unless PTX is wanted too */
  long capability;
  long allowed_stack_bytes;
  Sources sources;
  const char *options[MAX_OPTIONS];
  int option_count;
  char digest[SHA256_DIGEST_STRING_LENGTH];
} Job;

static void add_option(Job *job, const char *option) {
  if (job->option_count == MAX_OPTIONS)
    die("%s has more than %d options", job->name, MAX_OPTIONS);
  job->options[job->option_count++] = option;
}

static void digest_inputs(Job *job) {
  SHA2_CTX hash;
  SHA256Init(&hash);
  for (int i = 0; i < job->option_count; ++i)
    SHA256Update(&hash, (const uint8_t *)job->options[i], strlen(job->options[i]) + 1);
  for (int i = 0; i < job->sources.count; ++i)
    SHA256Update(&hash, (const uint8_t *)job->sources.texts[i], strlen(job->sources.texts[i]) + 1);
  SHA256End(&hash, job->digest);
}

static void describe_job(Job *job, char **words, int count, bool with_ptx) {
  static const char allowance[] = "ALLOWED_STACK_BYTES=";
  job->name = words[3];
  job->capability = strtol(words[4], NULL, 10);
  job->cubin_path = format_text("%s/%s.cubin", words[2], job->name);
  if (with_ptx)
    job->ptx_path = format_text("%s/%s.ptx", words[2], job->name);
  collect_sources(&job->sources, words[0], words[1]);
  add_option(job, format_text("-DKERNEL_NAME=%s", job->name));
  add_option(job, format_text("--gpu-architecture=sm_%s", words[4]));
  add_option(job, "--std=c++20");
  add_option(job, "--fmad=false"); /* only a written fmaf fuses, on every target alike */
  for (int i = 5; i < count; ++i) {
    if (strncmp(words[i], allowance, strlen(allowance)) == 0)
      job->allowed_stack_bytes = strtol(words[i] + strlen(allowance), NULL, 10);
    else
      add_option(job, format_text("-D%s", words[i]));
  }
  digest_inputs(job);
  add_option(job, format_text("-DKERNEL_SOURCE_DIGEST=\"%s\"", job->digest));
}

static int spilled_bytes(const CubinFacts *facts) {
  const int beyond = facts->stack_bytes - facts->traits.local_bytes;
  return beyond > 0 ? beyond : 0;
}

static bool cubin_is_current(const Job *job) {
  Bytes image = {0};
  CubinFacts facts;
  const bool current = try_read_file(job->cubin_path, &image) &&
                       read_cubin(image, job->name, &facts) &&
                       memcmp(facts.origin.source_digest, job->digest, sizeof job->digest) == 0 &&
                       spilled_bytes(&facts) <= job->allowed_stack_bytes;
  free(image.data);
  return current;
}

static bool ptx_is_current(const Job *job) {
  Bytes text = {0};
  const bool current = try_read_file(job->ptx_path, &text) && strstr(text.data, job->digest);
  free(text.data);
  return current;
}

static void compile(const Job *job) {
  if (!open_nvrtc())
    die("%s is missing or out of date, and NVRTC 12.9 or later was not found. Run "
        "tools/quickstart, which fetches it, or set NVRTC to the path of libnvrtc.so",
        job->cubin_path);
  const Compiled compiled = compile_with_nvrtc(&job->sources, job->options, job->option_count);
  CubinFacts facts;
  if (!read_cubin(compiled.cubin, job->name, &facts))
    die("%s lacks KERNEL_ENTRY or KERNEL_TRAITS", job->sources.names[0]);
  const int spilled = spilled_bytes(&facts);
  if (spilled > job->allowed_stack_bytes)
    die("%s spills %d bytes a thread; remove the spill, or declare it by adding "
        "ALLOWED_STACK_BYTES=%d to the variant",
        job->name, spilled, spilled);
  if (facts.stack_bytes > RESERVED_STACK_BYTES)
    die("%s needs %d bytes of local memory a thread; beyond %d, a launch may wait for the GPU",
        job->name, facts.stack_bytes, RESERVED_STACK_BYTES);
  if (job->capability >= 90 && has_miscompiled_copy(compiled.cubin, job->name))
    die("ptxas miscompiled an asynchronous copy in %s; see cp_async in ptx/memory.cuh", job->name);
  if (job->capability >= 90 && loads_before_waiting(compiled.cubin, job->name))
    die("%s loads from global memory before it waits for the previous kernel", job->name);

  if (job->ptx_path != NULL) {
    char *text = format_text("// Source digest %s\n%s", job->digest, compiled.ptx.data);
    replace_file(job->ptx_path, (Bytes){text, strlen(text)});
    free(text);
  }
  replace_file(job->cubin_path, compiled.cubin);
  printf("compiled %s: %d registers, %d bytes of shared memory, %d spilled, %.1f CPU-seconds\n",
         job->name, facts.registers, facts.traits.shared_bytes, spilled,
         (double)clock() / CLOCKS_PER_SEC);
  free(compiled.cubin.data);
  free(compiled.ptx.data);
}

int main(int argc, char **argv) {
  if (argc == 2 && strcmp(argv[1], "--find-nvrtc") == 0)
    return open_nvrtc() ? 0 : 1;
  const bool with_ptx = argc > 1 && strcmp(argv[1], "--ptx") == 0;
  const int first = with_ptx ? 2 : 1;
  if (argc - first < 5)
    die("%s", usage);

  static Job job;
  describe_job(&job, argv + first, argc - first, with_ptx);
  if (!cubin_is_current(&job) || (with_ptx && !ptx_is_current(&job)))
    compile(&job);
  return 0;
}

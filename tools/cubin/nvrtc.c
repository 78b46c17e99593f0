#include "nvrtc.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OLDEST_MAJOR = 12, OLDEST_MINOR = 9 }; /* the first to know sm_103a and sm_120f */

typedef void *Program;

static void *library;
static int major, minor;

#define NVRTC_CALL(name, parameter_types, ...) ((int(*) parameter_types)entry(name))(__VA_ARGS__)

typedef void (*Entry)(void);

static Entry entry(const char *name) {
  void *address = dlsym(library, name);
  if (address == NULL)
    die("this NVRTC has no %s", name);
  Entry function;
  memcpy(&function, &address, sizeof function);
  return function;
}

/* NVRTC opens its builtins by file name alone, which finds them in a wheel's folder only if they
 * are loaded already. */
static void open_builtins_beside(const char *path) {
  const char *slash = strrchr(path, '/');
  if (slash == NULL)
    return;
  char *builtins =
      format_text("%.*s/libnvrtc-builtins.so.%d.%d", (int)(slash - path), path, major, minor);
  (void)dlopen(builtins, RTLD_NOW | RTLD_GLOBAL);
  free(builtins);
}

static bool try_library(const char *path) {
  library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
  if (library == NULL)
    return false;
  NVRTC_CALL("nvrtcVersion", (int *, int *), &major, &minor);
  if (major * 100 + minor < OLDEST_MAJOR * 100 + OLDEST_MINOR) {
    fprintf(stderr, "%s is NVRTC %d.%d; %d.%d or later is needed\n", path, major, minor,
            OLDEST_MAJOR, OLDEST_MINOR);
    dlclose(library);
    return false;
  }
  open_builtins_beside(path);
  return true;
}

static bool try_toolkit(const char *folder) {
  if (folder == NULL)
    return false;
  char *pattern = format_text("%s/lib*/libnvrtc.so.[0-9][0-9]", folder);
  glob_t found = {0};
  bool opened = false;
  if (glob(pattern, 0, NULL, &found) == 0)
    for (size_t i = found.gl_pathc; i > 0 && !opened; --i)
      opened = try_library(found.gl_pathv[i - 1]);
  globfree(&found);
  free(pattern);
  return opened;
}

bool open_nvrtc(void) {
  const char *chosen = getenv("NVRTC");
  if (chosen != NULL && *chosen != '\0')
    return try_library(chosen);
  return try_toolkit(getenv("CUDA_HOME")) || try_library("libnvrtc.so.13") ||
         try_library("libnvrtc.so.12") || try_toolkit("/usr/local/cuda") ||
         try_toolkit(".deps/nvidia/*");
}

static Bytes fetch(Program program, const char *size_entry, const char *data_entry) {
  Bytes output = {0};
  if (NVRTC_CALL(size_entry, (Program, size_t *), program, &output.size) != 0)
    die("%s failed", size_entry);
  output.data = allocate(output.size + 1);
  if (NVRTC_CALL(data_entry, (Program, char *), program, output.data) != 0)
    die("%s failed", data_entry);
  return output;
}

Compiled compile_with_nvrtc(const Sources *sources, const char *const *options, int option_count) {
  Program program = NULL;
  if (NVRTC_CALL(
          "nvrtcCreateProgram",
          (Program *, const char *, const char *, int, const char *const *, const char *const *),
          &program, sources->texts[0], sources->names[0], sources->count - 1, sources->texts + 1,
          sources->names + 1) != 0)
    die("nvrtcCreateProgram failed");
  const int result = NVRTC_CALL("nvrtcCompileProgram", (Program, int, const char *const *), program,
                                option_count, options);
  const Bytes log = fetch(program, "nvrtcGetProgramLogSize", "nvrtcGetProgramLog");
  /* ptxas gives serialised warpgroup products only an "info". */
  if (result != 0 || strstr(log.data, "warning") != NULL ||
      strstr(log.data, "Performance Loss") != NULL)
    die("NVRTC %d.%d on %s with %s:\n%s", major, minor, sources->names[0], options[0], log.data);
  free(log.data);
  const Compiled compiled = {fetch(program, "nvrtcGetCUBINSize", "nvrtcGetCUBIN"),
                             fetch(program, "nvrtcGetPTXSize", "nvrtcGetPTX")};
  NVRTC_CALL("nvrtcDestroyProgram", (Program *), &program);
  return compiled;
}

/* The library's life in a process: loading, forking, unloading, and what it leaves behind. */
#include <dlfcn.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "scenarios/scenario.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#define LEAK_CHECK(action) __lsan_##action()
#else
#define LEAK_CHECK(action) (void)0
#endif

static char scratch[] = "/tmp/cubinet-scenario-XXXXXX";
static char copy_path[sizeof scratch + 16];

static void run_base(void) {
  EXPECT(open_gpu());
  expect_mean(base_spec());
}

SCENARIO("process/fork-after-match", fork_after_match, COLD_GPU) {
  cubinet_kernel kernel = {.size = sizeof kernel};
  cubinet_device device = {.size = sizeof device};
  EXPECT(cubinet_kernel_query(0, &kernel) == CUBINET_OK);
  EXPECT(cubinet_device_model((int)strtol(kernel.target, NULL, 10), &device) == CUBINET_OK);
  const cubinet_attention_args request = {.size = sizeof request,
                                          .dtype = CUBINET_FP16,
                                          .batch = 1,
                                          .q_heads = 1,
                                          .kv_heads = 1,
                                          .head_dim = 64,
                                          .max_kv_len = 9};
  EXPECT(cubinet_attention_match(&request, &device, &(cubinet_plan){sizeof(cubinet_plan)}) ==
         CUBINET_OK);
  EXPECT(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) == NULL);
  run_in_children(run_base, 1);
}

/* This program is linked to the library, so only a copy can be unloaded, or damaged. Damage is one
 * flipped bit inside every zstd frame. */
static void copy_library(bool damaged) {
  Dl_info library;
  struct stat facts;
  EXPECT(dladdr(cubinet_version(), &library) != 0 && stat(library.dli_fname, &facts) == 0);
  const size_t size = (size_t)facts.st_size;
  char *bytes = allocate(size, 1);
  FILE *file = fopen(library.dli_fname, "rb");
  EXPECT(file != NULL && fread(bytes, 1, size, file) == size && fclose(file) == 0);

  /* The magic number, then the descriptor of a single-segment frame with a checksum. */
  int frames = 0;
  for (size_t at = 0; damaged && at + 40 < size; ++at)
    if (memcmp(bytes + at, "\x28\xb5\x2f\xfd", 4) == 0 && (bytes[at + 4] & 0x3f) == 0x24) {
      bytes[at + 40] ^= 4;
      ++frames;
    }
  EXPECT(!damaged || frames == cubinet_kernel_count());

  EXPECT(mkdtemp(scratch) != NULL);
  snprintf(copy_path, sizeof copy_path, "%s/copy.so", scratch);
  file = fopen(copy_path, "wb");
  EXPECT(file != NULL && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
  free(bytes);
}

static const cubinet_api *open_copy(void **handle) {
  *handle = dlopen(copy_path, RTLD_NOW | RTLD_LOCAL);
  EXPECT(*handle != NULL);
  cubinet_get_api_function get_api = NULL;
  *(void **)&get_api = dlsym(*handle, "cubinet_get_api");
  EXPECT(get_api != NULL && get_api(1)->attention != cubinet_attention);
  return get_api(1);
}

static void remove_copy(void) {
  EXPECT(unlink(copy_path) == 0 && rmdir(scratch) == 0);
}

/* Nothing calls shutdown, and the second copy is still loaded at exit. */
SCENARIO("process/reload", reload, OPEN_GPU) {
  copy_library(false);
  AttentionCase test = make_case(base_spec());
  make_ramp(&test, 0, 1);
  for (int round = 0; round < 2; ++round) {
    void *handle = NULL;
    fill_device(&test.out, POISON);
    LEAK_CHECK(disable); /* a dlclose without a shutdown leaks, as documented */
    EXPECT(open_copy(&handle)->attention(&test.args, gpu.stream) == CUBINET_OK);
    LEAK_CHECK(enable);
    EXPECT(verify_attention_case(&test, 0, verdict));
    expect_row(&test, 0, 0, 8);
    EXPECT(round == 1 || (dlclose(handle) == 0 && !dlopen(copy_path, RTLD_NOW | RTLD_NOLOAD)));
  }
  destroy_attention_case(&test);
  remove_copy();
}

SCENARIO("process/damaged-image", damaged_image, OPEN_GPU) {
  copy_library(true);
  void *handle = NULL;
  const cubinet_api *damaged = open_copy(&handle);
  remove_copy();
  AttentionCase test = make_case(base_spec());
  EXPECT(damaged->attention(&test.args, gpu.stream) == CUBINET_BAD_IMAGE);
  EXPECT(strstr(damaged->last_error(), "damaged") != NULL);
  expect_untouched(&test);
  destroy_attention_case(&test);
}

static int files_seen;

static int count_file(const char *path, const struct stat *facts, int kind, struct FTW *place) {
  (void)path, (void)facts, (void)place;
  files_seen += kind == FTW_F;
  return 0;
}

static int remove_file(const char *path, const struct stat *facts, int kind, struct FTW *place) {
  (void)facts, (void)kind, (void)place;
  return remove(path);
}

static int count_sockets(void) {
  int sockets = 0;
  struct stat facts;
  for (int descriptor = 0; descriptor < 1024; ++descriptor)
    sockets += fstat(descriptor, &facts) == 0 && S_ISSOCK(facts.st_mode);
  return sockets;
}

/* What the driver does to start is its own affair, so sockets are counted from then on. */
static void run_base_quietly(void) {
  EXPECT(open_gpu());
  const int sockets = count_sockets();
  expect_mean(base_spec());
  EXPECT(count_sockets() == sockets);
}

SCENARIO("process/eight-cold-starts", cold_processes, COLD_GPU) {
  EXPECT(mkdtemp(scratch) != NULL && chmod(scratch, 0555) == 0);
  const char *const variables[] = {"HOME", "TMPDIR", "XDG_CACHE_HOME", "PATH"};
  for (int i = 0; i < COUNT(variables); ++i)
    setenv(variables[i], scratch, 1);
  run_in_children(run_base_quietly, 8);
  EXPECT(nftw(scratch, count_file, 8, FTW_PHYS) == 0);
  EXPECT(nftw(scratch, remove_file, 8, FTW_PHYS | FTW_DEPTH) == 0 && files_seen == 0);
}

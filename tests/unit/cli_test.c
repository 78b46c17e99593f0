/* The cubinet program, run as a user would. */
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cubin/support.h"
#include "unit/unit.h"

/* Of the latest run. */
static char *output, *errors;
static size_t output_bytes;

static char *read_back(FILE *file, size_t *bytes) {
  *bytes = (size_t)lseek(fileno(file), 0, SEEK_END);
  char *text = allocate(*bytes + 1);
  assert_int_equal(pread(fileno(file), text, *bytes, 0), *bytes);
  fclose(file);
  return text;
}

/* Returns the exit status. The words of `line` are the arguments; no shell sees them. */
static int run(const char *format, ...) __attribute__((format(printf, 1, 2)));
static int run(const char *format, ...) {
  char line[512], *words[32] = {(char *)build_path("bin/cubinet")};
  va_list values;
  va_start(values, format);
  vsnprintf(line, sizeof line, format, values);
  va_end(values);
  for (int i = 1; (words[i] = strtok(i == 1 ? line : NULL, " ")) != NULL;)
    ++i;

  FILE *streams[] = {tmpfile(), tmpfile()};
  const pid_t child = fork();
  if (child == 0) {
    dup2(fileno(streams[0]), STDOUT_FILENO);
    dup2(fileno(streams[1]), STDERR_FILENO);
    execv(words[0], words);
    _exit(127);
  }
  int status = 0;
  assert_true(waitpid(child, &status, 0) == child && WIFEXITED(status));
  free(output);
  free(errors);
  errors = read_back(streams[1], &output_bytes);
  output = read_back(streams[0], &output_bytes);
  return WEXITSTATUS(status);
}

static int occurrences(const char *words) {
  int count = 0;
  for (const char *at = output; (at = strstr(at, words)) != NULL; ++at)
    ++count;
  return count;
}

TEST(help_is_everywhere) {
  assert_int_equal(run("--help"), 0);
  assert_contains(output, "list-kernels");
  assert_int_equal(run("match --help"), 0);
  assert_contains(output, "--head-dim");
  assert_int_equal(run("--version"), 0);
  assert_contains(output, CUBINET_VERSION);
}

TEST(list_shows_every_row) {
  static const char *const keys[] = {"\"name\"",    "\"op\"",           "\"sm\": \"",
                                     "\"threads\"", "\"shared_bytes\"", "\"cubin_bytes\"",
                                     "\"sha256\""};
  assert_int_equal(run("list-kernels --json"), 0);
  for (int i = 0; i < COUNT(keys); ++i)
    assert_int_equal(occurrences(keys[i]), cubinet_kernel_count());
  assert_int_equal(run("list-kernels"), 0);
  for (int i = 0; i < cubinet_kernel_count(); ++i)
    assert_contains(output, kernel_at(i).name);
}

TEST(list_filters) {
  const int sm = served_device().sm;
  assert_int_equal(run("list-kernels --sm %d --dtype bf16 --head-dim 256 --page-size 0", sm), 0);
  assert_true(occurrences("attention_") > 0);
  assert_int_equal(occurrences("attention_"), occurrences("_bf16_kvbf16_"));
  assert_int_equal(run("list-kernels --dtype fp16 --kv-dtype any"), 0);
  assert_true(occurrences("_fp16_kve4m3_") > 0 && occurrences("_bf16_") == 0);
  assert_int_equal(run("list-kernels --sm 70 --json"), 0);
  assert_string_equal(output, "[]\n");
}

TEST(spellings_give_the_same_output) {
  const int sm = served_device().sm;
  assert_int_equal(run("match attention --sm %d --dtype bf16 --kv-dtype e4m3 --json", sm), 0);
  assert_contains(output, "{\"kernel\": {\"name\": \"attention_decode_bf16_kve4m3_d128");
  assert_contains(output, "\"workspace_bytes\"");
  char *expected = strdup(output);
  assert_int_equal(run("match attention --sm=SM_%d --dtype BFloat16 --kv-dtype=fp8 --json", sm), 0);
  assert_string_equal(output, expected);
  assert_int_equal(
      run("match --json attention --sm %d.%d --kv_dtype float8_e4m3fn", sm / 10, sm % 10), 0);
  assert_string_equal(output, expected);
  assert_int_equal(run("match attention --sm sm%s --kv-dtype FP8_E4M3 --json", kernel_at(0).target),
                   0);
  assert_string_equal(output, expected);
  free(expected);
}

TEST(match_knows_every_operator) {
  assert_int_equal(run("match attention --json --q-len 512 --ragged --tree --kv-dtype int8 "
                       "--kv-scales per_token --out-dtype fp8"),
                   0);
  assert_contains(output, "{\"kernel\": {\"name\": \"attention_append_bf16_kvint8_d128");
  assert_contains(output, "attention_decode_bf16_kvint8_d128");
  assert_int_equal(run("match Cache_Write --kv-dtype int4 --kv-scales channel"), 0);
  assert_contains(output, "cache_write_bf16_d256");
  assert_int_equal(run("match attention --head-dim 576 --head-dim-v 512 --q-per-kv 128"), 0);
  assert_contains(output, "attention_latent_bf16_kvbf16_d576x512");
  assert_int_equal(run("match attention --head-dim 576 --own-v"), 0);
  assert_contains(output, "attention_append_bf16_kvbf16_d576x576");
  assert_int_equal(run("match cache-write --latent --kv-dtype fp8"), 0);
  assert_contains(output, "cache_write_bf16_d576");
  assert_int_equal(run("match merge --dtype half"), 0);
  assert_contains(output, "merge_fp16");
  assert_int_equal(run("match attention --kv-dtype int4 --kv-scales token"), 1);
  assert_contains(errors, "scale_mode");
}

TEST(match_knows_every_weight_format) {
  static const char *const cases[][2] = {
      {"gemm --weight int4 --m 1 --n 464 --k 232 --group-size 128", "_int4_bf16"},
      {"gemm --weight int8 --dtype half --m 300 --group-size 0", "_int8_fp16"},
      {"gemm --weight fp8-block --m 5", "_e4m3_bf16"},
      {"gemm --weight fp8-block --act-dtype e4m3 --m 4096 --portable", "gemm_tiled_e4m3_e4m3"},
      {"gemm --weight nvfp4 --act-dtype nvfp4", "gemm_prepare"},
      {"gemm --weight MXFP4 --group-size 32 --json", "_fp4_bf16"},
      {"pack --weight nvfp4", "pack_fp4_bf16"},
      {"quantize --act-dtype nvfp4 --m 3", "quantize_bf16_to_nvfp4"}};
  for (int i = 0; i < COUNT(cases); ++i) {
    assert_int_equal(run("match %s", cases[i][0]), 0);
    assert_contains(output, cases[i][1]);
  }
  assert_int_equal(run("list-kernels --op gemm --weight mxfp4 --dtype fp16 --m 300"), 0);
  assert_true(occurrences("_fp4_fp16_") > 0 && occurrences("int4") + occurrences("narrow") == 0);
}

TEST(no_kernel_exits_with_the_reason) {
  assert_int_equal(run("match attention --head-dim 7"), 1);
  assert_contains(errors, "head_dim 7");
  assert_int_equal(run("match attention --sm 7.0"), 1);
  assert_contains(errors, "sm_70");
  assert_int_equal(run("match gemm --weight int4 --group-size 48"), 1);
  assert_contains(errors, "group_size is 48");
  assert_int_equal(run("match gemm --weight int8 --k 100"), 1);
  assert_contains(errors, "k is 100");
  assert_int_equal(run("match gemm --weight mxfp4 --act-dtype nvfp4"), 1);
  assert_contains(errors, "x_dtype");
}

TEST(a_users_text_stays_text_in_json) {
  assert_int_equal(run("match attention --json --kernel a\"b\\%%s\n\xff\xc3\xa9"), 1);
  assert_contains(output, "\"kernel\": null");
  assert_contains(output, "a\\\"b\\\\%s\\u000a\\ufffd\xc3\xa9");
}

TEST(bad_usage_exits_with_two) {
  static const char *const cases[][2] = {{"frobnicate", "frobnicate"},
                                         {"match", "operator"},
                                         {"match softmax", "softmax"},
                                         {"match attention --head-dim", "--head-dim"},
                                         {"match attention --head-dim 12x", "12x"},
                                         {"match attention --batch -1", "--batch"},
                                         {"match attention --context 99999999999", "--context"},
                                         {"match attention --dtype fp64", "fp64"},
                                         {"match attention --sm hopper", "hopper"},
                                         {"match attention --m 4", "--m"},
                                         {"match merge --tree", "--tree"},
                                         {"match attention --latent --own-v", "--own-v"},
                                         {"list-kernels --colour", "--colour"},
                                         {"list-kernels --op nothing", "nothing"},
                                         {"list-kernels --json=yes", "--json"},
                                         {"list-kernels extra", "extra"},
                                         {"extract name", "-o"}};
  for (int i = 0; i < COUNT(cases); ++i) {
    assert_int_equal(run("%s", cases[i][0]), 2);
    assert_contains(errors, cases[i][1]);
    assert_string_equal(output, "");
  }
}

TEST(extract_writes_the_image) {
  const cubinet_kernel kernel = kernel_at(0);
  char *image = allocate(kernel.image_bytes), path[] = "/tmp/cubinet-extract-XXXXXX";
  assert_ok(cubinet_kernel_image(0, image, kernel.image_bytes));
  close(mkstemp(path));
  assert_int_equal(run("extract %s -o %s", kernel.name, path), 0);
  assert_int_equal(run("extract nothing -o %s", path), 1);
  const Bytes file = read_file(path);
  unlink(path);
  assert_int_equal(file.size, kernel.image_bytes);
  assert_memory_equal(file.data, image, file.size);
  assert_int_equal(run("extract %s -o /dev/full", kernel.name), 1);
  free(file.data);
  free(image);
}

TEST(doctor_tells_served_gpus_from_others) {
  if (access(build_path("sim/libcuda.so.1"), R_OK) != 0)
    skip();
  char gpus[32];
  snprintf(gpus, sizeof gpus, "%d,75", served_device().sm);
  setenv("LD_LIBRARY_PATH", build_path("sim"), 1);
  setenv("CUBINET_SIM_GPUS", gpus, 1);
  assert_int_equal(run("doctor"), 0);
  const int sm = served_device().sm;
  assert_contains(strstr(output, "GPU 0"), sm == 90 ? "run on this kind of GPU"
                                           : sm == 80 || sm == 86 || sm == 89
                                               ? "run by proxy"
                                               : "only compiled and simulated");
  for (const char *line = output; (line = strstr(line, "  sm_1")) != NULL; ++line)
    assert_memory_equal(strstr(line, "; "), "; only compiled and simulated", 29);
  assert_contains(strstr(output, "GPU 1"), "not served");
  setenv("CUBINET_SIM_VERSION", "11080", 1);
  assert_int_equal(run("doctor --json"), 1);
  assert_contains(output, "Update the driver");
  setenv("CUBINET_SIM_GPUS", "none", 1);
  assert_int_equal(run("doctor --json"), 1);
  assert_contains(output, "\"driver\": null");
}

int cli_tests(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(help_is_everywhere),
      cmocka_unit_test(list_shows_every_row),
      cmocka_unit_test(list_filters),
      cmocka_unit_test(spellings_give_the_same_output),
      cmocka_unit_test(match_knows_every_operator),
      cmocka_unit_test(match_knows_every_weight_format),
      cmocka_unit_test(no_kernel_exits_with_the_reason),
      cmocka_unit_test(a_users_text_stays_text_in_json),
      cmocka_unit_test(bad_usage_exits_with_two),
      cmocka_unit_test(extract_writes_the_image),
      cmocka_unit_test(doctor_tells_served_gpus_from_others),
  };
  return cmocka_run_group_tests_name("command line", tests, NULL, NULL);
}

/* client LIBRARY: a program of 0.1, built against the interface beside it. It calls each
 * function, on numbers whose results are exact. */
#include "../../../examples/tiny_runtime.h"
#include "cubinet/cubinet.h"

#define EXPECT(condition) ((condition) ? (void)0 : fail("expected " #condition))

enum { HEAD_DIM = 64, N = 16, K = 128 };
enum {
  HALF = 0x3800,
  ONE = 0x3c00,
  TWO = 0x4000,
  THREE = 0x4200,
  FIVE = 0x4500,
  SIXTY_FOUR = 0x5400
};

static const cubinet_api *cubinet;
static cubinet_device device = {.size = sizeof device};
static cubinet_plan plan = {.size = sizeof plan};

static void require(cubinet_status status) {
  if (status != CUBINET_OK)
    fail("%s", cubinet->last_error());
}

static uint16_t *halves(size_t count, uint16_t value) {
  static uint16_t values[N * K / 2];
  for (size_t i = 0; i < count; ++i)
    values[i] = value;
  return to_device(values, 2 * count);
}

static bool all_are(const void *block, size_t count, uint16_t value) {
  uint16_t values[HEAD_DIM] = {0};
  from_device(values, block, 2 * count);
  while (count > 0 && values[count - 1] == value)
    --count;
  return count == 0;
}

static bool plans(const char *op) {
  cubinet_kernel kernel = {.size = sizeof kernel};
  require(cubinet->kernel_query(plan.launches[plan.main_launch].kernel, &kernel));
  return strcmp(kernel.op, op) == 0;
}

static void look_around(void) {
  cubinet_driver driver = {.size = sizeof driver};
  cubinet_device model = {.size = sizeof model};
  require(cubinet->driver_query(&driver));
  require(cubinet->device_query(0, &device));
  require(cubinet->device_model(device.sm, &model));
  EXPECT(driver.device_count > 0 && model.sm == device.sm);
  EXPECT(strcmp(device.name, runtime.device_name) == 0 && strchr(cubinet->version(), '.') != NULL);
  EXPECT(strcmp(cubinet->dtype_name(CUBINET_E4M3), "e4m3") == 0);
  EXPECT(strcmp(cubinet->status_name(CUBINET_INVALID_ARGUMENT), "invalid argument") == 0);

  int32_t index = cubinet->kernel_count() - 1;
  while (index > 0 && cubinet->kernel_runs_on(index, &device) != CUBINET_OK)
    --index;
  struct {
    cubinet_kernel kernel;
    uint64_t beyond;
  } row = {{.size = sizeof row.kernel}, 7};
  require(cubinet->kernel_query(index, &row.kernel));
  EXPECT(row.beyond == 7);
  char *image = host_memory(row.kernel.image_bytes);
  require(cubinet->kernel_image(index, image, row.kernel.image_bytes));
  EXPECT((row.kernel.features & CUBINET_KERNEL_PTX) || memcmp(image, "\177ELF", 4) == 0);
  free(image);
}

/* Two keys with values of 1 and 3, merged with a third of 5. All scores are 0. */
static void attend(void) {
  const int32_t length = 2;
  const float lse = 0;
  uint16_t values[2 * HEAD_DIM];
  for (int i = 0; i < 2 * HEAD_DIM; ++i)
    values[i] = i < HEAD_DIM ? ONE : THREE;
  const uint16_t *zeros = halves(sizeof values / 2, 0);
  cubinet_attention_args args = {.size = sizeof args,
                                 .dtype = CUBINET_FP16,
                                 .batch = 1,
                                 .q_heads = 1,
                                 .kv_heads = 1,
                                 .head_dim = HEAD_DIM,
                                 .max_kv_len = length,
                                 .q = zeros,
                                 .out = halves(HEAD_DIM, 0),
                                 .lse = device_memory(sizeof lse),
                                 .k.data = device_memory(sizeof values),
                                 .v.data = device_memory(sizeof values),
                                 .kv_lens = to_device(&length, sizeof length)};
  const cubinet_cache_write_args write = {.size = sizeof write,
                                          .dtype = CUBINET_FP16,
                                          .kv_heads = 1,
                                          .head_dim = HEAD_DIM,
                                          .q_count = length,
                                          .new_k.data = zeros,
                                          .new_v.data = to_device(values, sizeof values),
                                          .k = args.k,
                                          .v = args.v,
                                          .kv_lens = args.kv_lens,
                                          .batch = 1,
                                          .max_q_len = length,
                                          .max_kv_len = length};
  EXPECT(cubinet->cache_write_match(&write, &device, &plan) == CUBINET_OK && plans("cache_write"));
  require(cubinet->cache_write(&write, NULL));

  size_t bytes = 0;
  EXPECT(cubinet->attention_match(&args, &device, &plan) == CUBINET_OK && plans("attention"));
  require(cubinet->attention_workspace(&args, &device, &bytes));
  args.workspace = device_memory(bytes);
  args.workspace_bytes = bytes;
  require(cubinet->attention_validate(&args, NULL));
  require(cubinet->attention(&args, NULL));
  EXPECT(all_are(args.out, HEAD_DIM, TWO));

  const cubinet_partial parts[] = {
      {.out = args.out, .lse = args.lse},
      {.out = halves(HEAD_DIM, FIVE), .lse = to_device(&lse, sizeof lse)}};
  const cubinet_merge_args merge = {.size = sizeof merge,
                                    .dtype = CUBINET_FP16,
                                    .part_count = 2,
                                    .q_heads = 1,
                                    .head_dim = HEAD_DIM,
                                    .q_count = 1,
                                    .parts = parts,
                                    .result = parts[0]};
  EXPECT(cubinet->merge_match(&merge, &device, &plan) == CUBINET_OK && plans("merge"));
  require(cubinet->merge(&merge, NULL));
  EXPECT(all_are(args.out, HEAD_DIM, THREE));

  args.head_dim = -1;
  EXPECT(cubinet->attention(&args, NULL) == CUBINET_INVALID_ARGUMENT);
  EXPECT(strstr(cubinet->last_error(), "head_dim") != NULL);
}

/* x and w must be all ones. */
static void multiply(cubinet_gemm_args args) {
  args.size = sizeof args;
  args.dtype = CUBINET_FP16;
  args.m = 1, args.n = N, args.k = K;
  args.alpha = 0.5F;
  args.y = halves(N, 0);
  size_t bytes = 0;
  EXPECT(cubinet->gemm_match(&args, &device, &plan) == CUBINET_OK && plans("gemm"));
  require(cubinet->gemm_workspace(&args, &device, &bytes));
  args.workspace = device_memory(bytes);
  args.workspace_bytes = bytes;
  require(cubinet->gemm_validate(&args, NULL));
  require(cubinet->gemm(&args, NULL));
  EXPECT(all_are(args.y, N, SIXTY_FOUR));
}

static void multiply_by_int8(void) {
  cubinet_pack_args pack = {.size = sizeof pack,
                            .dtype = CUBINET_FP16,
                            .w_dtype = CUBINET_INT8,
                            .n = N,
                            .k = K,
                            .codes = halves(N * K / 2, 0x0202),
                            .scales = halves(N, HALF)};
  uint64_t packing = 0;
  size_t bytes = 0;
  require(cubinet->pack_query(&pack, &packing, &bytes));
  pack.packed = device_memory(bytes);
  pack.packed_bytes = bytes;
  EXPECT(cubinet->pack_match(&pack, &device, &plan) == CUBINET_OK && plans("pack"));
  require(cubinet->pack(&pack, NULL));
  multiply((cubinet_gemm_args){
      .w_dtype = CUBINET_INT8, .x = halves(K, ONE), .w = pack.packed, .w_packing = packing});
}

static void multiply_in_fp8(void) {
  enum { TWO_TWOS = 0x4040 };
  const float half = 0.5F;
  const cubinet_quantize_args quantize = {.size = sizeof quantize,
                                          .dtype = CUBINET_FP16,
                                          .out_dtype = CUBINET_E4M3,
                                          .m = 1,
                                          .k = K,
                                          .x = halves(K, ONE),
                                          .out = device_memory(K),
                                          .scales = {device_memory(sizeof half), 1, 1}};
  EXPECT(cubinet->quantize_match(&quantize, &device, &plan) == CUBINET_OK && plans("quantize"));
  require(cubinet->quantize(&quantize, NULL));
  multiply((cubinet_gemm_args){.x_dtype = CUBINET_E4M3,
                               .w_dtype = CUBINET_E4M3,
                               .x = quantize.out,
                               .w = halves(N * K / 2, TWO_TWOS),
                               .w_scales.data = to_device(&half, sizeof half),
                               .x_scales = quantize.scales});
}

int main(int argc, char **argv) {
  EXPECT(argc == 2);
  void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  EXPECT(library != NULL);
  cubinet_get_api_function get_api = NULL;
  *(void **)&get_api = dlsym(library, "cubinet_get_api");
  EXPECT(get_api != NULL);
  cubinet = get_api(CUBINET_API_VERSION);
  EXPECT(cubinet != NULL);
  start_runtime();
  look_around();
  require(cubinet->preload("merge*", NULL));
  attend();
  multiply_by_int8();
  multiply_in_fp8();
  require(cubinet->shutdown());
  return 0;
}

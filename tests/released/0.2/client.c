/* client LIBRARY: a program of 0.2, built against the interface beside it. It takes a token through
 * operators that 0.1 lacks, on numbers whose results are exact. */
#include "../../../examples/tiny_runtime.h"
#include "cubinet/cubinet.h"

enum { WIDTH = 64, EXPERTS = 2, CHOSEN_COLUMN = 5, WORKSPACE_BYTES = 1 << 20 };
enum { ONE = 0x3c00, TWO = 0x4000, THREE = 0x4200, FOUR = 0x4400, NINE = 0x4880 };

static const cubinet_api *cubinet;

#define CALL(name, ...)                                                                            \
  if (cubinet->name(&(cubinet_##name##_args){sizeof(cubinet_##name##_args), __VA_ARGS__}, NULL))   \
  fail("%s", cubinet->last_error())

static void *to_halves(const uint16_t *values, size_t count) {
  return to_device(values, count * sizeof *values);
}

static void run_layer(void) {
  static uint16_t table[WIDTH], weights[WIDTH], experts[EXPERTS][WIDTH][WIDTH];
  for (int i = 0; i < WIDTH; ++i) {
    table[i] = FOUR;
    weights[i] = i == CHOSEN_COLUMN ? THREE : TWO;
    experts[1][i][i] = ONE;
  }
  const int32_t first_id = 0;
  const float logits[EXPERTS] = {0, 1};
  void *x = device_memory(sizeof table), *workspace = device_memory(WORKSPACE_BYTES);
  int32_t *id = to_device(&first_id, sizeof first_id);
  float *share = device_memory(sizeof *share);
  const cubinet_expert_weights identity = {CUBINET_FP16, .w = to_device(experts, sizeof experts),
                                           .expert_bytes = sizeof experts[0]};

  CALL(gather, .dtype = CUBINET_FP16, .m = 1, .n = WIDTH, .table_rows = 1, .ids = id,
       .table = to_halves(table, WIDTH), .out = x);
  CALL(norm, .dtype = CUBINET_FP16, .m = 1, .n = WIDTH, .x = x, .out = x,
       .weights = to_halves(weights, WIDTH));
  CALL(route, .flags = CUBINET_ROUTE_NORMALIZE, .dtype = CUBINET_FP32, .m = 1, .experts = EXPERTS,
       .top_k = 1, .logits = to_device(logits, sizeof logits), .ids = id, .weights = share);
  CALL(moe, .dtype = CUBINET_FP16, .m = 1, .hidden = WIDTH, .intermediate = WIDTH,
       .experts = EXPERTS, .top_k = 1, .x = x, .out = x, .ids = id, .weights = share,
       .up = identity, .down = identity, .workspace = workspace,
       .workspace_bytes = WORKSPACE_BYTES);
  CALL(activation, .dtype = CUBINET_FP16, .m = 1, .n = WIDTH, .x = x, .out = x,
       .activation = CUBINET_ACTIVATION_RELU_SQUARED);
  CALL(sample, .dtype = CUBINET_FP16, .m = 1, .n = WIDTH, .logits = x, .tokens = id,
       .workspace = workspace, .workspace_bytes = WORKSPACE_BYTES);

  int32_t token = 0;
  from_device(&token, id, sizeof token);
  from_device(table, x, sizeof table);
  if (token != CHOSEN_COLUMN || table[0] != FOUR || table[CHOSEN_COLUMN] != NINE)
    fail("the token is %d, and the first logit %#x", token, table[0]);
}

int main(int argc, char **argv) {
  void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW | RTLD_LOCAL) : NULL;
  cubinet_get_api_function get_api = NULL;
  if (library == NULL || (*(void **)&get_api = dlsym(library, "cubinet_get_api")) == NULL ||
      (cubinet = get_api(CUBINET_API_VERSION)) == NULL)
    fail("usage: client LIBRARY");
  start_runtime();
  run_layer();
  return 0;
}

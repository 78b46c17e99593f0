/* One decode step, linked against the library. With a query of zeros, the result is V's mean. */
#include <cubinet/cubinet.h>

#include "../../examples/tiny_runtime.h"

enum { TOKENS = 3, HEAD_DIM = 128 };

/* The library has a function of this name too, which a static link must keep to itself. */
int open_driver(void) {
  return 1;
}

int main(void) {
  static const uint16_t one_two_six[TOKENS] = {0x3c00, 0x4000, 0x4600}, three = 0x4200;
  static const int32_t length = TOKENS;
  static uint16_t v[TOKENS][HEAD_DIM], out[HEAD_DIM];
  for (int i = 0; i < TOKENS * HEAD_DIM; ++i)
    v[i / HEAD_DIM][i % HEAD_DIM] = one_two_six[i / HEAD_DIM];
  start_runtime();
  cubinet_attention_args args = {.size = sizeof args,
                                 .dtype = CUBINET_FP16,
                                 .batch = 1,
                                 .q_heads = 1,
                                 .kv_heads = 1,
                                 .head_dim = HEAD_DIM,
                                 .max_kv_len = TOKENS,
                                 .q = to_device(out, sizeof out),
                                 .out = device_memory(sizeof out),
                                 .k.data = to_device(v, sizeof v),
                                 .v.data = to_device(v, sizeof v),
                                 .kv_lens = to_device(&length, sizeof length)};
  size_t bytes = 0;
  if (cubinet_attention_workspace(&args, NULL, &bytes) != CUBINET_OK)
    fail("%s", cubinet_last_error());
  args.workspace = device_memory(bytes);
  args.workspace_bytes = bytes;
  if (cubinet_attention(&args, NULL) != CUBINET_OK)
    fail("%s", cubinet_last_error());
  from_device(out, args.out, sizeof out);
  for (int i = 0; i < HEAD_DIM; ++i)
    if (out[i] != three)
      fail("the result is wrong");
  return 0;
}

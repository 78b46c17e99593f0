/* The operators. This list fills the tables of the API, of `cubinet match` and of cubinet-check. */
#pragma once

/* X(name, functions): those that it has beside cubinet_NAME and cubinet_NAME_match. */
/* clang-format off */
#define OPERATORS(X)                                                                               \
  X(attention, ALSO(attention_workspace) ALSO(attention_validate))                                 \
  X(cache_write, )                                                                                 \
  X(merge, )                                                                                       \
  X(gemm, ALSO(gemm_workspace) ALSO(gemm_validate))                                                \
  X(pack, ALSO(pack_query))                                                                        \
  X(quantize, )                                                                                    \
  X(norm, )                                                                                        \
  X(activation, )                                                                                  \
  X(gather, )                                                                                      \
  X(sample, ALSO(sample_workspace))                                                                \
  X(route, )                                                                                       \
  X(grouped_gemm, ALSO(grouped_gemm_workspace))                                                    \
  X(moe, ALSO(moe_workspace))                                                                      \
  X(linear_attention, ALSO(linear_attention_workspace))                                            \
  X(causal_conv, )                                                                                 \
  X(select_keys, ALSO(select_keys_workspace))                                                      \
  X(write_rows, )
/* clang-format on */

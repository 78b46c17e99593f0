#include "check/gemm/check.h"

#include "check/case_names.h"

/* The linear layers of Llama 8B and 70B, and of DeepSeek V3. */
#define LLAMA(each, format)                                                                        \
  each(format "/4096x4096"), each(format "/6144x4096"), each(format "/28672x4096"),                \
      each(format "/4096x14336"), each(format "/8192x28672")
#define DEEPSEEK(each)                                                                             \
  each("fp8/2112x7168"), each("fp8/24576x1536"), each("fp8/7168x16384"), each("fp8/4096x7168"),    \
      each("fp8/7168x2048")

#define UP_TO_16(layer) layer "/m1", layer "/m16"
#define UP_TO_64(layer) layer "/m1", layer "/m4", layer "/m16", layer "/m64"
#define UP_TO_128(layer) UP_TO_16(layer), layer "/m64", layer "/m128"
#define PREFILL(layer) layer "/m1024", layer "/m4096"
#define DENSE(layer) UP_TO_16(layer), layer "/m64", layer "/m256", layer "/m4096"
#define W8A8(layer) UP_TO_16(layer), layer "/m256", layer "/m4096"
#define QUANTISED_X(layer) layer "/m1/nvfp4", layer "/m16/nvfp4"

const char *const usual_gemm_cases[] = {LLAMA(UP_TO_64, "int4/g128"),
                                        LLAMA(UP_TO_64, "int8/channel"),
                                        "int4/g128/28672x4096/m1024",
                                        "int8/channel/28672x4096/m1024",
                                        LLAMA(UP_TO_16, "nvfp4"),
                                        LLAMA(QUANTISED_X, "nvfp4"),
                                        DEEPSEEK(UP_TO_128),
                                        DEEPSEEK(PREFILL),
                                        DENSE("bf16/4096x4096"),
                                        DENSE("bf16/6144x4096"),
                                        DENSE("bf16/28672x4096"),
                                        DENSE("bf16/4096x14336"),
                                        DENSE("bf16/128256x4096"),
                                        LLAMA(W8A8, "w8a8"),
                                        NULL};

enum { LARGEST = 1 << 20 };

static bool take_shape(const char **text, GemmSpec *spec) {
  return take_number(text, 1, LARGEST, &spec->n, "x") &&
         take_number(text, 1, LARGEST, &spec->k, "");
}

bool take_format(const char **text, GemmSpec *spec) {
  if (take_word(text, "w8a8/")) {
    spec->w_dtype = spec->x_dtype = CUBINET_INT8;
    spec->w_scales = spec->x_scales = OF_ROWS;
    return true;
  }
  spec->w_dtype = take_word(text, "int4/")    ? CUBINET_INT4
                  : take_word(text, "int8/")  ? CUBINET_INT8
                  : take_word(text, "nvfp4/") ? CUBINET_NVFP4
                  : take_word(text, "mxfp4/") ? CUBINET_MXFP4
                  : take_word(text, "mxfp8/") ? CUBINET_MXFP8
                  : take_word(text, "fp8/")   ? CUBINET_E4M3
                  : take_word(text, "bf16/")  ? CUBINET_BF16
                                              : 0;
  const bool has_groups = spec->w_dtype == CUBINET_INT4 || spec->w_dtype == CUBINET_INT8;
  spec->layout = has_groups ? CUBINET_LAYOUT_GPTQ_V2 : CUBINET_LAYOUT_PLAIN;
  spec->x_dtype = spec->w_dtype == CUBINET_E4M3 ? CUBINET_E4M3 : 0;
  spec->x_scales = OF_BLOCKS_TRANSPOSED;
  spec->global = spec->w_dtype == CUBINET_NVFP4 ? GLOBAL_MULTIPLIES : NO_GLOBAL;
  return spec->w_dtype != 0 &&
         (!has_groups || take_word(text, "channel/") ||
          (take_word(text, "g") && take_number(text, 1, LARGEST, &spec->group_size, "/")));
}

static bool take_weights(const char **text, GemmSpec *spec) {
  return take_format(text, spec) && take_shape(text, spec);
}

static bool take_option(const char **text, GemmSpec *spec) {
  const struct {
    const char *word;
    bool *flag;
  } switches[] = {{"/zeros", spec->x_dtype == CUBINET_INT8 ? &spec->x_zero_points : &spec->zeros},
                  {"/order", &spec->shuffled},
                  {"/scaled", &spec->input_scales},
                  {"/bias", &spec->bias},
                  {"/overlap", &spec->overlaps},
                  {"/portable", &spec->portable},
                  {"/fp32", &spec->fp32_out}};
  for (int i = 0; i < COUNT(switches); ++i)
    if (take_word(text, switches[i].word))
      return *switches[i].flag = true;
  if (take_word(text, "/fp16")) {
    spec->w_dtype = has_16_bit_weights(spec) ? CUBINET_FP16 : spec->w_dtype;
    spec->dtype = CUBINET_FP16;
  } else if (take_word(text, "/gated")) {
    spec->gating = IN_HALVES;
    spec->activation = CUBINET_ACTIVATION_SILU;
  } else if (take_word(text, "/residual"))
    spec->residual = RESIDUAL_APART;
  else if (take_word(text, "/crossed"))
    spec->scale_bits = -16;
  else if (take_word(text, "/gelu"))
    spec->activation = CUBINET_ACTIVATION_GELU_TANH;
  else if (take_word(text, "/nvfp4"))
    spec->x_dtype = CUBINET_NVFP4;
  else if (take_word(text, "/wide"))
    spec->x_dtype = 0;
  else if (take_word(text, "/rowwise"))
    spec->x_scales = OF_BLOCKS;
  else
    return take_word(text, "/parts") && take_number(text, 1, LARGEST, &spec->k_parts, "");
  return true;
}

bool parse_gemm_case(const char *name, bool of_packing, GemmBench *result) {
  *result = (GemmBench){.spec = {.dtype = CUBINET_BF16, .m = 1}};
  GemmSpec *spec = &result->spec;
  bool understood = of_packing ? take_word(&name, "pack/") && take_weights(&name, spec) &&
                                     spec->w_dtype != CUBINET_E4M3 && !has_dense_weights(spec)
                               : take_weights(&name, spec) && take_word(&name, "/m") &&
                                     take_number(&name, 1, LARGEST, &spec->m, "");
  result->plain = *name == '\0';
  while (understood && *name != '\0')
    understood = take_option(&name, spec);
  return understood;
}

#include "cli/spellings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "cubinet/linear_attention.h"

/* Lower case, with - for _. `result` holds length + 1 bytes. */
static void normalise(const char *text, size_t length, char *result) {
  for (size_t i = 0; i < length; ++i)
    result[i] = (char)(text[i] == '_' ? '-' : tolower((unsigned char)text[i]));
  result[length] = '\0';
}

bool parse_value(const Spelling *spelling, const char *text, int *value) {
  char normalised[40];
  if (strlen(text) >= sizeof normalised)
    return false;
  normalise(text, strlen(text), normalised);
  return spelling->parse(normalised, value);
}

static const char *skip(const char *text, const char *prefix) {
  return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : text;
}

/* Returns what follows the digits, or null. */
static const char *take_digits(const char *text, int *value) {
  char *end = NULL;
  const long long number = isdigit((unsigned char)*text) ? strtoll(text, &end, 10) : -1;
  *value = (int)number;
  return number >= 0 && number <= INT32_MAX ? end : NULL;
}

static bool parse_count(const char *text, int *value) {
  const char *rest = take_digits(text, value);
  return rest != NULL && *rest == '\0';
}

static bool parse_positive(const char *text, int *value) {
  return parse_count(text, value) && *value > 0;
}

static bool parse_capability(const char *text, int *value) {
  const char *rest = take_digits(skip(skip(skip(text, "sm"), "compute"), "-"), value);
  if (rest == NULL || *value > 999)
    return false;
  if (rest[0] == '.' && isdigit((unsigned char)rest[1])) {
    *value = 10 * *value + rest[1] - '0';
    rest += 2;
  }
  rest += *rest == 'a' || *rest == 'f';
  return *rest == '\0' && *value >= 10 && *value <= 999;
}

/* Each entry holds one value's spellings, between spaces. The value is the entry's index. */
static bool look_up(const char *const *entries, int count, const char *text, int *value) {
  const size_t length = strlen(text);
  for (*value = 0; *value < count && length > 0; ++*value)
    for (const char *word = entries[*value]; word != NULL; word = strchr(word + 1, ' '))
      if (strcspn(word + 1, " ") == length && strncmp(word + 1, text, length) == 0)
        return true;
  return false;
}

static bool parse_dtype(const char *text, int *value) {
  static const char *const entries[] = {
      [CUBINET_FP16] = " fp16 f16 half float16",
      [CUBINET_BF16] = " bf16 bfloat16",
      [CUBINET_INT8] = " int8 i8 s8",
      [CUBINET_E4M3] =
          " e4m3 e4m3fn fp8 float8 fp8-e4m3 fp8e4m3 fp8-e4m3fn float8-e4m3 float8-e4m3fn",
      [CUBINET_INT4] = " int4 i4 s4",
      [CUBINET_FP32] = " fp32 f32 float float32",
  };
  return look_up(entries, sizeof entries / sizeof *entries, skip(text, "torch."), value);
}

static bool parse_cache_dtype(const char *text, int *value) {
  *value = ANY_DTYPE;
  return strcmp(text, "any") == 0 || parse_dtype(text, value);
}

static bool parse_block_format(const char *text, int *value) {
  static const char *const entries[] = {
      [CUBINET_NVFP4] = " nvfp4 fp4 e2m1", [CUBINET_MXFP4] = " mxfp4", [CUBINET_MXFP8] = " mxfp8"};
  return look_up(entries, sizeof entries / sizeof *entries, text, value);
}

static bool parse_activation_dtype(const char *text, int *value) {
  return parse_block_format(text, value) || parse_cache_dtype(text, value);
}

static bool parse_weight_format(const char *text, int *value) {
  return parse_block_format(text, value) ||
         parse_dtype(strcmp(text, "fp8-block") == 0 ? "e4m3" : text, value);
}

static bool parse_scale_mode(const char *text, int *value) {
  static const char *const entries[] = {[CUBINET_SCALE_PER_TENSOR] = " tensor",
                                        [CUBINET_SCALE_PER_HEAD] = " head",
                                        [CUBINET_SCALE_PER_CHANNEL] = " channel",
                                        [CUBINET_SCALE_PER_TOKEN] = " token dynamic"};
  return look_up(entries, sizeof entries / sizeof *entries, skip(text, "per-"), value);
}

static bool parse_rule(const char *text, int *value) {
  static const char *const entries[] = {[CUBINET_RULE_GDN] = " gdn gated-delta-rule",
                                        [CUBINET_RULE_KDA] = " kda",
                                        [CUBINET_RULE_MAMBA2] = " mamba2 mamba-2 ssd"};
  return look_up(entries, sizeof entries / sizeof *entries, text, value);
}

bool is_spelled(const char *text, const char *name) {
  char first[40], second[sizeof first];
  if (strlen(text) != strlen(name) || strlen(text) >= sizeof first)
    return false;
  normalise(text, strlen(text), first);
  normalise(name, strlen(name), second);
  return strcmp(first, second) == 0;
}

const Spelling counts = {parse_count, "a whole number below 2^31"};
const Spelling positives = {parse_positive, "a whole number from 1, below 2^31"};
const Spelling capabilities = {parse_capability, "a capability such as 90, sm_90 or 9.0"};
const Spelling dtypes = {parse_dtype, "fp16 or bf16; for logits also fp32"};
const Spelling cache_dtypes = {parse_cache_dtype, "fp16, bf16, int8, e4m3 or int4"};
const Spelling output_dtypes = {parse_dtype, "fp16, bf16, int8 or e4m3"};
const Spelling scale_modes = {parse_scale_mode, "tensor, head, channel or token"};
const Spelling activation_dtypes = {parse_activation_dtype, "fp16, bf16, e4m3, int8 or nvfp4"};
const Spelling rules = {parse_rule, "gdn, kda or mamba2"};
const Spelling weight_formats = {parse_weight_format,
                                 "int8, int4, fp8-block, nvfp4, mxfp4, mxfp8, bf16 or fp16"};

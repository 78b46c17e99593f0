#include "options.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "spellings.h"

typedef struct FlagInfo {
  const char *name;
  const char *value; /* its name in the help; null for a switch */
  int commands;
  const Spelling *spelling; /* null for a switch, or free text */
  const char *property;
  const char *help;
} FlagInfo;

enum { FILTER = LIST | MATCH, EVERY = FILTER | EXTRACT | DOCTOR };

static const FlagInfo flags[FLAG_COUNT] = {
    [FLAG_OP] = {"op", "OP", FILTER, NULL, NULL,
                 "an operator; or a role, such as decode, append or latent"},
    [FLAG_SM] = {"sm", "SM", FILTER, &capabilities, NULL,
                 "a compute capability, such as 90, sm_90 or 9.0"},
    [FLAG_DTYPE] = {"dtype", "TYPE", FILTER, &dtypes, "dtype",
                    "of the queries, or a GEMM's output: fp16 or bf16"},
    [FLAG_KV_DTYPE] = {"kv-dtype", "TYPE", FILTER, &cache_dtypes, "kv_dtype",
                       "of the cache: also int8, e4m3 or int4; --dtype by default"},
    [FLAG_HEAD_DIM] = {"head-dim", "N", FILTER, &positives, "head_dim", "channels of Q and K"},
    [FLAG_HEAD_DIM_V] = {"head-dim-v", "N", FILTER, &positives, "head_dim_v", "channels of V"},
    [FLAG_PAGE_SIZE] = {"page-size", "N", FILTER, &counts, "page_size",
                        "tokens in a page; 0 for a contiguous cache"},
    [FLAG_Q_PER_KV] = {"q-per-kv", "N", FILTER, &positives, "q_per_kv",
                       "query heads for each KV head"},
    [FLAG_Q_LEN] = {"q-len", "N", FILTER, &positives, "q_len", "queries in each request"},
    [FLAG_KV_HEADS] = {"kv-heads", "N", FILTER, &positives, NULL, "KV heads"},
    [FLAG_BATCH] = {"batch", "N", FILTER, &positives, NULL, "requests"},
    [FLAG_KV_SCALES] = {"kv-scales", "MODE", MATCH, &scale_modes, NULL,
                        "one for each tensor, head, channel or token"},
    [FLAG_OUT_DTYPE] = {"out-dtype", "TYPE", MATCH, &output_dtypes, NULL,
                        "also int8 or e4m3; --dtype by default"},
    [FLAG_TREE] = {"tree", NULL, MATCH, NULL, NULL, "the queries have a tree mask"},
    [FLAG_RAGGED] = {"ragged", NULL, MATCH, NULL, NULL,
                     "a mixed batch, in which --q-len is the most"},
    [FLAG_INVARIANT] = {"invariant", NULL, MATCH, NULL, NULL, "batch-invariant"},
    [FLAG_LATENT] = {"latent", NULL, MATCH, NULL, NULL,
                     "V is the start of K; usual with head dims 576 and 512"},
    [FLAG_OWN_V] = {"own-v", NULL, MATCH, NULL, NULL, "V is a tensor of its own, even then"},
    [FLAG_CONTEXT] = {"context", "N", FILTER, &positives, NULL, "tokens in the longest request"},
    [FLAG_WEIGHT] = {"weight", "FORMAT", FILTER, &weight_formats, "weight",
                     "GEMM: int8, int4, fp8-block, nvfp4 or mxfp4"},
    [FLAG_ACT_DTYPE] = {"act-dtype", "TYPE", FILTER, &activation_dtypes, "act_dtype",
                        "GEMM: of the activations, also e4m3 or nvfp4; --dtype by default"},
    [FLAG_GROUP_SIZE] = {"group-size", "N", FILTER, &counts, "group_size",
                         "GEMM: weights for each scale; 0 for a whole channel"},
    [FLAG_M] = {"m", "N", FILTER, &positives, "m", "GEMM: rows of the activations"},
    [FLAG_N] = {"n", "N", FILTER, &positives, "n", "GEMM: output channels"},
    [FLAG_K] = {"k", "N", FILTER, &positives, "k", "GEMM: input channels"},
    [FLAG_PORTABLE] = {"portable", NULL, FILTER, NULL, NULL, "only kernels that every target has"},
    [FLAG_SM_COUNT] = {"sm-count", "N", MATCH, &positives, NULL,
                       "SMs of the GPU; by default a typical number"},
    [FLAG_KERNEL] = {"kernel", "NAME", MATCH, NULL, NULL,
                     "asks whether this kernel serves the request"},
    [FLAG_OUTPUT] = {"output", "FILE", EXTRACT, NULL, NULL,
                     "where to write; also -o, and - for standard output"},
    [FLAG_JSON] = {"json", NULL, FILTER | DOCTOR, NULL, NULL, "prints JSON"},
    [FLAG_HELP] = {"help", NULL, EVERY, NULL, NULL, "prints this"},
};

const char *flag_name(Flag flag) {
  return flags[flag].name;
}

const char *flag_property(Flag flag) {
  return flags[flag].property;
}

void misused(const char *format, ...) {
  va_list values;
  va_start(values, format);
  fputs("cubinet: ", stderr);
  vfprintf(stderr, format, values);
  fputs("\nTry cubinet --help.\n", stderr);
  va_end(values);
  exit(EXIT_USAGE);
}

static Flag find_flag(Command command, const char *word, size_t length) {
  const char *name = strcmp(word, "-h") == 0 ? "help" : strcmp(word, "-o") == 0 ? "output" : NULL;
  char spelled[32] = "";
  if (name == NULL && word[1] == '-' && length < sizeof spelled)
    normalise(word + 2, length - 2, spelled);
  for (Flag flag = 0; flag < FLAG_COUNT; ++flag)
    if ((flags[flag].commands & (int)command) && !strcmp(flags[flag].name, name ? name : spelled))
      return flag;
  misused("this command has no flag %.*s", (int)length, word);
}

static void set_flag(Options *options, Flag flag, const char *text) {
  const FlagInfo *info = &flags[flag];
  if (info->value == NULL && text != NULL)
    misused("--%s takes no value", info->name);
  if (info->value != NULL && text == NULL)
    misused("--%s needs a value", info->name);
  if (info->spelling != NULL && !parse_value(info->spelling, text, &options->values[flag]))
    misused("--%s is \"%s\"; it takes %s", info->name, text, info->spelling->expected);
  options->texts[flag] = text != NULL ? text : "";
}

void parse_options(Command command, int count, char **words, Options *options) {
  for (int i = 0; i < count; ++i) {
    const char *word = words[i];
    if (word[0] != '-') {
      if (options->operand != NULL || !(command & (MATCH | EXTRACT)))
        misused("unexpected argument \"%s\"", word);
      options->operand = word;
      continue;
    }
    const size_t length = strcspn(word, "=");
    const Flag flag = find_flag(command, word, length);
    const bool takes_next = word[length] == '\0' && flags[flag].value != NULL && i + 1 < count;
    set_flag(options, flag, takes_next ? words[++i] : word[length] ? word + length + 1 : NULL);
  }
}

void print_flags(Command command) {
  for (const FlagInfo *info = flags; info < flags + FLAG_COUNT; ++info)
    if (info->commands & (int)command) {
      const int width = printf("  --%s %s", info->name, info->value != NULL ? info->value : "");
      printf("%*s%s\n", 22 - width, "", info->help);
    }
}

/* What config.json says of a model. A key that is null counts as absent. */
#pragma once

#include <jansson.h>
#include <limits.h>
#include <strings.h>
#include <unistd.h>

#include "../open_cubinet.h"

typedef enum Method { UNQUANTISED, GPTQ, AWQ, FP8 } Method;

static struct {
  const char *folder;
  json_t *json;
  json_t *end_ids; /* a number, a list, or null */
  cubinet_dtype dtype;
  int layers, width, inner_width, heads, kv_heads, head_dim, vocabulary;
  float epsilon;
  bool has_qkv_bias, has_output_bias, has_mlp_bias, has_head_norms, ties_head;
  int experts, top_k, expert_width; /* 0 without experts */
  bool normalises_top_k;

  Method method;
  int layout, bits, group_size; /* of GPTQ and AWQ */
  bool has_scale_blocks;        /* of FP8 */
} config;

/* Valid until the next call. */
static const char *path_of(const char *name) {
  static char path[PATH_MAX];
  if (snprintf(path, sizeof path, "%s/%s", config.folder, name) >= (int)sizeof path)
    fail("the path of %s is too long", name);
  return path;
}

static bool has_file(const char *name) {
  return access(path_of(name), F_OK) == 0;
}

static json_t *read_json(const char *name) {
  json_error_t error;
  json_t *json = json_load_file(path_of(name), 0, &error);
  if (!json_is_object(json))
    fail("%s: %s", path_of(name), json == NULL ? error.text : "it is no JSON object");
  return json;
}

static json_t *member(const json_t *object, const char *key) {
  json_t *value = json_object_get(object, key);
  return json_is_null(value) ? NULL : value;
}

static _Noreturn void refuse(const json_t *object, const char *key, const char *accepted) {
  const json_t *value = member(object, key);
  fail("%s: %s is %s; accepted: %s", path_of("config.json"), key,
       value != NULL ? json_dumps(value, JSON_ENCODE_ANY) : "missing", accepted);
}

/* With a `usual` of 0, the key is required. */
static double number_of(const json_t *object, const char *key, double usual) {
  const json_t *value = member(object, key);
  const double number = value != NULL ? json_number_value(value) : usual;
  if (number <= 0)
    refuse(object, key, "a positive number");
  return number;
}

static int size_of(const json_t *object, const char *key, int usual, int most) {
  const double size = number_of(object, key, usual);
  char accepted[48];
  snprintf(accepted, sizeof accepted, "a whole number up to %d", most);
  if (size > most || size != (int)size)
    refuse(object, key, accepted);
  return (int)size;
}

static bool flag_of(const json_t *object, const char *key, bool usual) {
  const json_t *value = member(object, key);
  if (value != NULL && !json_is_boolean(value))
    refuse(object, key, "true or false");
  return value != NULL ? json_is_true(value) : usual;
}

/* The index of the key's value among `words`, in any case. With a `usual` of -1 it is required. */
static int choice_of(const json_t *object, const char *key, int usual, const char *words) {
  const json_t *value = member(object, key);
  if (value == NULL && usual >= 0)
    return usual;
  const char *text = json_is_string(value) ? json_string_value(value) : "", *word = words;
  for (int index = 0; *word != '\0'; ++index, word += strspn(word, ", ")) {
    const size_t length = strcspn(word, ",");
    if (length == strlen(text) && strncasecmp(word, text, length) == 0)
      return index;
    word += length;
  }
  refuse(object, key, words);
}

/* Some keys have changed their names. */
static const char *either(const json_t *object, const char *key, const char *other_key) {
  return member(object, key) != NULL ? key : other_key;
}

static void read_quantisation(const json_t *json) {
  const Method methods[] = {GPTQ, AWQ, FP8, FP8};
  const int index = choice_of(json, "quant_method", -1, "gptq, awq, fp8, compressed-tensors");
  const json_t *block = member(json, "weight_block_size");
  config.method = methods[index];
  if (index == 3)
    choice_of(json, "format", -1, "float-quantized, naive-quantized");
  if (json_object_size(member(json, "transform_config")) > 0)
    refuse(json, "transform_config", "none");
  int rows = 0, columns = 0;
  config.has_scale_blocks = block != NULL;
  if (block != NULL && (json_unpack((json_t *)block, "[ii!]", &rows, &columns) != 0 ||
                        rows != 128 || columns != 128))
    refuse(json, "weight_block_size", "[128, 128]");
  if (config.method == FP8)
    return;
  config.bits = size_of(json, "bits", 0, 8);
  if (config.bits != 4 && (config.bits != 8 || config.method == AWQ))
    refuse(json, "bits", "4, or with GPTQ 8");
  if (json_integer_value(member(json, "group_size")) != -1)
    config.group_size = size_of(json, "group_size", 0, 1 << 20);
  if (config.method == AWQ)
    config.layout =
        CUBINET_LAYOUT_AWQ + choice_of(json, either(json, "version", "format"), 0, "gemm");
  else
    config.layout =
        CUBINET_LAYOUT_GPTQ +
        choice_of(json, either(json, "checkpoint_format", "format"), 0, "gptq, gptq_v2");
}

enum { LLAMA, MISTRAL, QWEN2, QWEN3, QWEN3_MOE };

static int family(void) {
  return choice_of(config.json, "model_type", -1, "llama, mistral, qwen2, qwen3, qwen3_moe");
}

/* The keys that a layer's queries see; 0 for all. */
static int window_of(int layer) {
  const json_t *json = config.json, *types = member(json, "layer_types");
  if (family() == LLAMA || json_is_null(json_object_get(json, "sliding_window")) ||
      (family() != MISTRAL && !flag_of(json, "use_sliding_window", false)))
    return 0;
  const json_t *full_layers = member(json, "max_window_layers");
  const char *type = json_string_value(json_array_get(types, (size_t)layer));
  const bool slides =
      family() == MISTRAL || family() == QWEN3_MOE ||
      (type != NULL ? strcmp(type, "sliding_attention") == 0
                    : layer >= (full_layers != NULL ? json_integer_value(full_layers) : 28));
  return slides ? size_of(json, "sliding_window", 4096, INT_MAX) : 0;
}

static void read_experts(const json_t *json) {
  config.experts = size_of(json, either(json, "num_local_experts", "num_experts"), 0, 4096);
  config.top_k = size_of(json, "num_experts_per_tok", 0, 32);
  config.expert_width = size_of(json, "moe_intermediate_size", 0, 1 << 20);
  config.normalises_top_k = flag_of(json, "norm_topk_prob", false);
}

static bool has_experts(int layer) {
  const json_t *plain = member(config.json, "mlp_only_layers");
  bool has =
      config.experts > 0 && (layer + 1) % size_of(config.json, "decoder_sparse_step", 1, 1024) == 0;
  for (size_t i = 0; i < json_array_size(plain); ++i)
    has &= json_integer_value(json_array_get(plain, i)) != layer;
  return has;
}

static void read_config(const char *folder) {
  config.folder = folder;
  const json_t *json = config.json = read_json("config.json");
  const char *architecture = json_string_value(json_array_get(member(json, "architectures"), 0));
  const char *const known[] = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM",
                               "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"};
  if (strcasecmp(known[family()], architecture != NULL ? architecture : known[family()]) != 0)
    refuse(json, "architectures", known[family()]);
  choice_of(json, "hidden_act", 0, "silu, swish");
  const int dtype =
      choice_of(json, either(json, "dtype", "torch_dtype"), 1, "float16, bfloat16, float32");
  config.dtype = dtype == 0 ? CUBINET_FP16 : CUBINET_BF16;
  config.layers = size_of(json, "num_hidden_layers", 0, 1024);
  config.width = size_of(json, "hidden_size", 0, 32768);
  config.inner_width = size_of(json, "intermediate_size", 0, 1 << 20);
  config.heads = size_of(json, "num_attention_heads", 0, 1024);
  config.kv_heads = size_of(json, "num_key_value_heads", config.heads, config.heads);
  config.head_dim =
      size_of(json, "head_dim", family() == QWEN3 ? 128 : config.width / config.heads, 512);
  config.vocabulary = size_of(json, "vocab_size", 0, 1 << 23);
  config.epsilon = (float)number_of(json, "rms_norm_eps", 1e-6);
  config.has_output_bias =
      (family() == LLAMA || family() >= QWEN3) && flag_of(json, "attention_bias", false);
  config.has_qkv_bias = config.has_output_bias || family() == QWEN2;
  config.has_mlp_bias = family() == LLAMA && flag_of(json, "mlp_bias", false);
  config.has_head_norms = family() >= QWEN3;
  if (family() == QWEN3_MOE)
    read_experts(json);
  config.ties_head = flag_of(json, "tie_word_embeddings", false);
  if (member(json, "quantization_config") != NULL)
    read_quantisation(member(json, "quantization_config"));
  if (has_file("generation_config.json"))
    config.end_ids = member(read_json("generation_config.json"), "eos_token_id");
  if (config.end_ids == NULL)
    config.end_ids = member(json, "eos_token_id");
}

static bool ends_text(int token) {
  bool ends = json_is_integer(config.end_ids) && json_integer_value(config.end_ids) == token;
  for (size_t i = 0; i < json_array_size(config.end_ids); ++i)
    ends |= json_integer_value(json_array_get(config.end_ids, i)) == token;
  return ends;
}

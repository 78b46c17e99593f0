#include "check/attention/bench_cases.h"

#include "check/case_names.h"
#include "check/formats.h"

#define DECODE_CASES(cache)                                                                        \
  "decode/" cache "/32q8kv/d128/p64/1x1024", "decode/" cache "/32q8kv/d128/p64/1x8192",            \
      "decode/" cache "/32q8kv/d128/p64/1x131072", "decode/" cache "/32q8kv/d128/p64/8x4096",      \
      "decode/" cache "/32q8kv/d128/p64/32x2048", "decode/" cache "/32q8kv/d128/p64/64x4096",      \
      "decode/" cache "/32q8kv/d128/p64/256x1024", "decode/" cache "/64q8kv/d128/p64/1x8192",      \
      "decode/" cache "/64q8kv/d128/p64/16x8192", "decode/" cache "/64q8kv/d128/p64/128x2048",     \
      "decode/" cache "/8q1kv/d128/p64/32x4096", "decode/" cache "/16q8kv/d256/p64/32x4096",       \
      "decode/" cache "/32q8kv/d128/p64/ragged", "decode/" cache "/32q8kv/d128/p16/8x4096",        \
      "decode/" cache "/32q8kv/d128/p16/64x4096", "decode/" cache "/32q8kv/d128/p64/mixed",        \
      "decode/" cache "/32q8kv/d128/p64/17x4096"

#define LATENT_CASES(model)                                                                        \
  "mla/" model "/p64/1x8192", "mla/" model "/p64/32x4096", "mla/" model "/p64/128x4096"

#define SPARSE_CASES(heads)                                                                        \
  "sparse-mla/decode/fp8/" heads "/b1", "sparse-mla/decode/fp8/" heads "/b32",                     \
      "sparse-mla/decode/fp8/" heads "/b128", "sparse-mla/prefill/bf16/" heads "/4096x32768"

#define LLAMA(op, cache, rest) op "/" cache "/32q8kv/d128/p64/" rest

const char *const usual_attention_cases[] = {
    DECODE_CASES("bf16"), DECODE_CASES("e4m3"), LLAMA("decode", "int8", "64x4096/token"),
    LLAMA("decode", "e4m3", "64x4096/token"), LLAMA("decode", "int4", "64x4096/channel"),
    LLAMA("decode", "bf16", "64x8448/shared8192"), LLAMA("append", "bf16", "1x4096/q4096"),
    LLAMA("append", "bf16", "1x16384/q16384"), LLAMA("append", "bf16", "8x1024/q1024"),
    LLAMA("append", "bf16", "32x4096/q4"), LLAMA("append", "bf16", "32x4096/q16"),
    LLAMA("append", "bf16", "1x8192/q512"), LLAMA("append", "bf16", "1x32768/q2048"),
    /* A mixed batch, and its two parts. */
    LLAMA("append", "bf16", "64x4096/q2048/first"), LLAMA("append", "bf16", "1x4096/q2048"),
    LLAMA("decode", "bf16", "63x4096"), LATENT_CASES("bf16/16q"), LATENT_CASES("bf16/128q"),
    LATENT_CASES("e4m3/16q"), LATENT_CASES("e4m3/128q"), SPARSE_CASES("h16"), SPARSE_CASES("h64"),
    SPARSE_CASES("h128"),
    /* Blocks from two contexts, and as many keys without a list. */
    "sparse-gqa/bf16/64q4kv/d128/p128/32x8192/16x128",
    "sparse-gqa/bf16/64q4kv/d128/p128/32x65536/16x128", "decode/bf16/64q4kv/d128/p128/32x2048",
    "host/warm-call", NULL};

enum { UNEVEN_BATCH = 64 };

/* A serving mix, in units of 64 tokens. */
static const int mixed_lengths[UNEVEN_BATCH] = {
    59, 32, 110, 88, 23, 108, 14, 26, 18, 13, 118, 43, 12, 119, 117, 178, 14, 33, 11, 76, 9,  93,
    22, 34, 34,  31, 26, 40,  88, 72, 53, 41, 13,  96, 38, 37,  33,  22,  38, 46, 8,  2,  44, 57,
    5,  24, 9,   15, 62, 18,  8,  27, 33, 86, 4,   4,  63, 92,  8,   21,  14, 11, 3,  66};

static bool parse_switch(const char **text, AttentionSpec *spec) {
  const struct {
    const char *word;
    bool *value;
  } switches[] = {{"/sinks", &spec->sinks},         {"/alibi", &spec->alibi},
                  {"/invariant", &spec->invariant}, {"/tree", &spec->tree},
                  {"/latent", &spec->latent},       {"/portable", &spec->portable},
                  {"/overlap", &spec->overlaps}};
  for (int i = 0; i < COUNT(switches); ++i)
    if (take_word(text, switches[i].word))
      return *switches[i].value = true;
  return false;
}

/* Request i is in group i modulo their number. */
static bool parse_prefixes(const char **text, BenchCase *shape) {
  AttentionSpec *spec = &shape->spec;
  int tokens = 0, groups = 1;
  if (spec->page_size == 0 || !take_number(text, 1, 1 << 24, &tokens, "") ||
      (take_word(text, "/groups") && !take_number(text, 1, spec->batch, &groups, "")))
    return false;
  for (int i = 0; i < spec->batch; ++i) {
    if (tokens > spec->lengths[i])
      return false;
    shape->prefixes[i] =
        (Prefix){i % groups, i < groups ? 0 : tokens / spec->page_size * spec->page_size};
  }
  spec->prefixes = shape->prefixes;
  return true;
}

static bool parse_option(const char **text, BenchCase *shape) {
  AttentionSpec *spec = &shape->spec;
  int cap = 0;
  if (take_word(text, "/shared"))
    return parse_prefixes(text, shape);
  if (take_word(text, "/bound"))
    return take_number(text, 1, 1 << 24, &spec->max_kv_len, "");
  if (take_word(text, "/window"))
    return take_number(text, 1, 1 << 24, &spec->window, "");
  if (take_word(text, "/cap") && take_number(text, 1, 1000, &cap, ""))
    spec->soft_cap = (float)cap;
  else if (take_word(text, "/offsets"))
    spec->addressing = BY_OFFSET;
  else if (take_word(text, "/hnd"))
    spec->layout = HEAD_MAJOR;
  else if (take_word(text, "/channel"))
    spec->scales = PER_CHANNEL;
  else if (take_word(text, "/token"))
    spec->scales = PER_TOKEN;
  else if (take_word(text, "/first"))
    spec->queries = shape->queries;
  else
    return parse_switch(text, spec);
  return true;
}

static bool parse_lengths(const char **text, BenchCase *shape) {
  const bool ragged = take_word(text, "ragged"), mixed = !ragged && take_word(text, "mixed");
  int context = 512;
  shape->spec.batch = UNEVEN_BATCH;
  if (!ragged && !mixed &&
      !(take_number(text, 1, MOST_REQUESTS, &shape->spec.batch, "x") &&
        take_number(text, 1, 1 << 24, &context, "")))
    return false;
  for (int i = 0; i < shape->spec.batch; ++i)
    shape->lengths[i] = mixed ? 64 * mixed_lengths[i] : ragged && i == 0 ? 65536 : context;
  return true;
}

static bool parse_heads(const char **text, AttentionSpec *spec) {
  int q_heads = 0;
  if (!take_number(text, 1, 4096, &q_heads, "q"))
    return false;
  if (!spec->latent) {
    if (!take_number(text, 1, q_heads, &spec->kv_heads, "kv/d") ||
        !take_number(text, 1, 1024, &spec->head_dim, ""))
      return false;
    spec->head_dim_v = spec->head_dim;
    if (take_word(text, "x") && !take_number(text, 1, 1024, &spec->head_dim_v, ""))
      return false;
  }
  spec->q_per_kv = q_heads / spec->kv_heads;
  return q_heads % spec->kv_heads == 0;
}

static bool parse_model(const char **text, AttentionSpec *spec) {
  for (cubinet_dtype dtype = CUBINET_FP16; dtype <= CUBINET_INT4 && spec->kv_dtype == 0; ++dtype)
    if (take_word(text, cubinet_dtype_name(dtype)))
      spec->kv_dtype = dtype;
  spec->dtype = spec->kv_dtype == CUBINET_FP16 ? CUBINET_FP16 : CUBINET_BF16;
  return spec->kv_dtype != 0 && take_word(text, "/") && parse_heads(text, spec) &&
         take_word(text, "/p") && take_number(text, 0, 1 << 20, &spec->page_size, "/");
}

bool parse_case(const char *name, BenchCase *result) {
  AttentionSpec *spec = &result->spec;
  /* The heads are those of mla, unless the name has others. */
  *spec = (AttentionSpec){.head_dim = 576,
                          .head_dim_v = 512,
                          .kv_heads = 1,
                          .lengths = result->lengths,
                          .q_len = 1,
                          .lse = NO_LSE,
                          .timed = true};
  result->writes = take_word(&name, "write/");
  const bool appends = result->writes || take_word(&name, "append/");
  spec->latent = !appends && take_word(&name, "mla/");
  spec->own_lists = !appends && !spec->latent && take_word(&name, "sparse-gqa/");
  if (!(appends || spec->latent || spec->own_lists || take_word(&name, "decode/")) ||
      !parse_model(&name, spec) || !parse_lengths(&name, result))
    return false;
  if (spec->own_lists &&
      !(take_word(&name, "/") && take_number(&name, 1, 4096, &spec->selected, "x") &&
        take_number(&name, 1, 4096, &spec->selected_block, "")))
    return false;
  spec->causal = (appends || spec->latent) && take_word(&name, "/q");
  if (spec->causal ? !take_number(&name, 1, 1 << 20, &spec->q_len, "") : appends)
    return false;
  for (int i = 0; i < spec->batch; ++i)
    result->queries[i] = i == 0 ? spec->q_len : 1;
  result->plain = *name == '\0' && !spec->own_lists;
  while (*name != '\0')
    if (!parse_option(&name, result))
      return false;
  return true;
}

size_t token_channels(const AttentionSpec *spec) {
  return (size_t)spec->kv_heads * (size_t)(spec->head_dim + (spec->latent ? 0 : spec->head_dim_v));
}

size_t token_bytes(const AttentionSpec *spec) {
  const size_t scales =
      spec->scales == PER_TOKEN ? (size_t)spec->kv_heads * (spec->latent ? 1 : 2) : 0;
  return token_channels(spec) * format_bits(spec->kv_dtype) / 8 + scales * sizeof(float);
}

size_t query_count(const AttentionSpec *spec) {
  size_t count = 0;
  for (int i = 0; i < spec->batch; ++i)
    count += (size_t)queries_of(spec, i);
  return count;
}

size_t query_bytes(const AttentionSpec *spec) {
  return 2 * query_count(spec) * (size_t)(spec->kv_heads * spec->q_per_kv) * (size_t)spec->head_dim;
}

/* The command line, and the prompts. */
#pragma once

#include <errno.h>
#include <getopt.h>

#include "model.h"

static const char usage[] =
    "usage: cubinet-generate [OPTION]... FOLDER [ID]...\n"
    "\n"
    "Continues a prompt of token ids with the Hugging Face checkpoint in FOLDER, and prints the "
    "new\n"
    "ids. It serves Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE, in 16 bits, AWQ, GPTQ or FP8.\n"
    "\n"
    "  --prompts FILE    more prompts, one on each line; - for standard input\n"
    "  --max-tokens N    new ones for each prompt; 32 by default\n"
    "  --ignore-eos      does not stop at the end of a text\n"
    "  --temperature T   0, the default, is greedy. Otherwise these apply:\n"
    "    --top-k K  --top-p P  --min-p P  --seed N\n"
    "  --batch N         requests at a time, up to 256; 128 by default\n"
    "  --step-tokens N   tokens of a step, up to 2048, which is the default\n"
    "  --cache-tokens N  limits the KV cache, which otherwise holds what a batch needs\n"
    "  --random-weights  needs only config.json\n"
    "  --logits FILE     writes them there, as fp32 [prompt][--max-tokens][vocabulary]\n"
    "  --library PATH    of libcubinet.so\n";

static struct {
  const char *prompts, *logits, *library;
  int max_tokens, batch, step_tokens, cache_tokens, top_k;
  float temperature, top_p, min_p;
  uint64_t seed;
  bool ignores_end, has_random_weights;
} options = {.library = "libcubinet.so.0",
             .max_tokens = 32,
             .batch = 128,
             .step_tokens = MOST_TOKENS,
             .cache_tokens = INT_MAX,
             .top_p = 1};

typedef struct Request {
  int32_t *tokens; /* the prompt, and then the new ones */
  int prompt_length, length;
  int cached; /* the tokens that are in the KV cache */
  bool is_done;
  int32_t *pages;
} Request;

static Request *requests;
static int request_count;

static double option_value(const char *name, double least, double most) {
  char *end = NULL;
  const double value = strtod(optarg, &end);
  if (end == optarg || *end != '\0' || !(value >= least && value <= most))
    fail("--%s is \"%s\"; it takes a number from %.16g to %.16g", name, optarg, least, most);
  return value;
}

static int64_t whole_option(const char *name, double least, double most) {
  const double value = option_value(name, least, most);
  if (value != floor(value))
    fail("--%s is \"%s\"; it takes a whole number", name, optarg);
  return (int64_t)value;
}

static void set_option(int letter, const char *name) {
  /* clang-format off */
  switch (letter) {
  case 'f': options.prompts = optarg; break;
  case 'o': options.logits = optarg; break;
  case 'l': options.library = optarg; break;
  case 'n': options.max_tokens = (int)whole_option(name, 1, 1 << 20); break;
  case 'b': options.batch = (int)whole_option(name, 1, MOST_REQUESTS); break;
  case 'q': options.step_tokens = (int)whole_option(name, 1, MOST_TOKENS); break;
  case 'c': options.cache_tokens = (int)whole_option(name, 1, INT_MAX); break;
  case 't': options.temperature = (float)option_value(name, 0, 1000); break;
  case 'K': options.top_k = (int)whole_option(name, 0, INT_MAX); break;
  case 'P': options.top_p = (float)option_value(name, 0, 1); break;
  case 'M': options.min_p = (float)option_value(name, 0, 1); break;
  case 'S': options.seed = (uint64_t)whole_option(name, 0, UINT32_MAX); break;
  case 'e': options.ignores_end = true; break;
  case 'r': options.has_random_weights = true; break;
  case 'h': exit(fputs(usage, stdout) < 0);
  case '?': fail("try cubinet-generate --help");
  default: fail("the token id -%c%s is outside the vocabulary", letter, optarg != NULL ? optarg : "");
  }
  /* clang-format on */
}

/* Leaves the folder and the ids from argv[optind] on. A negative id looks like a short option. */
static void parse_options(int argc, char **argv) {
  static const struct option known[] = {
      {"prompts", 1, NULL, 'f'},      {"logits", 1, NULL, 'o'},
      {"library", 1, NULL, 'l'},      {"max-tokens", 1, NULL, 'n'},
      {"batch", 1, NULL, 'b'},        {"step-tokens", 1, NULL, 'q'},
      {"cache-tokens", 1, NULL, 'c'}, {"temperature", 1, NULL, 't'},
      {"top-k", 1, NULL, 'K'},        {"top-p", 1, NULL, 'P'},
      {"min-p", 1, NULL, 'M'},        {"seed", 1, NULL, 'S'},
      {"ignore-eos", 0, NULL, 'e'},   {"random-weights", 0, NULL, 'r'},
      {"help", 0, NULL, 'h'},         {0}};
  const char *for_sampling = NULL;
  for (int letter, i = 0;
       (letter = getopt_long(argc, argv, "h1::2::3::4::5::6::7::8::9::", known, &i)) != -1;) {
    set_option(letter, known[i].name);
    for_sampling = strchr("KPMS", letter) != NULL ? known[i].name : for_sampling;
  }
  if (for_sampling != NULL && options.temperature == 0)
    fail("--%s needs a --temperature above 0", for_sampling);
  if (optind == argc)
    fail("the checkpoint's folder is missing; try cubinet-generate --help");
}

static void *resized(void *block, size_t count, size_t size) {
  if ((block = reallocarray(block, count, size)) == NULL)
    fail("out of host memory");
  return block;
}

/* Ids may be written as Python prints a list. `where` names the text. */
static void add_ids(Request *request, char *text, const char *where) {
  static const char separators[] = " \t\r\n,[]";
  request->tokens =
      resized(request->tokens, (size_t)request->length + strlen(text) + (size_t)options.max_tokens,
              sizeof(int32_t));
  for (char *word = strtok(text, separators), *end = NULL; word != NULL;
       word = strtok(NULL, separators)) {
    const long long id = strtoll(word, &end, 10);
    if (*end != '\0')
      fail("%s: \"%.40s\" is no token id", where, word);
    if (id < 0 || id >= config.vocabulary)
      fail("%s: the token id %.40s is outside the vocabulary of %d", where, word,
           config.vocabulary);
    if (request->length == 1 << 24)
      fail("%s: the prompt has more than %d tokens", where, request->length);
    request->tokens[request->length++] = (int32_t)id;
  }
}

static void add_request(Request request, const char *where) {
  if (request.length == 0)
    fail("%s: the prompt is empty", where);
  request.prompt_length = request.length;
  requests = resized(requests, (size_t)request_count + 1, sizeof request);
  requests[request_count++] = request;
}

static void read_prompts(char **words, int count) {
  Request typed = {0};
  for (int i = 0; i < count; ++i)
    add_ids(&typed, words[i], "the command line");
  if (count > 0 || options.prompts == NULL)
    add_request(typed, "the command line");
  if (options.prompts == NULL)
    return;
  FILE *file = strcmp(options.prompts, "-") == 0 ? stdin : fopen(options.prompts, "r");
  char *line = NULL, where[PATH_MAX + 32];
  size_t room = 0;
  for (int number = 1; file != NULL && getline(&line, &room, file) >= 0; ++number) {
    Request request = {0};
    snprintf(where, sizeof where, "%s, line %d", options.prompts, number);
    if (line[strspn(line, " \t\r\n")] == '\0')
      continue;
    add_ids(&request, line, where);
    add_request(request, where);
  }
  if (file == NULL || ferror(file) || fclose(file) != 0)
    fail("%s: %s", options.prompts, strerror(errno));
  if (request_count == 0)
    fail("%s has no prompt", options.prompts);
  free(line);
}

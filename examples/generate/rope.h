/* RoPE's tables, with the ways in which models stretch it over longer contexts. */
#pragma once

#include <math.h>

#include "config.h"

enum { PLAIN_ROPE, LINEAR_ROPE, LLAMA3_ROPE, YARN_ROPE };

static double fraction(double value, double low, double high) {
  return fmin(fmax((value - low) / (high - low), 0), 1);
}

static double original_length(const json_t *rope) {
  const char *key = "original_max_position_embeddings";
  return member(rope, key) != NULL
             ? number_of(rope, key, 0)
             : number_of(config.json, either(config.json, key, "max_position_embeddings"), 0);
}

/* The pair of channels that turns so many times over the original context. */
static double pair_with_turns(const json_t *rope, double theta, double turns) {
  return config.head_dim * log(original_length(rope) / (2 * M_PI * turns)) / (2 * log(theta));
}

/* How much of a pair's frequency is divided by the factor, from 0 to 1. */
static double stretched_share(const json_t *rope, int type, double theta, int pair) {
  if (type == LLAMA3_ROPE)
    return 1 -
           fraction(original_length(rope) * pow(theta, -2.0 * pair / config.head_dim) / (2 * M_PI),
                    number_of(rope, "low_freq_factor", 0), number_of(rope, "high_freq_factor", 0));
  if (type != YARN_ROPE)
    return type == LINEAR_ROPE;
  const bool truncates = flag_of(rope, "truncate", true);
  const double fast = pair_with_turns(rope, theta, number_of(rope, "beta_fast", 32)),
               slow = pair_with_turns(rope, theta, number_of(rope, "beta_slow", 1));
  return fraction(pair, fmax(truncates ? floor(fast) : fast, 0),
                  fmin(truncates ? ceil(slow) : slow, config.head_dim - 1));
}

static double yarn_amplitude(const json_t *rope, double factor) {
  const double growth = 0.1 * log(fmax(factor, 1)), own = json_number_value(member(rope, "mscale")),
               of_all = json_number_value(member(rope, "mscale_all_dim"));
  return number_of(rope, "attention_factor",
                   own != 0 && of_all != 0 ? (1 + growth * own) / (1 + growth * of_all)
                                           : 1 + growth);
}

/* Host memory of [positions][head_dim]: the cosines of a position, and then its sines. */
static float *make_rope_table(int positions) {
  const json_t *rope = member(config.json, either(config.json, "rope_scaling", "rope_parameters"));
  const int type = choice_of(rope, either(rope, "rope_type", "type"), PLAIN_ROPE,
                             "default, linear, llama3, yarn");
  const json_t *const owners[] = {config.json, rope};
  double theta = 10000;
  for (int i = 0; i < 2; ++i) {
    theta = number_of(owners[i], "rope_theta", theta);
    if (number_of(owners[i], "partial_rotary_factor", 1) != 1)
      refuse(owners[i], "partial_rotary_factor", "1");
  }
  const double factor = type == PLAIN_ROPE ? 1 : number_of(rope, "factor", 0);
  const double amplitude = type == YARN_ROPE ? yarn_amplitude(rope, factor) : 1;
  const int pairs = config.head_dim / 2;
  float *table = host_memory(sizeof(float) * (size_t)positions * (size_t)config.head_dim);
  for (int pair = 0; pair < pairs; ++pair) {
    const double share = stretched_share(rope, type, theta, pair);
    const double frequency = pow(theta, -(double)pair / pairs) * (1 - share + share / factor);
    for (int position = 0; position < positions; ++position) {
      float *row = table + (size_t)position * (size_t)config.head_dim;
      row[pair] = (float)(amplitude * cos(position * frequency));
      row[pairs + pair] = (float)(amplitude * sin(position * frequency));
    }
  }
  return table;
}

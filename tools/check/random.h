/* Seeded random numbers, the same on every machine. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct Random {
  uint64_t state;
} Random;

/* A 64-bit linear congruential generator; only its high half is used. */
static inline uint32_t random_bits(Random *random) {
  random->state = random->state * 6364136223846793005ULL + 1442695040888963407ULL;
  return (uint32_t)(random->state >> 32);
}

/* A stream of its own for each name, so that a filter does not change what a test draws. */
static inline Random random_for(uint64_t seed, const char *name) {
  Random random = {seed};
  for (; *name != '\0'; ++name)
    random.state ^= random_bits(&random) + (uint64_t)*name;
  return random;
}

/* From 0 to count - 1. */
static inline int random_below(Random *random, int count) {
  return (int)((uint64_t)random_bits(random) * (uint64_t)count >> 32);
}

/* Between 0 and 1, both left out. */
static inline double random_fraction(Random *random) {
  return (random_bits(random) + 0.5) / 4294967296.0;
}

static inline double random_normal(Random *random) {
  const double radius = sqrt(-2 * log(random_fraction(random)));
  return radius * cos(2 * M_PI * random_fraction(random));
}

static inline bool one_in(Random *random, int count) {
  return random_below(random, count) == 0;
}

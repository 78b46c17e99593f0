#include "sha256.h"

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static uint32_t fraction_bits(double root) {
  return (uint32_t)ldexp(root - floor(root), 32);
}

static bool is_prime(int number) {
  for (int divisor = 2; divisor * divisor <= number; ++divisor)
    if (number % divisor == 0)
      return false;
  return true;
}

/* The standard's constants are the fractions of the square and cube roots of the first primes. */
void sha256_begin(Sha256 *hash) {
  hash->bytes = 0;
  for (int number = 2, found = 0; found < 64; ++number) {
    if (!is_prime(number))
      continue;
    if (found < 8)
      hash->state[found] = fraction_bits(sqrt(number));
    hash->round_constants[found++] = fraction_bits(cbrt(number));
  }
}

static uint32_t rotate(uint32_t word, int bits) {
  return word >> bits | word << (32 - bits);
}

static void digest_block(Sha256 *hash) {
  uint32_t words[64] = {0};
  for (int i = 0; i < 64; ++i)
    words[i / 4] = words[i / 4] << 8 | hash->block[i];
  for (int i = 16; i < 64; ++i) {
    const uint32_t far = words[i - 15], near = words[i - 2];
    words[i] = words[i - 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) + words[i - 7] +
               (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
  }

  uint32_t v[8];
  memcpy(v, hash->state, sizeof v);
  for (int i = 0; i < 64; ++i) {
    const uint32_t choice = (v[4] & v[5]) ^ (~v[4] & v[6]);
    const uint32_t majority = (v[0] & v[1]) ^ (v[0] & v[2]) ^ (v[1] & v[2]);
    const uint32_t first = v[7] + (rotate(v[4], 6) ^ rotate(v[4], 11) ^ rotate(v[4], 25)) + choice +
                           hash->round_constants[i] + words[i];
    const uint32_t second = (rotate(v[0], 2) ^ rotate(v[0], 13) ^ rotate(v[0], 22)) + majority;
    memmove(v + 1, v, 7 * sizeof *v);
    v[4] += first;
    v[0] = first + second;
  }
  for (int i = 0; i < 8; ++i)
    hash->state[i] += v[i];
}

void sha256_add(Sha256 *hash, const void *data, size_t size) {
  for (size_t i = 0; i < size; ++i) {
    hash->block[hash->bytes++ % 64] = ((const uint8_t *)data)[i];
    if (hash->bytes % 64 == 0)
      digest_block(hash);
  }
}

void sha256_end(Sha256 *hash, char hex[SHA256_HEX_SIZE]) {
  const uint64_t bits = hash->bytes * 8;
  sha256_add(hash, "\x80", 1);
  while (hash->bytes % 64 != 56)
    sha256_add(hash, "", 1);
  for (int shift = 56; shift >= 0; shift -= 8)
    sha256_add(hash, &(uint8_t){(uint8_t)(bits >> shift)}, 1);
  for (size_t i = 0; i < 8; ++i)
    snprintf(hex + 8 * i, 9, "%08x", (unsigned)hash->state[i]);
}

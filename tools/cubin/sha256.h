/* SHA-256, as FIPS 180-4 defines it. */
#ifndef CUBINET_TOOLS_SHA256_H
#define CUBINET_TOOLS_SHA256_H

#include <stddef.h>
#include <stdint.h>

enum { SHA256_HEX_SIZE = 65 };

typedef struct Sha256 {
  uint32_t state[8];
  uint32_t round_constants[64];
  uint8_t block[64];
  uint64_t bytes;
} Sha256;

void sha256_begin(Sha256 *hash);
void sha256_add(Sha256 *hash, const void *data, size_t size);
void sha256_end(Sha256 *hash, char hex[SHA256_HEX_SIZE]);

#endif

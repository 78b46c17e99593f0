/* Errors, memory and files for the build tools. Any failure ends the process with a message. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* An allocated block, followed by a zero byte that `size` does not count. */
typedef struct Bytes {
  char *data;
  size_t size;
} Bytes;

_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Zeroed memory. */
void *allocate(size_t size);

char *format_text(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* False if the file does not exist. */
bool try_read_file(const char *path, Bytes *contents);
Bytes read_file(const char *path);

/* An interrupted build leaves the old file or the new one, never a part. */
void replace_file(const char *path, Bytes contents);

#include "support.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

void die(const char *format, ...) {
  va_list values;
  va_start(values, format);
  fputs("error: ", stderr);
  vfprintf(stderr, format, values);
  fputc('\n', stderr);
  va_end(values);
  exit(1);
}

void *allocate(size_t size) {
  void *block = calloc(1, size);
  if (block == NULL)
    die("no memory for %zu bytes", size);
  return block;
}

char *format_text(const char *format, ...) {
  va_list values;
  va_start(values, format);
  char *text = NULL;
  const int length = vasprintf(&text, format, values);
  va_end(values);
  if (length < 0)
    die("no memory for a string");
  return text;
}

bool try_read_file(const char *path, Bytes *contents) {
  FILE *file = fopen(path, "rb");
  if (file == NULL && errno == ENOENT)
    return false;
  struct stat facts;
  if (file == NULL || fstat(fileno(file), &facts) != 0)
    die("cannot open %s: %s", path, strerror(errno));
  contents->size = (size_t)facts.st_size;
  contents->data = allocate(contents->size + 1);
  if (fread(contents->data, 1, contents->size, file) != contents->size)
    die("cannot read %s", path);
  fclose(file);
  return true;
}

Bytes read_file(const char *path) {
  Bytes contents;
  if (!try_read_file(path, &contents))
    die("%s does not exist", path);
  return contents;
}

void replace_file(const char *path, Bytes contents) {
  char *draft = format_text("%s.%ld.tmp", path, (long)getpid());
  FILE *file = fopen(draft, "wb");
  if (file == NULL || fwrite(contents.data, 1, contents.size, file) != contents.size ||
      fclose(file) != 0 || rename(draft, path) != 0)
    die("cannot write %s: %s", path, strerror(errno));
  free(draft);
}

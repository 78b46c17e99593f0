#include "json.h"

#include <stdio.h>

/* The length of the multi-byte character at `text`, or 0 if it is malformed. */
static int sequence_length(const unsigned char *text) {
  static const unsigned smallest[] = {0, 0, 0x80, 0x800, 0x10000};
  const int length = __builtin_clz(~((unsigned)text[0] << 24));
  if (length < 2 || length > 4)
    return 0;
  unsigned point = text[0] & 0x7fU >> length;
  for (int i = 1; i < length; ++i) {
    if ((text[i] & 0xc0) != 0x80)
      return 0;
    point = point << 6 | (text[i] & 0x3fU);
  }
  const int is_surrogate = point >= 0xd800 && point <= 0xdfff;
  return point >= smallest[length] && point <= 0x10ffff && !is_surrogate ? length : 0;
}

void print_json_string(const char *text) {
  putchar('"');
  for (const unsigned char *next = (const unsigned char *)text; *next != '\0';) {
    const int length = *next < 0x80 ? 1 : sequence_length(next);
    if (length == 0)
      fputs("\\ufffd", stdout);
    else if (*next < ' ')
      printf("\\u%04x", *next);
    else if (*next == '"' || *next == '\\')
      printf("\\%c", *next);
    else
      fwrite(next, 1, (size_t)length, stdout);
    next += length > 0 ? length : 1;
  }
  putchar('"');
}

void print_json_member(const char *prefix, const char *key, const char *text) {
  printf("%s\"%s\": ", prefix, key);
  print_json_string(text);
}

/* JSON output for the command-line programs. */
#pragma once

#include <jansson.h>
#include <stdio.h>

/* A message may quote any bytes that a user typed. Those that are not UTF-8 become U+FFFD. */
static inline json_t *json_message(const char *text) {
  json_t *message = json_string("");
  while (*text != '\0') {
    int length = 1;
    while ((text[length] & 0xc0) == 0x80 && (*text & 0x80) != 0)
      ++length;
    const char *before = json_string_value(message);
    json_t *longer = json_sprintf("%s%.*s", before, length, text);
    longer = longer != NULL ? longer : json_sprintf("%s\ufffd", before);
    json_decref(message);
    message = longer;
    text += length;
  }
  return message;
}

/* Prints the value, and releases it. */
static inline void print_json(json_t *value) {
  json_dumpf(value, stdout, JSON_INDENT(1) | JSON_REAL_PRECISION(6));
  putchar('\n');
  json_decref(value);
}

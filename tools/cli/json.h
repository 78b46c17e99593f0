/* JSON output for the command-line programs. */
#ifndef CUBINET_CLI_JSON_H
#define CUBINET_CLI_JSON_H

/* Prints `text` in quotes. Bytes that are not UTF-8 become U+FFFD. */
void print_json_string(const char *text);

/* Prints `prefix`, then "key": "text". */
void print_json_member(const char *prefix, const char *key, const char *text);

#endif

#include "sources.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

static void add_source(Sources *sources, const char *folder, const char *name) {
  for (int i = 0; i < sources->count; ++i)
    if (strcmp(sources->names[i], name) == 0)
      return;
  if (sources->count == MAX_SOURCES)
    die("%s includes more than %d files", sources->names[0], MAX_SOURCES);
  char *path = format_text("%s/%s", strncmp(name, "cubinet/", 8) == 0 ? "include" : folder, name);
  sources->names[sources->count] = format_text("%s", name);
  sources->texts[sources->count++] = read_file(path).data;
  free(path);
}

void collect_sources(Sources *sources, const char *folder, const char *name) {
  int next = sources->count;
  add_source(sources, folder, name);
  for (; next < sources->count; ++next)
    for (const char *line = sources->texts[next]; line != NULL; line = strchr(line + 1, '\n')) {
      char included[200];
      if (sscanf(line, " # include \"%199[^\"\n]", included) == 1)
        add_source(sources, folder, included);
    }
}

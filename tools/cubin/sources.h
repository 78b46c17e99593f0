/* A kernel's source and everything it includes, in memory. The compiler sees only these texts,
 * under names relative to the source folder, so no path of the build machine reaches a cubin. */
#pragma once

enum { MAX_SOURCES = 64 };

/* The kernel's own file comes first. */
typedef struct Sources {
  const char *names[MAX_SOURCES];
  const char *texts[MAX_SOURCES];
  int count;
} Sources;

/* Adds `name` and, whatever conditions surround them, the files that it includes in quotes.
 * Public headers come from include/ in the working directory. */
void collect_sources(Sources *sources, const char *folder, const char *name);

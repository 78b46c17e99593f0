/* Writes the C source of the kernel table (loader/table.h) from the cubins themselves.
 *
 * The manifest's first line has the globs that chose the variants, or nothing if all are there.
 * Each other is NAME TARGET CUBIN IMAGE PACKED TWIN: the image is what the driver gets (the cubin,
 * or its PTX in a proxy build), PACKED is the image as embedded, and TWIN names the row whose image
 * was its dictionary, or is "-". */
#include <sha2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cubin.h"

typedef struct Row {
  char name[KERNEL_NAME_SIZE];
  char target[8];
  const char *twin;
  int order; /* in the manifest */
  bool is_ptx;
  CubinFacts facts;
  size_t image_bytes;
  size_t packed_bytes;
  char sha256[SHA256_DIGEST_STRING_LENGTH];
} Row;

static void read_row(Row *row, char *line) {
  char *words[6];
  for (int i = 0; i < 6; ++i)
    if ((words[i] = strsep(&line, " ")) == NULL)
      die("a line of the manifest has only %d fields", i);
  if (snprintf(row->name, sizeof row->name, "%s", words[0]) >= (int)sizeof row->name ||
      snprintf(row->target, sizeof row->target, "%s", words[1]) >= (int)sizeof row->target)
    die("the name %s is too long", words[0]);

  const Bytes cubin = read_file(words[2]), image = read_file(words[3]);
  const Bytes packed = read_file(words[4]);
  if (!read_cubin(cubin, row->name, &row->facts))
    die("%s is not the cubin of %s", words[2], row->name);
  row->twin = words[5];
  row->is_ptx = strcmp(words[2], words[3]) != 0;
  row->image_bytes = image.size;
  row->packed_bytes = packed.size;
  SHA256Data((const uint8_t *)image.data, image.size, row->sha256);
  free(cubin.data);
  free(image.data);
  free(packed.data);
}

static int capability(const Row *row) {
  return (int)strtol(row->target, NULL, 10);
}

static char suffix(const Row *row) {
  return row->target[strspn(row->target, "0123456789")];
}

/* Higher for a target that makes better use of the GPUs it runs on. */
static int specificity(const Row *row) {
  return capability(row) * 3 + (suffix(row) == 'a' ? 2 : suffix(row) == 'f');
}

static int compare_roles(const Row *a, const Row *b) {
  const int by_op = strcmp(a->facts.traits.op, b->facts.traits.op);
  return by_op != 0 ? by_op : strcmp(a->facts.traits.role, b->facts.traits.role);
}

static int compare_groups(const Row *a, const Row *b) {
  const int by_target = specificity(b) - specificity(a);
  return by_target != 0 ? by_target : compare_roles(a, b);
}

static int compare_rows(const void *a, const void *b) {
  const int by_group = compare_groups(a, b);
  return by_group != 0 ? by_group : ((const Row *)a)->order - ((const Row *)b)->order;
}

static void check_pair(const Row *a, const Row *b) {
  const CubinFacts *first = &a->facts, *second = &b->facts;
  if (strcmp(a->name, b->name) == 0)
    die("%s is listed twice", a->name);
  if (compare_roles(a, b) != 0)
    return;
  for (int i = 0; i < KERNEL_MAX_PROPERTIES; ++i)
    if (strcmp(first->properties[i].name, second->properties[i].name) != 0)
      die("%s and %s share a role but list different properties", a->name, b->name);
  if (compare_groups(a, b) == 0 && first->traits.backend == second->traits.backend &&
      memcmp(first->properties, second->properties, sizeof first->properties) == 0)
    die("%s duplicates %s: no request could tell them apart", b->name, a->name);
}

static void print_declarations(const Row *row) {
  printf("extern const unsigned char %s_image[];\n", row->name);
  printf("static const KernelProperty %s_properties[] = {\n", row->name);
  for (int i = 0; i < row->facts.property_count; ++i) {
    const KernelProperty *property = &row->facts.properties[i];
    printf("  {\"%s\", %d, %d, %d, %d},\n", property->name, property->kind, property->min,
           property->max, property->multiple);
  }
  printf("  {\"\", 0, 0, 0, 0}};\n");
}

/* The index of the first row of the same variant. */
static int variant_of(const Row *rows, const Row *row) {
  const size_t length = (size_t)(strrchr(row->name, '_') - row->name);
  int first = 0;
  while (strncmp(rows[first].name, row->name, length + 1) != 0 ||
         strrchr(rows[first].name, '_') != rows[first].name + length)
    ++first;
  return first;
}

static int twin_of(const Row *rows, int count, const Row *row) {
  for (int i = 0; i < count; ++i)
    if (strcmp(rows[i].name, row->twin) == 0)
      return i;
  if (strcmp(row->twin, "-") != 0)
    die("%s, the twin of %s, is not listed", row->twin, row->name);
  return -1;
}

static void print_row(const Row *row, int group, int variant, int twin) {
  const KernelTraits *traits = &row->facts.traits;
  printf("  {.name = \"%s\", .group = &groups[%d], .variant = %d, .twin = %d,\n", row->name, group,
         variant, twin);
  printf("   .properties = %s_properties, .property_count = %d, .backend = %d,\n", row->name,
         row->facts.property_count, traits->backend);
  printf("   .is_dependent_launch = %d, .threads = %d, .shared_bytes = %d, .blocks_per_sm = %d,\n",
         traits->is_dependent_launch, traits->threads, traits->shared_bytes, traits->blocks_per_sm);
  printf("   .params_bytes = %d, .registers = %d, .compiler_version = %d,\n", traits->params_bytes,
         row->facts.registers, row->facts.origin.compiler_version);
  printf("   .packed = %s_image, .packed_bytes = %zu, .image_bytes = %zu,\n", row->name,
         row->packed_bytes, row->image_bytes);
  printf("   .sha256 = \"%s\"},\n", row->sha256);
}

static int group_end(const Row *rows, int count, int first) {
  int end = first + 1;
  while (end < count && compare_groups(&rows[first], &rows[end]) == 0)
    ++end;
  return end;
}

static void print_table(const Row *rows, int count, const char *filter) {
  printf("/* Generated from the cubins by tools/cubin/table_main.c. */\n#include \"table.h\"\n\n");
  for (int i = 0; i < count; ++i)
    print_declarations(&rows[i]);

  int groups = 0;
  printf("\nstatic const KernelGroup groups[] = {\n");
  for (int first = 0; first < count; first = group_end(rows, count, first), ++groups) {
    const Row *row = &rows[first];
    printf("  {.target = {\"%s\", %d, %d, %d}, .op = \"%s\", .role = \"%s\",\n", row->target,
           capability(row), suffix(row), row->is_ptx, row->facts.traits.op, row->facts.traits.role);
    printf("   .first_row = %d, .row_count = %d},\n", first, group_end(rows, count, first) - first);
  }
  printf("};\n\nstatic const KernelRow rows[] = {\n");
  for (int i = 0, group = 0; i < count; ++i) {
    group += i > 0 && compare_groups(&rows[i - 1], &rows[i]) != 0;
    print_row(&rows[i], group, variant_of(rows, &rows[i]), twin_of(rows, count, &rows[i]));
  }
  printf("};\n\nconst KernelTable kernel_table = {rows, %d, groups, %d, \"", count, groups);
  for (; *filter != '\0'; ++filter)
    printf("\\%03o", (unsigned char)*filter);
  printf("\"};\n");
}

int main(int argc, char **argv) {
  if (argc != 2)
    die("usage: write-table MANIFEST > table.c");
  const Bytes manifest = read_file(argv[1]);
  size_t lines = 1;
  for (size_t i = 0; i < manifest.size; ++i)
    lines += manifest.data[i] == '\n';

  Row *rows = allocate(lines * sizeof *rows);
  int count = 0;
  char *rest = manifest.data;
  const char *filter = strsep(&rest, "\n");
  for (char *line; (line = strsep(&rest, "\n")) != NULL;)
    if (*line != '\0') {
      rows[count].order = count;
      read_row(&rows[count++], line);
    }
  if (count == 0)
    die("%s lists no kernel", argv[1]);

  qsort(rows, (size_t)count, sizeof *rows, compare_rows);
  for (int i = 0; i < count; ++i)
    for (int j = i + 1; j < count; ++j)
      check_pair(&rows[i], &rows[j]);
  print_table(rows, count, filter);
  free(rows);
  free(manifest.data);
  return fflush(stdout) == 0 ? 0 : 1;
}

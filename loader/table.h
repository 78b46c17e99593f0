/* The kernel table. tools/cubin/table_main.c generates its contents from the cubins. */
#pragma once

#include <stdbool.h>

#include "common/traits.h"
#include "cubinet/core.h"
#include "status.h"

/* Strings are arrays, not pointers, to spare dlopen their relocations. */
typedef struct KernelTarget {
  char name[8]; /* "90a" */
  int sm;
  char suffix; /* 'a' for one architecture, 'f' for a family, or 0 */
  bool is_ptx;
} KernelTarget;

/* The adjacent rows of one target, operator and role. Groups of later and more specific targets
 * come first, and win ties in matching. */
typedef struct KernelGroup {
  KernelTarget target;
  char op[32];
  char role[32];
  int first_row;
  int row_count;
} KernelGroup;

/* The instructions of later ones have never run, so only CUBINET_UNPROVEN lets them be chosen. */
enum { LATEST_PROVEN_BACKEND = 90 };

typedef struct KernelRow {
  const KernelProperty *properties; /* its role's struct; see PROPERTIES */
  const KernelGroup *group;
  const unsigned char *packed; /* a zstd frame with a checksum */
  size_t packed_bytes;
  size_t image_bytes;
  int property_count;
  int variant; /* the index of the variant's first row, whatever its target */
  int twin;    /* the index of the row whose image is the dictionary of `packed`, or -1 */
  int backend;
  bool is_dependent_launch;
  int threads;
  int shared_bytes;
  int blocks_per_sm;
  int params_bytes;
  int registers;
  int compiler_version;
  char name[KERNEL_NAME_SIZE];
  char sha256[KERNEL_DIGEST_CHARS + 1];
} KernelRow;

typedef struct KernelTable {
  const KernelRow *rows;
  int row_count;
  const KernelGroup *groups;
  int group_count;
  const char *filter; /* CUBINET_VARIANTS, or "" if every variant was built */
} KernelTable;

extern const KernelTable kernel_table;

#define PROPERTIES(Role, row) ((const Role##Properties *)(row)->properties)

static inline int row_index(const KernelRow *row) {
  return (int)(row - kernel_table.rows);
}

/* Ends a message about a kernel that is missing. It is empty unless the build left some out. */
Phrase filter_note(void);

cubinet_status row_at(int32_t index, const KernelRow **row);

/* `buffer` holds the row's image_bytes. */
cubinet_status unpack_image(const KernelRow *row, void *buffer);

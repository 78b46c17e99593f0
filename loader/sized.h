/* Structs that start with their own size, passed between a caller and a library of other ages. */
#pragma once

#include "cubinet/core.h"

typedef struct SizedType {
  const char *name;
  size_t first_size; /* when it was first released: no caller's is smaller */
  size_t size;
} SizedType;

#define SIZES_OF(type, last_field_of_first_release)                                                \
#type,                                                                                           \
      offsetof(type, last_field_of_first_release) +                                                \
          sizeof(__typeof__(((type *)0)->last_field_of_first_release)),                            \
      sizeof(type)
#define SIZED_TYPE(type, last_field) ((SizedType){SIZES_OF(type, last_field)})

/* Copies the caller's struct to `ours`, with zeros for the fields that it lacks. */
cubinet_status read_sized(SizedType type, const void *theirs, void *ours);

/* Fills the caller's struct but for its size, with zeros for the fields that we lack. */
cubinet_status write_sized(SizedType type, const void *ours, void *theirs);

#include "sized.h"

#include <string.h>

#include "status.h"

/* A size above this is an unset field, not a later version. */
enum { LARGEST_SIZE = 4096 };

static cubinet_status their_size(SizedType type, const void *theirs, size_t *size) {
  if (theirs == NULL)
    return FAIL(CUBINET_INVALID_ARGUMENT, "the %s pointer is null", type.name);
  *size = *(const uint32_t *)theirs;
  if (*size < type.first_size || *size > LARGEST_SIZE)
    return FAIL(CUBINET_INVALID_ARGUMENT, "%s.size is %zu; set it to the struct's size, %zu",
                type.name, *size, type.size);
  return CUBINET_OK;
}

cubinet_status read_sized(SizedType type, const void *theirs, void *ours) {
  size_t size = 0;
  TRY(their_size(type, theirs, &size));
  for (size_t i = type.size; i < size; ++i)
    if (((const char *)theirs)[i] != 0)
      return FAIL(CUBINET_UNSUPPORTED,
                  "%s sets a field at byte %zu, but cubinet %s knows only the first %zu bytes; "
                  "leave it zero or use a newer library",
                  type.name, i, CUBINET_VERSION, type.size);
  memcpy(ours, theirs, size < type.size ? size : type.size);
  if (size < type.size)
    memset((char *)ours + size, 0, type.size - size);
  return CUBINET_OK;
}

cubinet_status write_sized(SizedType type, const void *ours, void *theirs) {
  size_t size = 0;
  TRY(their_size(type, theirs, &size));
  const size_t shared = size < type.size ? size : type.size;
  memcpy((char *)theirs + sizeof(uint32_t), (const char *)ours + sizeof(uint32_t),
         shared - sizeof(uint32_t));
  memset((char *)theirs + shared, 0, size - shared);
  return CUBINET_OK;
}

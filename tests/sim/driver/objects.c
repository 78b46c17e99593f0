#include <stdlib.h>

#include "cubin/support.h"
#include "driver/state.h"

Object *objects;

void *create_object(Kind kind, size_t size, Context *context, void (*release)(Object *object)) {
  static uintptr_t last_handle = DRIVER_LAST_DEFAULT_STREAM;
  Object *object = allocate(size);
  *object = (Object){objects, kind, (void *)++last_handle, context, release};
  objects = object;
  return object;
}

void *find_object(Kind kind, const void *handle) {
  Object *object = objects;
  while (object != NULL && (object->handle != handle || object->kind != kind))
    object = object->next;
  return object;
}

static void unlink_object(Object **link) {
  Object *object = *link;
  *link = object->next;
  if (object->release != NULL)
    object->release(object);
  free(object);
}

void destroy_object(Object *object) {
  Object **link = &objects;
  while (*link != object)
    link = &(*link)->next;
  unlink_object(link);
}

void destroy_objects_of(const Context *context) {
  for (Object **link = &objects; *link != NULL;)
    if ((*link)->context == context)
      unlink_object(link);
    else
      link = &(*link)->next;
}

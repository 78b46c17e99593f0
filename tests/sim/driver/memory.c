/* Device memory is host memory, and an allocation's handle is its address. Large ones are mapped
 * on demand, so that a test can put two pages gigabytes apart. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver/state.h"

enum { LARGE_BYTES = 64 << 20 };

typedef struct Memory {
  Object object;
  size_t bytes;
  bool is_pooled; /* then it names no context as its owner */
} Memory;

static const Memory *last_found;

static bool holds(const Memory *memory, const void *address, size_t bytes) {
  const uintptr_t offset = (uintptr_t)address - (uintptr_t)memory->object.handle;
  return offset < memory->bytes && bytes <= memory->bytes - offset;
}

static bool is_allocated(const void *address, size_t bytes) {
  if (last_found != NULL && holds(last_found, address, bytes))
    return true;
  for (const Object *object = objects; object != NULL; object = object->next)
    if (object->kind == MEMORY && holds((const Memory *)object, address, bytes)) {
      last_found = (const Memory *)object;
      return true;
    }
  return false;
}

bool is_mapped(const void *address, size_t bytes) {
  static int reaches_host = -1;
  if (reaches_host < 0)
    reaches_host = getenv("CUBINET_SIM_HOST_MEMORY") != NULL;
  return reaches_host ? address != NULL : is_allocated(address, bytes);
}

static void *host(DriverAddress address) {
  return (void *)(uintptr_t)address;
}

static void release_memory(Object *object) {
  const size_t bytes = ((Memory *)object)->bytes;
  last_found = NULL;
  if (bytes >= LARGE_BYTES)
    munmap(object->handle, bytes);
  else
    free(object->handle);
}

static void *reserve(size_t bytes) {
  void *block = NULL;
  if (bytes < LARGE_BYTES)
    return posix_memalign(&block, 256, bytes) == 0 ? memset(block, 0xff, bytes) : NULL;
  block =
      mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return block != MAP_FAILED ? block : NULL;
}

static DriverResult create_memory(DriverAddress *address, size_t bytes, Context *context,
                                  bool is_pooled) {
  PASS_ON(forbid_during_capture());
  REQUIRE(bytes > 0, INVALID_VALUE);
  void *block = reserve(bytes);
  REQUIRE(block != NULL, OUT_OF_MEMORY);
  Memory *memory = create_object(MEMORY, sizeof *memory, context, release_memory);
  memory->object.handle = block;
  memory->bytes = bytes;
  memory->is_pooled = is_pooled;
  *address = (uintptr_t)block;
  return DRIVER_SUCCESS;
}

DriverResult cuMemAlloc_v2(DriverAddress *address, size_t bytes) {
  BEGIN_CONTEXT_CALL();
  return create_memory(address, bytes, context, false);
}

DriverResult cuMemAllocAsync(DriverAddress *address, size_t bytes, DriverStream stream) {
  BEGIN_CONTEXT_CALL();
  (void)stream;
  return create_memory(address, bytes, context, true);
}

DriverResult cuMemFree_v2(DriverAddress address) {
  BEGIN_CONTEXT_CALL();
  PASS_ON(forbid_during_capture());
  Object *memory = find_object(MEMORY, host(address));
  REQUIRE(memory != NULL, INVALID_VALUE);
  destroy_object(memory);
  return DRIVER_SUCCESS;
}

DriverResult cuMemGetInfo_v2(size_t *available, size_t *total) {
  BEGIN_CONTEXT_CALL();
  *available = *total = (size_t)80 << 30;
  for (const Object *object = objects; object != NULL; object = object->next)
    if (object->kind == MEMORY && object->context->device == context->device)
      *available -= ((const Memory *)object)->bytes;
  return DRIVER_SUCCESS;
}

DriverResult cuPointerGetAttribute(void *value, unsigned attribute, DriverAddress address) {
  BEGIN_CALL();
  REQUIRE(is_allocated(host(address), 1), INVALID_VALUE);
  if (attribute == DRIVER_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
    *(int *)value = last_found->object.context->device;
    return DRIVER_SUCCESS;
  }
  REQUIRE(attribute == DRIVER_POINTER_ATTRIBUTE_CONTEXT, NOT_SUPPORTED);
  *(DriverContext *)value = last_found->is_pooled ? NULL : last_found->object.context;
  return DRIVER_SUCCESS;
}

static DriverResult check_transfer(DriverAddress address, size_t bytes) {
  PASS_ON(forbid_during_capture());
  REQUIRE(bytes == 0 || is_mapped(host(address), bytes), INVALID_VALUE);
  return DRIVER_SUCCESS;
}

DriverResult cuMemcpyHtoD_v2(DriverAddress target, const void *source, size_t bytes) {
  BEGIN_CONTEXT_CALL();
  PASS_ON(check_transfer(target, bytes));
  memcpy(host(target), source, bytes);
  return DRIVER_SUCCESS;
}

DriverResult cuMemcpyDtoH_v2(void *target, DriverAddress source, size_t bytes) {
  BEGIN_CONTEXT_CALL();
  PASS_ON(check_transfer(source, bytes));
  memcpy(target, host(source), bytes);
  return DRIVER_SUCCESS;
}

DriverResult cuMemcpyDtoD_v2(DriverAddress target, DriverAddress source, size_t bytes) {
  BEGIN_CONTEXT_CALL();
  PASS_ON(check_transfer(target, bytes));
  PASS_ON(check_transfer(source, bytes));
  memmove(host(target), host(source), bytes);
  return DRIVER_SUCCESS;
}

DriverResult cuMemsetD8_v2(DriverAddress target, unsigned char byte, size_t bytes) {
  BEGIN_CONTEXT_CALL();
  PASS_ON(check_transfer(target, bytes));
  memset(host(target), byte, bytes);
  return DRIVER_SUCCESS;
}

#include "table.h"

#include <stdlib.h>

#include <zstd.h>

#include "sized.h"
#include "status.h"

int32_t cubinet_kernel_count(void) {
  return kernel_table.row_count;
}

Phrase filter_note(void) {
  Phrase note = {0};
  if (kernel_table.filter[0] != '\0')
    phrase_add(&note, ". This build has only CUBINET_VARIANTS=\"%s\"", kernel_table.filter);
  return note;
}

cubinet_status row_at(int32_t index, const KernelRow **row) {
  if (index < 0 || index >= kernel_table.row_count)
    return FAIL(CUBINET_INVALID_ARGUMENT, "index is %d; the table's rows are 0 to %d", index,
                kernel_table.row_count - 1);
  *row = &kernel_table.rows[index];
  return CUBINET_OK;
}

cubinet_status cubinet_kernel_query(int32_t index, cubinet_kernel *result) {
  const KernelRow *row = NULL;
  TRY(row_at(index, &row));
  const cubinet_kernel kernel = {
      .features = (row->backend == PORTABLE_BACKEND ? CUBINET_KERNEL_PORTABLE : 0U) |
                  (row->is_dependent_launch ? CUBINET_KERNEL_DEPENDENT_LAUNCH : 0U) |
                  (row->group->target.is_ptx ? CUBINET_KERNEL_PTX : 0U) |
                  (row->group->target.sm == LATEST_PROVEN_BACKEND ? CUBINET_KERNEL_PROVEN : 0U),
      .name = row->name,
      .op = row->group->op,
      .role = row->group->role,
      .target = row->group->target.name,
      .sha256 = row->sha256,
      .properties = (const cubinet_property *)row->properties,
      .property_count = row->property_count,
      .threads = row->threads,
      .shared_bytes = row->shared_bytes,
      .registers = row->registers,
      .compiler_version = row->compiler_version,
      .blocks_per_sm = row->blocks_per_sm,
      .image_bytes = row->image_bytes,
      .embedded_bytes = row->packed_bytes,
  };
  return write_sized(SIZED_TYPE(cubinet_kernel, embedded_bytes), &kernel, result);
}

static cubinet_status out_of_memory(const KernelRow *row) {
  return FAIL(CUBINET_OUT_OF_MEMORY, "no host memory to unpack %s", row->name);
}

static cubinet_status decompress(const KernelRow *row, void *buffer, const void *dictionary,
                                 size_t dictionary_bytes) {
  ZSTD_DCtx *context = ZSTD_createDCtx();
  if (context == NULL)
    return out_of_memory(row);
  const size_t size = ZSTD_decompress_usingDict(context, buffer, row->image_bytes, row->packed,
                                                row->packed_bytes, dictionary, dictionary_bytes);
  ZSTD_freeDCtx(context);
  if (size != row->image_bytes)
    return FAIL(CUBINET_BAD_IMAGE, "the embedded image of %s is damaged (%s); reinstall cubinet",
                row->name, ZSTD_isError(size) ? ZSTD_getErrorName(size) : "wrong size");
  return CUBINET_OK;
}

cubinet_status unpack_image(const KernelRow *row, void *buffer) {
  if (row->twin < 0)
    return decompress(row, buffer, NULL, 0);
  const KernelRow *twin = &kernel_table.rows[row->twin];
  void *dictionary = malloc(twin->image_bytes);
  if (dictionary == NULL)
    return out_of_memory(row);
  cubinet_status status = decompress(twin, dictionary, NULL, 0);
  if (status == CUBINET_OK)
    status = decompress(row, buffer, dictionary, twin->image_bytes);
  free(dictionary);
  return status;
}

cubinet_status cubinet_kernel_image(int32_t index, void *buffer, size_t buffer_bytes) {
  const KernelRow *row = NULL;
  TRY(row_at(index, &row));
  if (buffer == NULL)
    return FAIL(CUBINET_INVALID_ARGUMENT, "buffer is null");
  if (buffer_bytes < row->image_bytes)
    return FAIL(CUBINET_INVALID_ARGUMENT, "buffer_bytes is %zu, but %s takes %zu", buffer_bytes,
                row->name, row->image_bytes);
  return unpack_image(row, buffer);
}

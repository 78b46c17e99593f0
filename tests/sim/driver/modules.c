/* Loading and launching. The real image decides whether a module loads, and what it may be
 * launched with; what then runs is the same variant's source, compiled for the host. A module holds
 * one function, which shares its handle. */
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cubin/cubin.h"
#include "driver/state.h"

enum { DEFAULT_SHARED_LIMIT = 48 << 10, MOST_BLOCKS_YZ = 65535, MOST_CLUSTER_BLOCKS = 8 };

typedef struct Image {
  char name[KERNEL_NAME_SIZE];
  char variant[KERNEL_NAME_SIZE];
  int target;
  char suffix;
  bool is_ptx;
  CubinFacts facts; /* zero for PTX */
} Image;

typedef struct Module {
  Object object;
  Image image;
  unsigned shared_limit;
} Module;

static bool read_name(Bytes bytes, const char *marker, Image *image) {
  const char *name = memmem(bytes.data, bytes.size, marker, strlen(marker));
  if (name == NULL || sscanf(name + strlen(marker), "%79[a-z0-9_]", image->name) != 1)
    return false;
  char *ending = strrchr(memcpy(image->variant, image->name, sizeof image->name), '_');
  if (ending == NULL || strncmp(ending, "_sm", 3) != 0)
    return false;
  *ending = '\0';
  image->target = (int)strtol(ending + 3, &ending, 10);
  image->suffix = *ending;
  return true;
}

static bool read_image(const char *data, Image *image) {
  image->is_ptx = strncmp(data, ELFMAG, SELFMAG) != 0;
  if (image->is_ptx)
    return read_name((Bytes){(char *)data, strlen(data)}, ".entry ", image);
  Elf64_Ehdr header;
  memcpy(&header, data, sizeof header);
  const Bytes bytes = {(char *)data, header.e_shoff + (size_t)header.e_shnum * header.e_shentsize};
  return read_name(bytes, ".text.", image) && read_cubin(bytes, image->name, &image->facts);
}

/* Spelled out for each GPU, to be a check on the loader's rule and not a copy of it. */
static bool gpu_runs(int sm, const Image *image) {
  static const struct {
    int sm;
    const char *also;
  } gpus[] = {{86, " 80 "}, {89, " 80 86 "}, {103, " 100 100f "}, {121, " 120 120f "}};
  if (image->target == sm || (image->is_ptx && image->target < sm && image->suffix == '\0'))
    return true;
  char word[16];
  snprintf(word, sizeof word, " %d%.1s ", image->target, &image->suffix);
  for (size_t i = 0; i < sizeof gpus / sizeof *gpus; ++i)
    if (gpus[i].sm == sm && strstr(gpus[i].also, word) != NULL)
      return true;
  return false;
}

static void release_module(Object *object) {
  (void)object;
  --counts.live_modules;
}

DriverResult cuModuleLoadData(DriverModule *handle, const void *data) {
  BEGIN_CONTEXT_CALL();
  Image image = {0};
  REQUIRE(read_image(data, &image), INVALID_IMAGE);
  REQUIRE(image.facts.origin.compiler_version / 1000 <= driver_version() / 1000, INVALID_IMAGE);
  REQUIRE(gpu_runs(device_at(context->device)->sm, &image), NO_BINARY_FOR_GPU);
  Module *module = create_object(MODULE, sizeof *module, context, release_module);
  module->image = image;
  module->shared_limit = DEFAULT_SHARED_LIMIT;
  ++counts.module_loads;
  ++counts.live_modules;
  *handle = module->object.handle;
  return DRIVER_SUCCESS;
}

DriverResult cuModuleUnload(DriverModule handle) {
  BEGIN_CONTEXT_CALL();
  Object *module = find_object(MODULE, handle);
  REQUIRE(module != NULL && module->context == context, INVALID_HANDLE);
  destroy_object(module);
  return DRIVER_SUCCESS;
}

DriverResult cuModuleGetFunction(DriverFunction *function, DriverModule handle, const char *name) {
  BEGIN_CONTEXT_CALL();
  const Module *module = find_object(MODULE, handle);
  REQUIRE(module != NULL, INVALID_HANDLE);
  REQUIRE(strcmp(name, module->image.name) == 0, NOT_FOUND);
  *function = module->object.handle;
  return DRIVER_SUCCESS;
}

DriverResult cuFuncSetAttribute(DriverFunction function, unsigned attribute, int value) {
  BEGIN_CONTEXT_CALL();
  Module *module = find_object(MODULE, function);
  REQUIRE(module != NULL, INVALID_HANDLE);
  REQUIRE(attribute == DRIVER_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, NOT_SUPPORTED);
  REQUIRE(value >= 0 && value <= device_at(context->device)->shared_bytes, INVALID_VALUE);
  module->shared_limit = (unsigned)value;
  return DRIVER_SUCCESS;
}

static bool within_limits(const DriverLaunchConfig *config, const Module *module) {
  const unsigned *grid = config->grid;
  const unsigned most_threads =
      module->image.is_ptx ? 1024 : (unsigned)module->image.facts.traits.threads;
  return grid[0] >= 1 && grid[0] <= INT32_MAX && grid[1] >= 1 && grid[1] <= MOST_BLOCKS_YZ &&
         grid[2] >= 1 && grid[2] <= MOST_BLOCKS_YZ && config->block[0] >= 1 &&
         config->block[0] <= most_threads && config->shared_bytes <= module->shared_limit;
}

static DriverResult launch(const DriverLaunchConfig *config, DriverFunction function, void **params,
                           void **extra) {
  const Module *module = find_object(MODULE, function);
  REQUIRE(module != NULL, INVALID_HANDLE);
  REQUIRE(params != NULL && within_limits(config, module), INVALID_VALUE);
  REQUIRE(extra == NULL && config->block[1] == 1 && config->block[2] == 1, NOT_SUPPORTED);
  Grid grid = {.kernel = find_host_kernel(module->image.variant),
               .params = params[0],
               .blocks = {config->grid[0], config->grid[1], config->grid[2]},
               .threads = config->block[0],
               .shared_bytes = config->shared_bytes,
               .target = module->image.target,
               .copied_bytes = &counts.copied_bytes,
               .is_mapped = is_mapped};
  REQUIRE(grid.kernel != NULL, NOT_SUPPORTED);
  for (unsigned i = 0; i < config->attribute_count; ++i) {
    const int *value = config->attributes[i].value;
    REQUIRE(device_at(module->object.context->device)->sm >= 90, NOT_SUPPORTED);
    if (config->attributes[i].id == DRIVER_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      grid.starts_early = value[0] != 0;
      continue;
    }
    REQUIRE(config->attributes[i].id == DRIVER_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION &&
                value[0] == 1 && value[2] == 1,
            NOT_SUPPORTED);
    grid.cluster = (unsigned)value[1];
    REQUIRE(value[1] >= 1 && value[1] <= MOST_CLUSTER_BLOCKS && grid.blocks[1] % grid.cluster == 0,
            INVALID_VALUE);
  }
  return submit(config->stream, module->object.context, &grid);
}

DriverResult cuLaunchKernelEx(const DriverLaunchConfig *config, DriverFunction function,
                              void **params, void **extra) {
  BEGIN_CONTEXT_CALL();
  return launch(config, function, params, extra);
}

DriverResult cuLaunchKernel(DriverFunction function, unsigned grid_x, unsigned grid_y,
                            unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
                            unsigned shared_bytes, DriverStream stream, void **params,
                            void **extra) {
  BEGIN_CONTEXT_CALL();
  const DriverLaunchConfig config = {
      {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream, NULL, 0};
  return launch(&config, function, params, extra);
}

DriverResult cuOccupancyMaxPotentialClusterSize(int *blocks, DriverFunction function,
                                                const DriverLaunchConfig *config) {
  BEGIN_CONTEXT_CALL();
  const Module *module = find_object(MODULE, function);
  REQUIRE(module != NULL, INVALID_HANDLE);
  REQUIRE(within_limits(config, module), INVALID_VALUE);
  *blocks = MOST_CLUSTER_BLOCKS;
  return DRIVER_SUCCESS;
}

DriverResult cuTensorMapEncodeTiled(DriverTensorMap *map, unsigned type, uint32_t rank, void *data,
                                    const uint64_t *extents, const uint64_t *strides,
                                    const uint32_t *box, const uint32_t *steps, unsigned interleave,
                                    unsigned swizzle, unsigned promotion, unsigned fill) {
  BEGIN_CONTEXT_CALL();
  (void)promotion;
  REQUIRE((rank == 2 || (rank == 3 && box[2] == 1 && steps[2] == 1)) &&
              type <= DRIVER_TENSOR_MAP_DATA_TYPE_UINT16 && steps[0] == 1 && steps[1] == 1 &&
              interleave == DRIVER_TENSOR_MAP_INTERLEAVE_NONE &&
              swizzle == DRIVER_TENSOR_MAP_SWIZZLE_128B &&
              fill == DRIVER_TENSOR_MAP_FLOAT_OOB_FILL_NONE && box[0] << type == 128,
          NOT_SUPPORTED);
  REQUIRE((uintptr_t)map % 64 == 0 && data != NULL && (uintptr_t)data % 16 == 0 &&
              strides[0] % 16 == 0 && extents[0] > 0 && extents[1] > 0 && box[1] >= 1 &&
              box[1] <= 256 && (rank == 2 || (extents[2] > 0 && strides[1] % 16 == 0)),
          INVALID_VALUE);
  *(TiledMatrix *)map = (TiledMatrix){.data = data,
                                      .rows = (int64_t)extents[1],
                                      .row_bytes = (int64_t)extents[0] << type,
                                      .stride = (int64_t)strides[0],
                                      .element_bytes = 1U << type,
                                      .box_rows = box[1],
                                      .layers = rank == 3 ? (int64_t)extents[2] : 0,
                                      .layer_stride = rank == 3 ? (int64_t)strides[1] : 0};
  return DRIVER_SUCCESS;
}

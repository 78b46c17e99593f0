// TMA. A load's target holds NaN until a wait on its mbarrier, and a store reads its box only at
// its wait.
#include "ptx/sm90/tma.cuh"

#include "engine/state.hpp"

namespace sim {
namespace {

constexpr unsigned kChunkBytes = 16, kRowBytes = 128, kMostStores = 64; // of a cluster

Transfer stores[kMostStores];
unsigned store_count;

// Calls move(shared, global, bytes) for each 16 bytes of a box, of which `bytes` are in the matrix.
template <class Move>
void for_each_chunk(const Transfer &box, Move move) {
  const TiledMatrix &matrix = box.matrix;
  for (uint32_t at = 0; at < box.count; at += kChunkBytes) {
    const int64_t row = box.row + int64_t(at / kRowBytes);
    const int64_t byte = int64_t(box.column) * matrix.element_bytes + at % kRowBytes;
    const bool is_inside = row >= 0 && row < matrix.rows && byte >= 0 && byte < matrix.row_bytes;
    move(box.block->shared + swizzled(box.target + at),
         is_inside ? matrix.data + row * matrix.stride + byte : nullptr,
         is_inside ? size_t(std::min<int64_t>(matrix.row_bytes - byte, kChunkBytes)) : 0);
  }
}

Transfer describe_box(Block &block, uint32_t address, const void *map, int row, int column) {
  Transfer box = {
      .block = &block, .thread = running, .target = address, .row = row, .column = column};
  memcpy(&box.matrix, map, sizeof box.matrix);
  if (box.matrix.data == nullptr)
    fault("the tensor map was not encoded");
  if (box.matrix.layers != 0)
    fault("an instruction of two dimensions has a tensor map of three");
  box.count = box.matrix.box_rows * kRowBytes;
  if (address % kRowBytes != 0)
    fault("a box starts at %u, which is no multiple of %u", address, kRowBytes);
  shared_at(address + box.count - kChunkBytes, kChunkBytes);
  for_each_chunk(box, [](char *, const char *global, size_t bytes) {
    if (bytes != 0 && !grid->is_mapped(global, bytes))
      fault("a box reaches %p, outside every allocation", static_cast<const void *>(global));
  });
  return box;
}

void start_load(const Transfer &load, uint32_t barrier) {
  check_previous_kernel_awaited();
  for (uint32_t at = 0; at < load.count; at += kChunkBytes)
    note_tma_write(*load.block, load.target + at);
  memset(load.block->shared + load.target, kNanByte, load.count);
  complete_on(barrier, load, load.count);
}

void load_box(Block &block, uint32_t target, const void *map, int row, int column,
              uint32_t barrier) {
  Transfer load = describe_box(block, target, map, row, column);
  load.land = [](const Transfer &own) {
    for_each_chunk(own, [](char *shared, const char *global, size_t bytes) {
      std::fill(std::copy_n(global, bytes, shared), shared + kChunkBytes, 0);
    });
  };
  start_load(load, barrier);
}

} // namespace

void reset_stores() {
  store_count = 0;
}

void check_stores_awaited() {
  for (unsigned i = 0; i < store_count; ++i)
    if (stores[i].thread == running)
      fault("exits before its TMA stores have read their boxes");
}

} // namespace sim

namespace ptx {

using namespace sim;

void tma_load_1d(SharedAddress target, const void *source, u32 bytes, SharedAddress barrier,
                 u64 /*policy*/) {
  if (bytes == 0 || bytes % kChunkBytes != 0)
    fault("a bulk copy of %u bytes", bytes);
  shared_at(target + bytes - kChunkBytes, kChunkBytes);
  check_global(source, kChunkBytes);
  check_global(static_cast<const char *>(source) + bytes - kChunkBytes, kChunkBytes);
  const auto land = [](const Transfer &own) {
    memcpy(own.block->shared + own.target, own.matrix.data, own.count);
  };
  start_load({.land = land,
              .block = running->block,
              .target = target,
              .count = bytes,
              .matrix = {.data = static_cast<char *>(const_cast<void *>(source))}},
             barrier);
}

void tma_load_2d(SharedAddress target, const void *map, int row, int column, SharedAddress barrier,
                 u64 /*policy*/) {
  load_box(*running->block, target, map, row, column, barrier);
}

void tma_load_3d(SharedAddress target, const void *map, int layer, int row, int column,
                 SharedAddress barrier, u64 /*policy*/) {
  TiledMatrix matrix = *static_cast<const TiledMatrix *>(map);
  if (layer < 0 || layer >= matrix.layers)
    fault("layer %d is not in the tensor map", layer);
  matrix.data += layer * matrix.layer_stride;
  matrix.layers = 0;
  load_box(*running->block, target, &matrix, row, column, barrier);
}

void tma_load_2d_multicast(SharedAddress target, const void *map, int row, int column,
                           SharedAddress barrier) {
  for (unsigned rank = 0; rank < 2; ++rank)
    load_box(block_of_rank(rank), target, map, row, column, barrier);
}

void tma_store_2d(const void *map, int row, int column, SharedAddress source) {
  if (store_count == kMostStores)
    fault("more than %u TMA stores are in flight", kMostStores);
  const Transfer store = describe_box(*running->block, source, map, row, column);
  for (uint32_t at = 0; at < store.count; at += kChunkBytes)
    note_async_read(source + at);
  stores[store_count++] = store;
}

void tma_store_wait() {
  const auto finish = [](const Transfer &store) {
    if (store.thread == running)
      for_each_chunk(store, [](const char *shared, char *global, size_t bytes) {
        std::copy_n(shared, bytes, global);
      });
    return store.thread == running;
  };
  store_count = unsigned(std::remove_if(stores, stores + store_count, finish) - stores);
}

float4 ld_shared_cluster(SharedAddress address) {
  shared_at(address % kRankStride, sizeof(float4));
  return *reinterpret_cast<const float4 *>(block_of_rank(address / kRankStride).shared +
                                           address % kRankStride);
}

} // namespace ptx

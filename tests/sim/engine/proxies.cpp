// Looks for a missing fence between the generic proxy and the async one, which TMA and wgmma use.
//
// A kernel's plain loads and stores cannot be watched. So what TMA has loaded and wgmma has not
// read counts as read by every thread that waited for it, and of the generic writes only those of
// cp.async and stmatrix are seen.
#include "engine/state.hpp"
#include "ptx/sm90/barriers.cuh"

namespace sim {
namespace {

constexpr unsigned kChunkBytes = 16;

struct Chunk {
  uint64_t generic_write : 63;
  uint64_t is_read_generically : 1;
} chunks[kMostBlocks][(256 << 10) / kChunkBytes];

uint64_t now;

} // namespace

void reset_proxies(const Block &block) {
  std::fill_n(chunks[block.rank], grid->shared_bytes / kChunkBytes + 1, Chunk{});
}

void note_generic_write(const Block &block, uint32_t address) {
  chunks[block.rank][address / kChunkBytes] = {++now & INT64_MAX, false};
}

void note_async_read(uint32_t address) {
  Chunk &chunk = chunks[running->block->rank][address / kChunkBytes];
  if (chunk.generic_write > running->order.last_fence)
    fault("no fence.proxy.async between a write of shared memory at %u and an async read", address);
  chunk.is_read_generically = false;
}

void note_tma_write(const Block &block, uint32_t address) {
  Chunk &chunk = chunks[block.rank][address / kChunkBytes];
  if (chunk.is_read_generically ? running->order.has_unfenced_reads
                                : chunk.generic_write > running->order.last_fence)
    fault("no fence.proxy.async between a use of shared memory at %u and its refill by TMA",
          address);
  chunk = {0, true};
}

} // namespace sim

void ptx::fence_proxy_async() {
  sim::running->order = {++sim::now, false};
}

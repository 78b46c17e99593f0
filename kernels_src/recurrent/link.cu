// Chains the summaries of spans (see scan.cu), so that each border holds the true state of the
// request that crosses it: state = summary + previous state * transition, in fp32.
//
// A block has LINK_ROWS rows of one head, and a thread one column. Shared memory holds those rows
// at the previous border, transposed; barriers keep its readers apart from its writers.
#include "common/kernel.cuh"
#include "recurrent/chunks.cuh"

constexpr int kThreads = 256;

struct alignas(16) Column {
  float rows[LINK_ROWS];
};

KERNEL_TRAITS(.op = "linear_attention", .role = "link", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(LinearParams), .threads = kThreads,
              .shared_bytes = kThreads * sizeof(Column), .blocks_per_sm = 3,
              .is_dependent_launch = ptx::kHasDependentLaunch)

KERNEL_ENTRY(LinearParams, 80) {
  await_previous_kernel();
  Column *const previous = reinterpret_cast<Column *>(ptx::shared_memory());
  const int head = int(blockIdx.y), column = int(threadIdx.x);
  const i64 width = params.head_dim, first = width * blockIdx.x * LINK_ROWS + column;
  for (int span = 1; span < params.spans; ++span) {
    const int border = span * params.span_chunks;
    const ChunkedRequest request = request_near(params, border);
    if (!request.has_chunk(border) || request.first_chunk == border ||
        linear_slots(params.batch, request).is_skipped)
      continue;
    float *const state = border_before(params, span, head);
    Column own = {};
    if (column < width) {
#pragma unroll
      for (int row = 0; row < LINK_ROWS; ++row)
        own.rows[row] = ptx::load_fresh(state + first + row * width);
    }
    if (column < width && request.first_chunk < border - params.span_chunks) {
      const float *transition = state + params.head_dim_v * width + column;
#pragma unroll 4
      for (int from = 0; from < width; from += 8) {
        float factors[8];
#pragma unroll
        for (int i = 0; i < 8; ++i)
          factors[i] = ptx::load_fresh(transition + (from + i) * width);
#pragma unroll
        for (int i = 0; i < 8 * LINK_ROWS; ++i)
          own.rows[i % LINK_ROWS] = fmaf(previous[from + i / LINK_ROWS].rows[i % LINK_ROWS],
                                         factors[i / LINK_ROWS], own.rows[i % LINK_ROWS]);
      }
#pragma unroll
      for (int row = 0; row < LINK_ROWS; ++row)
        state[first + row * width] = own.rows[row];
    }
    ptx::sync_block();
    previous[column] = own;
    ptx::sync_block();
  }
}

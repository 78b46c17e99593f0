/* What probe.cu reads and writes. Valid as C11 and under NVRTC. */
#pragma once

enum { PROBE_THREADS = 64, PROBE_INPUTS = 16, PROBE_SHARED_BYTES = 32 * PROBE_THREADS };

/* X(wrapper, words of result, tolerance). With a tolerance the words are floats, and may differ by
 * that much of 1 + their size. */
/* clang-format off */
#define PROBED_WRAPPERS(X)                                                                         \
  X(pack_fp16, 1, 0) X(pack_bf16, 1, 0) X(subtract_fp16_pairs, 1, 0) X(e4m3_pair_to_fp16, 1, 0)    \
  X(prmt, 1, 0) X(exp2, 1, 1e-6) X(log2, 1, 1e-6) X(reciprocal, 1, 1e-6)                  \
  X(ballot, 1, 0) X(shuffle, 1, 0) X(shuffle_xor, 1, 0) X(movmatrix, 1, 0)                  \
  X(mma_fp16, 4, 1e-5) X(mma_bf16, 4, 1e-5) X(load_constant, 1, 0) X(load_fresh, 1, 0)             \
  X(cp_async, 4, 0) X(load_now, 1, 0) X(sync_warp, 1, 0) X(sync_block, 1, 0)                     \
  X(unpack_fp16, 2, 0) X(multiply_add_fp16_pairs, 1, 0) X(mask_and_flip, 1, 0)                     \
  X(reciprocal_root, 1, 1e-6) X(sine, 1, 1e-6) X(cosine, 1, 1e-6) X(cp_async_word, 1, 0)         \
  X(atom_add_one, 2, 0) X(ldmatrix, 4, 0) X(ldmatrix_trans, 4, 0) X(pack_e4m3, 1, 0) \
  X(mma_s8, 4, 0)                                                                                  \
  X(multiply_add_bf16_pairs, 1, 0) X(repeat_half, 2, 0) X(mma_e4m3, 4, 1e-3) X(load_once, 1, 0)    \
  X(load_ahead, 1, 0) X(max_or_nan, 1, 0) X(match_any, 1, 0) X(sync_block_or, 1, 0)            \
  X(red_add_one, 1, 0) X(atom_shared_add_one, 1, 0)
/* clang-format on */

#define PROBE_MEMBER(wrapper, words, tolerance) unsigned wrapper[words];

/* One thread's results. */
typedef struct ProbeResults {
  PROBED_WRAPPERS(PROBE_MEMBER)
} ProbeResults;

typedef struct ProbeParams {
  const unsigned *inputs; /* PROBE_INPUTS random words for each thread */
  ProbeResults *results;
} ProbeParams;

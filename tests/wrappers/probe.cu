// Calls every wrapper of kernels_src/ptx on random operands. It is compiled for the GPU and for the
// host, and the two must agree.
#include "../tests/wrappers/probe.h"
#include "common/kernel.cuh"
#include "ptx/arithmetic.cuh"
#include "ptx/integer_mma.cuh"
#include "ptx/launch.cuh"
#include "ptx/matrix.cuh"
#include "ptx/memory.cuh"
#include "ptx/streaming.cuh"
#include "ptx/threads.cuh"
#include "ptx/tickets.cuh"

namespace {

// Random digits and sign, with one of `exponents` exponents from `lowest` on.
DEVICE float random_float(u32 bits, int lowest, u32 exponents) {
  return __uint_as_float((bits & 0x807fffff) | (u32(127 + lowest) + (bits >> 23) % exponents)
                                                   << 23);
}

DEVICE void probe_arithmetic(const u32 *in, ProbeResults &out) {
  // The second operands have few digits, so that many lie halfway between two results.
  out.pack_fp16[0] =
      ptx::pack_fp16(random_float(in[0], -30, 48), random_float(in[1] & ~0xfffU, -30, 48));
  out.pack_bf16[0] = ptx::pack_bf16(__uint_as_float(in[0]), __uint_as_float(in[1] & ~0x7fffU));
  out.subtract_fp16_pairs[0] = ptx::subtract_fp16_pairs(in[0], in[1]);
  out.e4m3_pair_to_fp16[0] = ptx::has_e4m3_conversion() ? ptx::e4m3_pair_to_fp16<0>(in[0]) ^
                                                              ptx::e4m3_pair_to_fp16<1>(in[1])
                                                        : 0;
  out.pack_e4m3[0] =
      ptx::has_e4m3_conversion()
          ? ptx::pack_e4m3(random_float(in[0], -12, 24), random_float(in[1] & ~0x7ffffU, -12, 24))
          : 0;
  out.prmt[0] = ptx::prmt(in[0], in[1], in[2] & 0xffff);
  out.max_or_nan[0] =
      __float_as_uint(ptx::max_or_nan(__uint_as_float(in[0]), __uint_as_float(in[1])));
  const u32 finite = in[0] & 0xfbfffbff;
  out.unpack_fp16[0] = __float_as_uint(ptx::unpack_fp16<0>(finite));
  out.unpack_fp16[1] = __float_as_uint(ptx::unpack_fp16<1>(finite));
  const auto near_one = [&](int i) { return (in[i] & 0x83ff83ff) | 0x3c003c00; };
  out.multiply_add_fp16_pairs[0] =
      ptx::multiply_add_fp16_pairs(near_one(0), near_one(1), near_one(2));
  const auto small = [&](int i) { return (in[i] & 0x807f807f) | 0x3f803f80; };
  out.multiply_add_bf16_pairs[0] = ptx::multiply_add_bf16_pairs(small(0), small(1), small(2));
  out.repeat_half[0] = ptx::repeat_half<0>(in[0]);
  out.repeat_half[1] = ptx::repeat_half<1>(in[0]);
  out.mask_and_flip[0] = ptx::mask_and_flip(in[0], in[1], in[2]);
  out.reciprocal_root[0] = __float_as_uint(ptx::reciprocal_root(random_float(in[0] >> 1, -40, 80)));
  const float angle = float(int(in[0])) * (3.14159f * 0x1p-31f);
  out.sine[0] = __float_as_uint(ptx::sine(angle));
  out.cosine[0] = __float_as_uint(ptx::cosine(angle));
  out.exp2[0] = __float_as_uint(ptx::exp2(random_float(in[0], -4, 13)));
  out.log2[0] = __float_as_uint(ptx::log2(random_float(in[0] >> 1, -127, 250)));
  out.reciprocal[0] = __float_as_uint(ptx::reciprocal(random_float(in[0], -127, 160)));
}

template <auto kProduct>
DEVICE void probe_product(const u32 *in, u32 mask, u32 bits, u32 (&out)[4]) {
  u32 a[4], b[2];
  float c[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    a[i] = (in[i] & mask) | bits;
    b[i % 2] = (in[4 + i % 2] & mask) | bits;
    c[i] = random_float(in[6 + i], -2, 4);
  }
  kProduct(c, a, b);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    out[i] = __float_as_uint(c[i]);
}

DEVICE void probe_warp(const u32 *in, ProbeResults &out) {
  out.ballot[0] = ptx::ballot((in[0] & 1) != 0);
  out.match_any[0] = ptx::match_any(in[0] % 7 * 0x10001);
  out.sync_block_or[0] = u32(ptx::sync_block_or(in[0] % 100 == 0));
  out.shuffle[0] = ptx::shuffle(in[0], int(in[1]));
  out.shuffle_xor[0] = ptx::shuffle_xor(in[0], int(blockIdx.x % kWarpLanes));
  out.movmatrix[0] = ptx::movmatrix(in[0]);
  probe_product<ptx::mma_fp16>(in, 0xbfffbfff, 0, out.mma_fp16);
  probe_product<ptx::mma_bf16>(in, 0x81ff81ff, 0x3e003e00, out.mma_bf16);
  u32 sums[4] = {in[6], in[7], in[8], in[9]};
  ptx::mma_s8(sums, {in[0], in[1], in[2], in[3]}, {in[4], in[5]});
#pragma unroll
  for (int i = 0; i < 4; ++i)
    out.mma_s8[i] = sums[i];
  const bool has_e4m3 = ptx::has_e4m3_conversion();
  for (u32 &word : out.mma_e4m3)
    word = 0;
  if (has_e4m3)
    probe_product<ptx::mma_e4m3>(in, 0xb7b7b7b7, 0, out.mma_e4m3);
}

DEVICE void probe_memory(const u32 *in, ProbeResults &out) {
  out.load_constant[0] = ptx::load_constant(in + 3);
  out.load_now[0] = ptx::load_now(reinterpret_cast<const int *>(in + 4));
  uint4 chunk = {};
  ptx::load_once(chunk, in, in[0] % 4 != 0);
  out.load_once[0] = chunk.y;
  ptx::load_ahead(chunk, in + 4, in[1] % 4 != 0);
  ptx::load_ahead(chunk.x, in + 2, in[2] % 4 != 0);
  ptx::load_ahead(chunk.w, reinterpret_cast<const u16 *>(in) + 1, in[3] % 4 != 0);
  out.load_ahead[0] = chunk.x ^ chunk.z ^ chunk.w;
  out.load_fresh[0] = ptx::load_fresh(in + 5);

  const u32 thread = threadIdx.x;
  auto *rows = reinterpret_cast<u32 *>(ptx::shared_memory());
  u32 *words = rows + u64{4} * PROBE_THREADS, *own_row = rows + u64{4} * thread;
  ptx::cp_async(ptx::shared_address(own_row), u64(in + 8), in[0] % 8 != 0,
                ptx::evict_first_policy());
  ptx::cp_async_commit();
  ptx::cp_async_commit();
  ptx::cp_async_wait<1>();
#pragma unroll
  for (int i = 0; i < 4; ++i)
    out.cp_async[i] = own_row[i];
  ptx::cp_async_word(ptx::shared_address(&words[thread]), u64(in + 9), in[1] % 8 != 0);
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  out.cp_async_word[0] = words[thread];
  out.atom_add_one[1] = in[2] >> 1;
  out.atom_add_one[0] = u32(ptx::atom_add_one(reinterpret_cast<int *>(&out.atom_add_one[1])));
  words[thread] = in[7];
  ptx::sync_warp();
  out.sync_warp[0] = words[thread ^ 31];
  ptx::sync_block();
  out.sync_block[0] = words[thread ^ 63];
  ptx::sync_block();
  ptx::red_add_one(ptx::shared_address(&words[in[3] % 5]));
  ptx::sync_block();
  out.red_add_one[0] = words[thread];
  const u32 ticket = u32(ptx::atom_shared_add_one(ptx::shared_address(&words[thread])));
  ptx::sync_warp();
  out.atom_shared_add_one[0] = ticket * 3 + words[thread];

  const SharedAddress row = ptx::shared_address(rows) + in[1] % PROBE_THREADS * 16;
  ptx::ldmatrix(out.ldmatrix, row);
  ptx::ldmatrix_trans(out.ldmatrix_trans, row);
}

} // namespace

KERNEL_TRAITS(.op = "test", .role = "probe", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(ProbeParams), .threads = PROBE_THREADS,
              .shared_bytes = PROBE_SHARED_BYTES, .blocks_per_sm = 1)

KERNEL_ENTRY(ProbeParams, 64) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const u64 thread = blockIdx.x * PROBE_THREADS + threadIdx.x;
  const u32 *in = params.inputs + thread * PROBE_INPUTS;
  probe_arithmetic(in, params.results[thread]);
  probe_warp(in, params.results[thread]);
  probe_memory(in, params.results[thread]);
}

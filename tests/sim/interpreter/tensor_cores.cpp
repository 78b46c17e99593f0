// Hands the tensor cores' instructions to the engine, through the wrappers that the kernels use
// too.
#include "interpreter/program.hpp"
#include "ptx/sm100/tcgen05.cuh"
#include "ptx/sm120/block_mma.cuh"

namespace {

void multiply_in_registers(const Step &step) {
  if (step.instruction.name != "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_"
                               "vec::4X.f32.e2m1.e2m1.f32.ue4m3" ||
      (step.in(15) | step.in(16) | step.in(18) | step.in(19)) != 0)
    step.refuse();
  float c[4];
  for (size_t i = 0; i < 4; ++i)
    c[i] = __builtin_bit_cast(float, step.word(10 + i));
  ptx::mma_nvfp4(c, {step.word(4), step.word(5), step.word(6), step.word(7)},
                 {step.word(8), step.word(9)}, step.word(14), step.word(17));
  for (size_t i = 0; i < 4; ++i)
    step.out(i) = __builtin_bit_cast(u32, c[i]);
}

void move_columns(const Step &step) {
  const size_t count = step.count() - 1;
  for (size_t i = 0; i < count; ++i)
    if (step.instruction.is("tcgen05.ld"))
      sim::start_tensor_load(&step.out(i), step.word(count) + u32(i));
    else
      sim::start_tensor_store(step.word(0) + u32(i), step.word(i + 1));
}

} // namespace

void execute_on_tensor_cores(const Step &step) {
  const Instruction &own = step.instruction;
  if (own.is("mma."))
    multiply_in_registers(step);
  else if (own.is("tcgen05.alloc.cta_group::1"))
    ptx::tcgen05_alloc(step.word(0), step.word(1));
  else if (own.is("tcgen05.relinquish_alloc_permit.cta_group::1"))
    ptx::tcgen05_relinquish();
  else if (own.is("tcgen05.dealloc.cta_group::1"))
    ptx::tcgen05_dealloc(step.word(0), step.word(1));
  else if (own.name == "tcgen05.mma.cta_group::1.kind::f16")
    ptx::tcgen05_mma_16_bits(step.word(0), step.in(1), step.in(2), step.word(3), step.in(4) != 0);
  else if (own.name == "tcgen05.mma.cta_group::1.kind::f8f6f4")
    ptx::tcgen05_mma_8_bits(step.word(0), step.in(1), step.in(2), step.word(3), step.in(4) != 0);
  else if (own.name == "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.scale_vec::4X")
    ptx::tcgen05_mma_nvfp4(step.word(0), step.in(1), step.in(2), step.word(3), step.word(4),
                           step.word(5), step.in(6) != 0);
  else if (own.name == "tcgen05.cp.cta_group::1.warpx4.32x128b")
    ptx::tcgen05_cp(step.word(0), step.in(1));
  else if (own.is("tcgen05.commit.cta_group::1.mbarrier::arrive::one"))
    ptx::tcgen05_commit(step.word(0));
  else if (own.is("tcgen05.ld.sync.aligned.32x32b") || own.is("tcgen05.st.sync.aligned.32x32b"))
    move_columns(step);
  else if (own.is("tcgen05.wait::ld"))
    sim::await_tensor_loads();
  else if (own.is("tcgen05.wait::st"))
    sim::await_tensor_stores();
  else
    step.refuse();
}

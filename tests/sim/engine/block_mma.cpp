// The block-scaled mma.sync of sm_120, with both selectors of the scales at 0.
#include "ptx/sm120/block_mma.cuh"

#include "engine/blackwell.hpp"
#include "engine/tensor_core.hpp"

namespace sim {
namespace {

struct Operands {
  float *c;
  const u32 *a, *b;
  u32 a_scales, b_scales;
};

void multiply(void *const (&operands)[kLanes]) {
  const auto lane = [&](unsigned number) {
    return *static_cast<const Operands *>(operands[number]);
  };
  float a[16][64], b[64][8], products[16][8];
  for (unsigned quad = 0; quad < 8; ++quad) {
    u32 rows[3][8]; // two of a, and a column of b
    for (unsigned word = 0; word < 8; ++word) {
      const Operands holder = lane(4 * quad + word % 4);
      rows[0][word] = holder.a[word < 4 ? 0 : 2];
      rows[1][word] = holder.a[word < 4 ? 1 : 3];
      rows[2][word] = holder.b[word / 4];
    }
    for (unsigned k = 0; k < 64; ++k) {
      a[quad][k] = nvfp4_value(rows[0], k, lane(4 * quad).a_scales);
      a[quad + 8][k] = nvfp4_value(rows[1], k, lane(4 * quad + 1).a_scales);
      b[k][quad] = nvfp4_value(rows[2], k, lane(4 * quad).b_scales);
    }
  }
  multiply_tiles(products, a, b);
  for (unsigned number = 0; number < kLanes; ++number)
    accumulate(lane(number).c, products, number, true);
}

} // namespace
} // namespace sim

void ptx::mma_nvfp4(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2], u32 a_scales,
                    u32 b_scales) {
  if (sim::grid->target / 10 != 12)
    sim::fault("only sm_120 and sm_121 have the block-scaled mma.sync");
  sim::note_form("mma.sync.kind::mxf4nvf4");
  sim::Operands own = {c, a, b, a_scales, b_scales};
  sim::meet_warp(sim::multiply, &own);
}

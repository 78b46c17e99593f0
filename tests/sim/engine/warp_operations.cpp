// The instructions that a warp's lanes execute together.
#include "engine/state.hpp"
#include "engine/tensor_core.hpp"
#include "ptx/matrix.cuh"
#include "ptx/sm90/wgmma.cuh"
#include "ptx/threads.cuh"

namespace {

using sim::kLanes;

// The operands of all lanes, each on its own fiber's stack.
template <class Operands>
struct Lanes {
  void *const (&operands)[kLanes];
  Operands &operator[](unsigned lane) const { return *static_cast<Operands *>(operands[lane]); }
};

// Runs Operands::execute once all lanes are here, and returns this lane's operands afterwards.
template <class Operands>
Operands together(Operands own) {
  sim::meet_warp([](void *const(&all)[kLanes]) { Operands::execute(Lanes<Operands>{all}); }, &own);
  return own;
}

struct Sync {
  sim::ProxyOrder *order;

  static void execute(Lanes<Sync> lanes) {
    for (unsigned lane = 1; lane < kLanes; ++lane)
      lanes[0].order->acquire(*lanes[lane].order);
    for (unsigned lane = 1; lane < kLanes; ++lane)
      *lanes[lane].order = *lanes[0].order;
  }
};

struct Ballot {
  bool vote;
  u32 votes;

  static void execute(Lanes<Ballot> lanes) {
    u32 all = 0;
    for (unsigned lane = 0; lane < kLanes; ++lane)
      all |= u32(lanes[lane].vote) << lane;
    for (unsigned lane = 0; lane < kLanes; ++lane)
      lanes[lane].votes = all;
  }
};

struct Match {
  u32 value, same;

  static void execute(Lanes<Match> lanes) {
    for (unsigned i = 0; i < kLanes * kLanes; ++i)
      lanes[i / kLanes].same |= u32(lanes[i / kLanes].value == lanes[i % kLanes].value)
                                << i % kLanes;
  }
};

struct Shuffle {
  u32 value, source, result;

  static void execute(Lanes<Shuffle> lanes) {
    for (unsigned lane = 0; lane < kLanes; ++lane)
      lanes[lane].result = lanes[lanes[lane].source % kLanes].value;
  }
};

// Its bytes are also the 32 lanes' registers, in order.
struct Matrix {
  u16 rows[8][8];

  void set_pair(size_t lane, u32 pair) { memcpy(&rows[lane / 4][lane % 4 * 2], &pair, 4); }

  u32 pair(unsigned lane, bool transposed) const {
    const unsigned row = lane / 4, column = lane % 4 * 2;
    return transposed ? rows[column][row] | u32(rows[column + 1][row]) << 16
                      : rows[row][column] | u32(rows[row][column + 1]) << 16;
  }
};

template <bool kTransposed>
struct LoadMatrices {
  SharedAddress row;
  u32 *result;

  static void execute(Lanes<LoadMatrices> lanes) {
    for (unsigned index = 0; index < 4; ++index) {
      Matrix matrix;
      for (unsigned i = 0; i < 8; ++i)
        memcpy(matrix.rows[i], sim::shared_at(lanes[8 * index + i].row, 16), 16);
      for (unsigned lane = 0; lane < kLanes; ++lane)
        lanes[lane].result[index] = matrix.pair(lane, kTransposed);
    }
  }
};

struct StoreMatrices {
  SharedAddress row;
  const u32 *pairs;

  static void execute(Lanes<StoreMatrices> lanes) {
    for (unsigned index = 0; index < 4; ++index) {
      Matrix matrix;
      for (unsigned lane = 0; lane < kLanes; ++lane)
        matrix.set_pair(lane, lanes[lane].pairs[index]);
      for (unsigned i = 0; i < 8; ++i) {
        memcpy(sim::shared_at(lanes[8 * index + i].row, 16), matrix.rows[i], 16);
        sim::note_generic_write(*sim::running->block, lanes[8 * index + i].row);
      }
    }
  }
};

struct Transpose {
  u32 pair;

  static void execute(Lanes<Transpose> lanes) {
    Matrix matrix;
    for (unsigned lane = 0; lane < kLanes; ++lane)
      matrix.set_pair(lane, lanes[lane].pair);
    for (unsigned lane = 0; lane < kLanes; ++lane)
      lanes[lane].pair = matrix.pair(lane, true);
  }
};

template <float (*kValue)(u16)>
struct Multiply {
  float *c;
  const u32 *a, *b;

  static void execute(Lanes<Multiply> lanes) {
    // The four quarters of a, then the two halves of b.
    Matrix codes[6];
    for (unsigned lane = 0; lane < kLanes; ++lane)
      for (unsigned i = 0; i < 6; ++i)
        codes[i].set_pair(lane, i < 4 ? lanes[lane].a[i] : lanes[lane].b[i - 4]);
    float values[6][8][8], left[16][16], right[16][8], products[16][8];
    for (unsigned i = 0; i < 6; ++i)
      for (unsigned row = 0; row < 8; ++row)
        for (unsigned column = 0; column < 8; ++column)
          values[i][row][column] = kValue(codes[i].rows[row][column]);
    for (unsigned k = 0; k < 16; ++k)
      for (unsigned column = 0; column < 8; ++column)
        right[k][column] = values[4 + k / 8][column][k % 8];
    for (size_t i = 0; i < 32; ++i)
      memcpy(&left[i % 16][i / 16 * 8], values[i / 8][i % 8], sizeof values[0][0]);
    sim::multiply_tiles(products, left, right);
    for (unsigned lane = 0; lane < kLanes; ++lane)
      sim::accumulate(lanes[lane].c, products, lane, true);
  }
};

} // namespace

namespace ptx {

void sync_warp() {
  together(Sync{&sim::running->order});
}

u32 ballot(bool vote) {
  return together(Ballot{vote, 0}).votes;
}

u32 match_any(u32 value) {
  return together(Match{value, 0}).same;
}

u32 shuffle(u32 value, int source) {
  return together(Shuffle{value, u32(source), 0}).result;
}

void ldmatrix(u32 (&m)[4], SharedAddress row) {
  together(LoadMatrices<false>{row, m});
}

void ldmatrix_trans(u32 (&m)[4], SharedAddress row) {
  together(LoadMatrices<true>{row, m});
}

void stmatrix(SharedAddress row, const u32 (&m)[4]) {
  together(StoreMatrices{row, m});
}

u32 movmatrix(u32 matrix) {
  return together(Transpose{matrix}).pair;
}

void mma_fp16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  together(Multiply<sim::fp16_value>{c, a, b});
}

void mma_bf16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  together(Multiply<sim::bf16_value>{c, a, b});
}

} // namespace ptx

// Runs of adjacent numbers whose type, fp32, fp16 or bf16, is known only at run time, and the tiles
// of a state that a thread holds in such runs.
#pragma once

#include "common/formats.cuh"
#include "common/warp.cuh"
#include "ptx/streaming.cuh"
#include "recurrent/params.h"

template <int kWords>
struct alignas(kWords < 4 ? 4 * kWords : 16) Words {
  u32 of[kWords];
};

template <class Format, int kRun>
DEVICE void unpack_run(float (&values)[kRun], const Words<kRun / 2> &pairs) {
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    values[i] = i % 2 == 0 ? Format::first(pairs.of[i / 2]) : Format::second(pairs.of[i / 2]);
}

// A run's bits. Runs are fetched first and upcast later, so that their loads overlap.
template <int kRun>
struct Run {
  Words<kRun> bits = {};

  DEVICE void fetch(const void *array, int dtype, i64 index) {
    if (dtype == CUBINET_FP32) {
      bits = *reinterpret_cast<const Words<kRun> *>(static_cast<const float *>(array) + index);
      return;
    }
    const auto pairs =
        *reinterpret_cast<const Words<kRun / 2> *>(static_cast<const u16 *>(array) + index);
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i)
      bits.of[i] = pairs.of[i];
  }

  DEVICE void upcast(float (&values)[kRun], int dtype) const {
    Words<kRun / 2> pairs;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      pairs.of[i / 2] = bits.of[i / 2];
      values[i] = __uint_as_float(bits.of[i]);
    }
    if (dtype == CUBINET_FP16)
      unpack_run<format::fp16>(values, pairs);
    else if (dtype == CUBINET_BF16)
      unpack_run<format::bf16>(values, pairs);
  }
};

// One number's bits. It is read as two halves, which takes no branch. A null array has zeros.
struct Number {
  u32 low = 0, high = 0;

  DEVICE void fetch(const void *array, int dtype, int index) {
    const bool is_wide = dtype == CUBINET_FP32;
    const u16 *halves = static_cast<const u16 *>(array) + (i64(index) << int(is_wide));
    ptx::load_ahead(low, halves, array != nullptr && is_wide);
    ptx::load_ahead(high, halves + int(is_wide), array != nullptr);
  }

  DEVICE float upcast(int dtype) const {
    return dtype == CUBINET_FP16 ? format::fp16::first(high) : __uint_as_float(high << 16 | low);
  }
};

// Makes the choice once, for a function that gets the type as a constant.
template <class Function>
DEVICE void with_dtype(int dtype, Function function) {
  if (dtype == CUBINET_FP32)
    function(CUBINET_FP32);
  else if (dtype == CUBINET_FP16)
    function(CUBINET_FP16);
  else
    function(CUBINET_BF16);
}

DEVICE u32 pack_as(int dtype, float first, float second) {
  return dtype == CUBINET_FP16 ? format::fp16::pack(first, second)
                               : format::bf16::pack(first, second);
}

template <int kRun>
DEVICE void store_run(char *array, int dtype, i64 index, const float (&values)[kRun]) {
  if (dtype == CUBINET_FP32) {
    Words<kRun> bits;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      bits.of[i] = __float_as_uint(values[i]);
    *reinterpret_cast<Words<kRun> *>(array + 4 * index) = bits;
    return;
  }
  Words<kRun / 2> pairs;
#pragma unroll
  for (int i = 0; i < kRun; i += 2)
    pairs.of[i / 2] = pack_as(dtype, values[i], values[i + 1]);
  *reinterpret_cast<Words<kRun / 2> *>(array + 2 * index) = pairs;
}

// Quad i gets the sum of item i over all quads. In each round, lanes trade half of what they have.
DEVICE float sum_over_quads(float (&items)[8]) {
#pragma unroll
  for (int half = 4; half > 0; half /= 2) {
    const bool is_upper = (quad_index() & half) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (i < half)
        items[i] = (is_upper ? items[i + half] : items[i]) +
                   from_partner(is_upper ? items[i] : items[i + half], 4 * half);
  }
  return items[0];
}

// A thread's part of a state: kRows rows, kRowStep apart, each with kRuns runs, kRunStep apart.
// What lies beyond the state's rows or columns is zero.
template <int kRows, int kRowStep, int kRuns, int kRunStep, int kRun>
struct StateTile {
  float values[kRows][kRuns][kRun];

  struct Place {
    int row, column; // the first
    int rows, columns;
  };

  template <class Function>
  DEVICE void for_runs(Place place, const StateLayout &layout, Function function) {
    i64 first = place.row * layout.row_stride + place.column * layout.column_stride;
#pragma unroll
    for (int r = 0; r < kRows; ++r, first += kRowStep * layout.row_stride) {
      const int columns = r * kRowStep < place.rows - place.row ? place.columns - place.column : 0;
      i64 index = first;
#pragma unroll
      for (int c = 0; c < kRuns; ++c, index += kRunStep * layout.column_stride)
        if (c * kRunStep < columns)
          function(r, c, index);
    }
  }

  DEVICE void fill(float value) {
#pragma unroll
    for (int i = 0; i < kRows * kRuns * kRun; ++i)
      values[i / (kRuns * kRun)][i / kRun % kRuns][i % kRun] = value;
  }

  // A null state has `absent` everywhere.
  DEVICE void load(const char *state, const StateLayout &layout, Place place, float absent = 0) {
    fill(state != nullptr ? 0 : absent);
    if (state != nullptr && layout.has_vectors)
      with_dtype(layout.dtype, [&](int dtype) INLINED {
        Run<kRun> runs[kRows][kRuns];
        for_runs(place, {layout.row_stride, 1},
                 [&](int r, int c, i64 index) { runs[r][c].fetch(state, dtype, index); });
#pragma unroll
        for (int i = 0; i < kRows * kRuns; ++i)
          runs[i / kRuns][i % kRuns].upcast(values[i / kRuns][i % kRuns], dtype);
      });
    else if (state != nullptr)
      with_dtype(layout.dtype, [&](int dtype) INLINED {
        for_runs(place, layout, [&](int r, int c, i64 index) {
#pragma unroll
          for (int i = 0; i < kRun; ++i, index += layout.column_stride)
            values[r][c][i] = load_float(state, dtype, index);
        });
      });
  }

  DEVICE void store(char *state, const StateLayout &layout, Place place) {
    with_dtype(layout.dtype, [&](int dtype) INLINED {
      if (layout.has_vectors)
        for_runs(place, {layout.row_stride, 1},
                 [&](int r, int c, i64 index) { store_run(state, dtype, index, values[r][c]); });
      else
        for_runs(place, layout, [&](int r, int c, i64 index) {
#pragma unroll
          for (int i = 0; i < kRun; ++i, index += layout.column_stride)
            if (dtype == CUBINET_FP32)
              reinterpret_cast<float *>(state)[index] = values[r][c][i];
            else
              reinterpret_cast<u16 *>(state)[index] = u16(pack_as(dtype, values[r][c][i], 0));
        });
    });
  }
};

// What turning fp32 rows into a GEMM's stages takes, in either precision.
#pragma once
#include "matmul.h"

constexpr int kStageSteps = 4, kStageQuads = kStageSteps * 32;

// The stages of the 16 rows that include this one.
template <class Word>
LS_DEVICE Word* stages_of(Word* operand, int row, int stages) {
  return operand + u64(row / LS_TILE_ROWS) * stages * (4 * kStageQuads);
}

// A thread's part in a workgroup that converts four rows. Each 8 lanes of a wave have one unit of one row, as eighths
// of 8 values. Neighbouring rows are neighbours in a stage, so a wave writes whole sectors of 64 bytes.
struct RowSweep {
  static constexpr int kWaves = LS_CONVERT_THREADS / 32;
  static_assert(LS_CONVERT_ROWS == 4);
  // A row's first kHeld * 2,048 values stay in registers between the two sweeps. Any others are read again.
#ifdef __CUDACC__
  static constexpr int kHeld = 2;  // a thread of so large a workgroup has only 64
#else
  static constexpr int kHeld = 9;
#endif

  const matmul_inputs& inputs;
  int row, own_eighth;
  bool writes_scale;
  const float* x;  // the last live row stands in for any after it

  LS_DEVICE RowSweep(const matmul_inputs& inputs, int rows)
      : inputs(inputs),
        row(group_y() * inputs.segment_rows + group_x() * LS_CONVERT_ROWS + lane_id() / 8),
        own_eighth(lane_id() % 8),
        writes_scale(row < end_of(rows) && wave_id() == 0 && own_eighth == 0),
        x(inputs.x + u64(lesser(row, end_of(rows) - 1)) * inputs.width) {}

  // The first sweep, which gives the row's sum of squares. It calls see(transform(values)) for the thread's share of
  // that many units, weighted by the norm. Past the row's end, the values are zeros.
  template <class Transform, class See>
  LS_DEVICE float measure(int units, Transform transform, See see) {
    float squares = 0;
    const auto take = [&](Floats8 values, int unit) {
      LS_UNROLL for (int i = 0; i < 8; i++) squares = multiply_add(values[i], values[i], squares);
      see(values = transform(weighted(values, unit)));
      return values;
    };
    LS_UNROLL for (int turn = 0; turn < kHeld; turn++) held[turn] = read(unit_of(turn));
    keep_order();
    LS_UNROLL for (int turn = 0; turn < kHeld; turn++) {
      if (unit_of(turn) < units) held[turn] = take(held[turn], unit_of(turn));
    }
    LS_ROLLED for (int unit = unit_of(kHeld); unit < units; unit += kWaves) take(read(unit), unit);
    return fold_row(squares, [](float a, float b) { return a + b; });
  }

  // The second, which calls store(values, unit) with what the first saw.
  template <class Transform, class Store>
  LS_DEVICE void write(int units, Transform transform, Store store) const {
    LS_UNROLL for (int turn = 0; turn < kHeld; turn++) {
      if (unit_of(turn) < units) store(held[turn], unit_of(turn));
    }
    LS_ROLLED for (int unit = unit_of(kHeld); unit < units; unit += kWaves) {
      store(transform(weighted(read(unit), unit)), unit);
    }
  }

  // Over the threads of this row, in a fixed order.
  template <class Combine>
  LS_DEVICE float fold_row(float value, Combine combine) const {
    LS_SHARED float partial[LS_CONVERT_ROWS * kWaves];
    float* const own = partial + lane_id() / 8 * kWaves;
    value = fold<8>(value, combine);
    if (own_eighth == 0) own[wave_id()] = value;
    barrier();
    value = own[own_eighth];
    LS_UNROLL for (int first = 8; first < kWaves; first += 8) value = combine(value, own[first + own_eighth]);
    barrier();
    return fold<8>(value, combine);
  }

 private:
  LS_DEVICE int end_of(int rows) const { return group_y() * inputs.segment_rows + rows; }
  static LS_DEVICE int unit_of(int turn) { return turn * kWaves + wave_id(); }
  LS_DEVICE int column_of(int unit) const { return formats::kUnitValues * unit + 8 * own_eighth; }

  LS_DEVICE Floats8 read(int unit) const {
    Floats8 values{};
    if (column_of(unit) < inputs.width) {
      LS_UNROLL for (int i = 0; i < 8; i++) values[i] = x[column_of(unit) + i];
    }
    return values;
  }

  LS_DEVICE Floats8 weighted(Floats8 values, int unit) const {
    if (inputs.norm.weight && column_of(unit) < inputs.width) {
      LS_UNROLL for (int i = 0; i < 8; i++) values[i] *= inputs.norm.weight[column_of(unit) + i];
    }
    return values;
  }

  Floats8 held[kHeld];
};

// GEMV, the matmul of decode passes of up to 16 rows, and of experts. It is bound by memory bandwidth.
//
// A workgroup takes one panel, and its waves take its units in turn. A row is a column of WMMA, so
// nothing about it depends on the others. Each wave converts the fp32 activations that it needs, and RMSNorm's factor
// is applied to the sums, so no launch has to come before this one.
#pragma once
#include "matmul.h"

// The power of two that fits a row's activations to f16, over the units that one wave has taken so far.
class RowScale {
 public:
  // It starts with room for the root of the first limit.
  LS_DEVICE explicit RowScale(float norm_bound) : scale_(scale_to_fit(0x1p-63f * norm_bound)) {}

  LS_DEVICE float value() const { return scale_; }
  LS_DEVICE float inverse() const { return inverse_of_power(scale_); }
  LS_DEVICE bool fits(float unit_squares) const { return !(unit_squares > limit_); }

  // With room to grow 16 times over, so that this is rare after a row's first unit. Returns the factor for its sums.
  LS_DEVICE float make_room(float unit_squares, float norm_bound) {
    limit_ = 256 * unit_squares;
    const float scale = scale_to_fit(limit_ * fast_rsqrt(limit_) * norm_bound), shrink = scale * inverse();
    scale_ = scale;
    return shrink;
  }

 private:
  float scale_;
  float limit_ = 0x1p-126f;  // on a unit's sum of squares
};

// A lane's 32 activations of a unit, times the norm's weights. Lanes i and i + 16 have the two slices of one unit.
class InputSlice {
 public:
  float unit_squares;  // of both slices, before the norm's weights

  // A slice past the end of the row repeats the last one, adds no squares, and meets weights of zero.
  LS_DEVICE InputSlice(const matmul_inputs& source, int width, u32 row_bytes, int unit) {
    const int wanted = 4 * (unit * formats::kUnitValues + lane_id() / 16 * 32),
              offset = lesser(wanted, 4 * (width - 32));
    float weights[32], even = 0, odd = 0;
    read(source.x, row_bytes + offset, values_);
    if (source.norm.weight) read(source.norm.weight, here(offset), weights);
    keep_order();
    LS_UNROLL for (int i = 0; i < 32; i += 2) {
      even = multiply_add(values_[i], values_[i], even);
      odd = multiply_add(values_[i + 1], values_[i + 1], odd);
    }
    const float own = wanted == offset ? even + odd : 0;
    unit_squares = own + lane_xor<16>(own);
    if (source.norm.weight) {
      LS_UNROLL for (int i = 0; i < 32; i++) values_[i] *= weights[i];
    }
  }

  LS_DEVICE void to_halves(float scale, Words4 (&inputs)[kUnitSteps]) const {
    LS_UNROLL for (int i = 0; i < 16; i++) {
      inputs[i / 4][i % 4] =
          pack_halves(multiply_add(values_[2 * i], scale, 0), multiply_add(values_[2 * i + 1], scale, 0));
    }
  }

 private:
  static LS_DEVICE void read(const float* array, u32 offset, float (&values)[32]) {
    LS_UNROLL for (int i = 0; i < 8; i++) {
      const Floats4 four = at_byte<Floats4>(array, offset)[i];
      LS_UNROLL for (int j = 0; j < 4; j++) values[4 * i + j] = four[j];
    }
  }

  float values_[32];
};

// One row's activations, scaled to fit f16 as a lane reads them, and its sums. When the scale falls, so do the sums.
class NarrowRow {
 public:
  Floats8 sums[kPanelTiles] = {};
  float squares = 0;
  RowScale scale;

  LS_DEVICE NarrowRow(const matmul_inputs& source, int width, int row)
      : scale(source.norm_bound), source_(source), width_(width), row_bytes_(4 * u32(row * width)) {}

  // Loads return in order. So the next unit's weights are prefetched once this one's activations are here, and nothing
  // waits for them until the activations after that. Unscaled weights fill too many registers to be held twice.
  template <class Format>
  LS_DEVICE void multiply(const u8* panel, const LevelTable& table) {
    constexpr bool kRoomForTwo = formats::LaneUnit<Format>::kPlanes <= 8;
    const int units = formats::LaneUnit<Format>::units(width_);
    if (wave_id() >= units) return;
    LaneWeights<Format> weights, next;
    if constexpr (kRoomForTwo) next.template read<true>(panel, units, wave_id());
    LS_ROLLED for (int unit = wave_id(); unit < units; unit += LS_GEMV_WAVES) {
      LS_MARK("unit", Format::kId);
      if constexpr (!kRoomForTwo) weights.template read<true>(panel, units, unit);
      Words4 inputs[kUnitSteps];
      convert(unit, inputs);
      if constexpr (kRoomForTwo) {
        weights = next.copy();
        if (unit + LS_GEMV_WAVES < units) next.template read<true>(panel, units, unit + LS_GEMV_WAVES);
      }
      LS_UNROLL for (int step = 0; step < kUnitSteps; step++) {
        Words4 tiles[kPanelTiles];
        weights.unpack(step, table, tiles);
        LS_UNROLL for (int tile = 0; tile < kPanelTiles; tile++) {
          sums[tile] = inlined_wmma(tiles[tile], inputs[step], sums[tile]);
        }
      }
    }
  }

 private:
  LS_DEVICE void convert(int unit, Words4 (&inputs)[kUnitSteps]) {
    const InputSlice slice(source_, width_, row_bytes_, unit);
    squares += slice.unit_squares;
    if (!scale.fits(slice.unit_squares)) {
      LS_MARK("rare", 0);
      const float shrink = scale.make_room(slice.unit_squares, source_.norm_bound);
      LS_UNROLL for (int i = 0; i < 8 * kPanelTiles; i++) sums[i / 8][i % 8] *= shrink;
    }
    slice.to_halves(scale.value(), inputs);
  }

  const matmul_inputs& source_;
  const int width_;
  const u32 row_bytes_;  // from the first row to this one
};

// In LDS: each wave's sums for 16 rows, each followed by its sum of squares. Until a wave has those, its table is
// there.
class PartialSums {
 public:
  static constexpr int kStride = kPanelRows + 4;  // which avoids bank conflicts
  static constexpr int kWaveWords = LS_TILE_ROWS * kStride, kWords = LS_GEMV_WAVES * kWaveWords;

  u32* lds;

  LS_DEVICE LevelTable table() const { return LevelTable(lds, wave_id() * kWaveWords); }

  LS_DEVICE void put(const Floats8 (&sums)[kPanelTiles], float inverse_scale, float squares) const {
    u32* const mine = lds + wave_id() * kWaveWords + lane_id() % 16 * kStride;
    LS_UNROLL for (int i = 0; i < 8 * kPanelTiles; i++) {
      mine[i / 8 * 16 + lane_id() / 16 * 8 + i % 8] = bits_of(sums[i / 8][i % 8] * inverse_scale);
    }
    if (lane_id() < 16) mine[kPanelRows] = bits_of(squares);
  }

  // Sixteen threads take each row. They add the waves' sums in order, and apply RMSNorm's factor and the matrix's.
  LS_DEVICE void add_up(const matmul_inputs& inputs, float scale, int output_row,
                        Result (&results)[kPanelTiles]) const {
    const float factor = norm_factor(inputs.norm, total(kPanelRows), inputs.width) * scale;
    LS_UNROLL for (int tile = 0; tile < kPanelTiles; tile++) {
      const int offset = 16 * tile + thread_id() % 16;
      results[tile] = {output_row, offset, true, total(offset) * factor};
    }
  }

 private:
  LS_DEVICE float total(int offset) const {
    float sum = 0;
    LS_UNROLL for (int wave = 0; wave < LS_GEMV_WAVES; wave++) {
      sum += float_of(lds[wave * kWaveWords + thread_id() / 16 * kStride + offset]);
    }
    return sum;
  }
};

// The rows of one workgroup: consecutive ones, or those that chose an expert.
struct GemvRows {
  const gemv_arguments& args;
  int count, expert = 0;

  LS_DEVICE explicit GemvRows(const gemv_arguments& args) : args(args) {
    count = lesser(LS_TILE_ROWS, output_rows(*args.batch, args.last_row) - group_y() * LS_TILE_ROWS);
    if (args.tiles) count = args.tiles[group_y()].count, expert = args.tiles[group_y()].expert;
    if (args.batch->rows == 0) count = 0;
  }

  LS_DEVICE int output(int index) const {
    return args.tiles ? args.tiles[group_y()].pairs[index] : group_y() * LS_TILE_ROWS + index;
  }

  // Lanes without a row of their own repeat the last.
  LS_DEVICE int input(int index) const {
    return input_row(*args.batch, args.last_row, output(lesser(index, count - 1)) / args.pairs_per_input);
  }
};

// Grid: panels, tiles of rows.
LS_KERNEL(32 * LS_GEMV_WAVES) void gemv(const gemv_arguments args) {
  LS_SHARED u32 shared[PartialSums::kWords];
  const PartialSums partial{shared};
  const GemvRows rows(args);
  if (rows.count <= 0) return;

  LS_ROLLED for (int part = 0; part <= args.outputs.gated; part++) {
    const Panel panel(args.outputs, group_x(), part);
    const LevelTable table = partial.table();
    const Decoding decoding = prepare_decoding(panel.matrix, rows.expert, table);
    const int width = here_uniform(args.inputs.width);
    NarrowRow row(args.inputs, width, rows.input(lane_id() % 16));
    formats::LaneLayouts::with(decoding.layout, [&]<class Format>(Format) {
      row.multiply<Format>(panel.weights<Format>(rows.expert, width), table);
    });
    wave_barrier();
    partial.put(row.sums, row.scale.inverse(), row.squares);
    lds_barrier();

    if (const int index = thread_id() / 16; index < rows.count) {
      Result results[kPanelTiles];
      partial.add_up(args.inputs, decoding.scale, rows.output(index), results);
      panel.finish(args.outputs, part, results);
    }
    lds_barrier();
  }
}

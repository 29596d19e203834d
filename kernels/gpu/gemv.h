// GEMV, the matmul of decode passes: 16 rows at a time, bound by memory bandwidth.
//
// A workgroup takes one panel, and its waves take its units in turn. A row is a column of WMMA, so
// nothing about it depends on the others. Each wave converts the fp32 activations that it needs, and RMSNorm's factor
// is applied to the sums, so no launch has to come before this one.
#pragma once
#include "matmul.h"

// One row's activations, scaled to fit f16 as a lane reads them, and its sums. When the scale falls, so do the sums.
class NarrowRow {
 public:
  Floats8 sums[kPanelTiles] = {};
  float squares = 0;

  LS_DEVICE NarrowRow(const matmul_inputs& source, int width, int row)
      : source_(source), width_(width), row_bytes_(4 * u32(row * width)), scale_(scale_to_fit(0)) {}

  LS_DEVICE float inverse_scale() const { return inverse_of_power(scale_); }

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
  static LS_DEVICE void read_slice(const float* array, u32 offset, float (&values)[32]) {
    LS_UNROLL for (int i = 0; i < 8; i++) {
      const Floats4 four = at_byte<Floats4>(array, offset)[i];
      LS_UNROLL for (int j = 0; j < 4; j++) values[4 * i + j] = four[j];
    }
  }

  // A slice past the end of the row repeats the last one, and meets weights of zero.
  LS_DEVICE void convert(int unit, Words4 (&inputs)[kUnitSteps]) {
    const int wanted = 4 * (unit * formats::kUnitValues + lane_id() / 16 * 32),
              offset = lesser(wanted, 4 * (width_ - 32));
    float values[32], weights[32], even = 0, odd = 0;
    read_slice(source_.x, row_bytes_ + offset, values);
    if (source_.norm.weight) read_slice(source_.norm.weight, here(offset), weights);
    keep_order();
    LS_UNROLL for (int i = 0; i < 32; i += 2) {
      even = multiply_add(values[i], values[i], even);
      odd = multiply_add(values[i + 1], values[i + 1], odd);
    }
    const float own = wanted == offset ? even + odd : 0, both = own + lane_xor<16>(own);
    squares += both;
    if (source_.norm.weight) {
      LS_UNROLL for (int i = 0; i < 32; i++) values[i] *= weights[i];
    }
    if (both > limit_) make_room(both);
    LS_UNROLL for (int i = 0; i < 16; i++) {
      inputs[i / 4][i % 4] =
          pack_halves(multiply_add(values[2 * i], scale_, 0), multiply_add(values[2 * i + 1], scale_, 0));
    }
  }

  // With room to grow 16 times over, so that this is rare after a row's first unit.
  LS_DEVICE void make_room(float unit_squares) {
    LS_MARK("rare", 0);
    limit_ = 256 * unit_squares;
    const float scale = scale_to_fit(limit_ * fast_rsqrt(limit_) * source_.norm_bound);
    const float shrink = scale * inverse_scale();
    scale_ = scale;
    LS_UNROLL for (int i = 0; i < 8 * kPanelTiles; i++) sums[i / 8][i % 8] *= shrink;
  }

  const matmul_inputs& source_;
  const int width_;
  const u32 row_bytes_;  // from the first row to this one
  float scale_;
  float limit_ = 0x1p-126f;  // on a unit's sum of squares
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
  // Each wave's sums and then its sum of squares, as [row]; until it has those, its table. The stride avoids
  // bank conflicts.
  constexpr int kStride = kPanelRows + 4, kWaveWords = LS_TILE_ROWS * kStride;
  LS_SHARED u32 partial[LS_GEMV_WAVES * kWaveWords];
  const GemvRows rows(args);
  if (rows.count <= 0) return;
  u32* const own = partial + wave_id() * kWaveWords;

  LS_ROLLED for (int part = 0; part <= args.outputs.gated; part++) {
    const Panel panel(args.outputs, group_x(), part);
    const LevelTable table(partial, wave_id() * kWaveWords);
    const Decoding decoding = prepare_decoding(panel.matrix, rows.expert, table);
    const int width = here_uniform(args.inputs.width);
    NarrowRow row(args.inputs, width, rows.input(lane_id() % 16));
    formats::LaneLayouts::with(decoding.layout, [&]<class Format>(Format) {
      row.multiply<Format>(panel.weights<Format>(rows.expert, width), table);
    });
    wave_barrier();
    u32* const mine = own + lane_id() % 16 * kStride;
    LS_UNROLL for (int i = 0; i < 8 * kPanelTiles; i++) {
      mine[i / 8 * 16 + lane_id() / 16 * 8 + i % 8] = bits_of(row.sums[i / 8][i % 8] * row.inverse_scale());
    }
    if (lane_id() < 16) mine[kPanelRows] = bits_of(row.squares);
    lds_barrier();

    if (const int index = thread_id() / 16; index < rows.count) {
      const auto total = [&](int offset) {
        float sum = 0;
        LS_UNROLL for (int wave = 0; wave < LS_GEMV_WAVES; wave++) {
          sum += float_of(partial[wave * kWaveWords + index * kStride + offset]);
        }
        return sum;
      };
      const float factor = norm_factor(args.inputs.norm, total(kPanelRows), args.inputs.width) * decoding.scale;
      const int output_row = rows.output(index);
      Result results[kPanelTiles];
      LS_UNROLL for (int tile = 0; tile < kPanelTiles; tile++) {
        const int offset = 16 * tile + thread_id() % 16;
        results[tile] = {output_row, offset, true, total(offset) * factor};
      }
      panel.finish(args.outputs, part, results);
    }
    lds_barrier();
  }
}

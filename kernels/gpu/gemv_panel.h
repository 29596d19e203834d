// What the two GEMVs share, and so what gives a row the same bits in both: which wave takes which unit of a panel, the
// order in which the waves' sums are added, and the epilogue.
#pragma once
#include "gemv_rows.h"
#include "matmul.h"

// RMSNorm's factor for one row, from its units' squares. Eight consecutive lanes share the work.
class RowNorm {
 public:
  // This asks for the squares of the first 8,192 columns.
  LS_DEVICE RowNorm(const gemv_rows& rows, int row, bool wanted)
      : rows_(rows), units_(RowPlaces(rows).units), first_(row * units_) {
    if (!rows.norm.weight || !wanted) return;
    LS_UNROLL for (int i = 0; i < kInFlight; i++) loaded_[i] = read(lesser(lane_id() % 8 + 8 * i, units_ - 1));
  }

  LS_DEVICE float factor() const {
    if (!rows_.norm.weight) return 1;
    float squares = 0;
    int unit = lane_id() % 8;
    LS_UNROLL for (int i = 0; i < kInFlight; i++, unit += 8) squares += unit < units_ ? loaded_[i] : 0;
    LS_ROLLED for (; unit < units_; unit += 8) {
      LS_MARK("rare", 0);
      squares += read(unit);
    }
    return norm_factor(rows_.norm, wave_sum<8>(squares), rows_.width);
  }

 private:
  static constexpr int kInFlight = 16;

  LS_DEVICE float read(int unit) const { return *at_byte<float>(rows_.squares, 4u * (first_ + unit)); }

  const gemv_rows& rows_;
  const int units_, first_;
  float loaded_[kInFlight] = {};
};

// A workgroup takes one panel. Its waves, of which a launch may have 4, 8 or 16, take the units in turn. With a gate,
// the even waves take its panel and the odd ones the up projection's.
class GemvPanel {
 public:
  // LDS has a table of levels and a tile of sums for the even waves, and the same for the odd ones. With so little,
  // nine workgroups fit on a pair of compute units, and all the panels of a large matrix are under way at once.
  static constexpr int kStride = kPanelRows + 4;  // which avoids bank conflicts
  static constexpr int kTableWords = kTableBytes / 4, kSumWords = LS_TILE_ROWS * kStride;
  static constexpr int kLdsWords = 2 * (kTableWords + kSumWords);

  const int units, first_unit, unit_step;  // of this wave
  const LevelTable table;                  // to which each wave that shares it writes the same words

  // The launch's arguments come in two scalar loads: these, and then the matrix beside the count of rows.
  static LS_DEVICE void request_arguments(const gemv_arguments& args) {
    const matmul_outputs& outputs = args.outputs;
    request_uniform(args.batch, args.tiles, args.last_row, args.waves, args.inputs.width, args.inputs.tile_shift,
                    args.inputs.fragments, args.inputs.exponents, outputs.gated, outputs.segment_count,
                    outputs.segment_rows, outputs.segments[0].outputs, outputs.segments[1].outputs,
                    outputs.segments[2].outputs);
  }

  LS_DEVICE GemvPanel(const gemv_arguments& args, u32* lds)
      : units(RowPlaces(args.inputs).units),
        first_unit(wave_id() >> args.outputs.gated),
        unit_step(args.waves >> args.outputs.gated),
        table(lds, wave_id() % 2 * kTableWords),
        args_(args),
        panel_(args.outputs, group_x(), wave_id() & args.outputs.gated),
        sums_(reinterpret_cast<float*>(lds) + 2 * kTableWords) {}

  LS_DEVICE int first_row() const { return panel_.first_row; }

  LS_DEVICE void request_matrix(int rows) const {
    const ls_matrix& matrix = panel_.matrix;
    request_uniform(rows, matrix.packed, matrix.type, matrix.scales, matrix.expert_bytes);
  }

  // Calls multiply(Format, the panel's weights), if this wave has any unit. Returns the factor of its sums.
  template <class Multiply>
  LS_DEVICE float with_weights(int expert, Multiply multiply) const {
    const Decoding decoding = prepare_decoding(panel_.matrix, expert, table);
    if (first_unit >= units) return decoding.scale;
    formats::LaneLayouts::with(decoding.layout, [&]<class Format>(Format format) {
      multiply(format, panel_.weights<Format>(expert, here_uniform(args_.inputs.width)));
    });
    return decoding.scale;
  }

  // Adds up the waves' sums for one tile of `count` rows, and stores them. `rows` gives each one's place in the input
  // and in the output. Eight threads take each row, and all that they load is in flight while the sums are added.
  template <class Rows>
  LS_DEVICE void finish(const Floats8 (&sums)[kPanelTiles], float factor, int count, const Rows& rows) const {
    const matmul_outputs& outputs = args_.outputs;
    const gemv_rows &inputs = args_.inputs, &next = args_.for_gemv;
    request_uniform(inputs.squares, inputs.norm.weight, inputs.norm.epsilon, outputs.add_to, outputs.out,
                    outputs.out_width, outputs.segments[0].bias, outputs.segments[1].bias, next.fragments,
                    next.exponents, next.squares, next.width, next.tile_shift, next.norm.weight,
                    outputs.activation.linear, outputs.activation.cubic, outputs.activation.limit,
                    outputs.activation.offset);
    const bool finishes = 4 * wave_id() < count;
    const int index = here(thread_id()) / 8, row = rows.output(lesser(index, count - 1));
    const int width = panel_.matrix.outputs, first = panel_.index * kPanelRows + here(thread_id()) % 8 * 8;
    const u32 start = row * outputs.out_width + panel_.column;
    const auto read = [&](const float* array, u32 start) {
      Floats8 values{};
      if (array && finishes) {
        LS_UNROLL for (int i = 0; i < 8; i++) values[i] =
            *at_byte<float>(array, 4 * (start + lesser(first + i, width - 1)));
      }
      return values;
    };
    const Floats8 residual = read(outputs.add_to, start);
    const Floats8 bias = read(outputs.gated ? outputs.segments[0].bias : panel_.matrix.bias, rows.expert * width);
    const Floats8 up_bias = read(outputs.gated ? outputs.segments[1].bias : nullptr, rows.expert * width);
    const GemvRowWriter<8> writer(next, first);
    const RowNorm row_norm(inputs, rows.input(lesser(index, count - 1)), finishes);

    add_in_turn(sums, factor);
    if (!finishes) return;
    const float norm = row_norm.factor();
    const Floats4* own = reinterpret_cast<const Floats4*>(sums_ + index * kStride + first % kPanelRows);
    const Floats4 evens[2] = {own[0], own[1]}, odds[2] = {own[kSumWords / 4], own[kSumWords / 4 + 1]};
    float values[8], ups[8];
    LS_UNROLL for (int i = 0; i < 8; i++) {
      values[i] = multiply_add(evens[i / 4][i % 4], norm, bias[i]);
      ups[i] = multiply_add(odds[i / 4][i % 4], norm, up_bias[i]);
    }
    if (outputs.gated) {
      LS_UNROLL for (int i = 0; i < 8; i++) values[i] =
          gate_factor(outputs.activation, values[i]) * up_factor(outputs.activation, ups[i]);
    } else {
      LS_UNROLL for (int i = 0; i < 8; i++) values[i] = values[i] + ups[i] + residual[i];
    }
    if (outputs.out && index < count) {
      float* const out = outputs.out + (start + first);
      LS_UNROLL for (int i = 0; i < 8; i++) {
        if (first + i < width) out[i] = values[i];
      }
    }
    if (next.fragments) writer.write(row, values, index < count);
  }

 private:
  // Two waves at a time add theirs to what is in LDS.
  LS_DEVICE void add_in_turn(const Floats8 (&sums)[kPanelTiles], float factor) const {
    const int lane = fresh_lane();
    float* const own = sums_ + wave_id() % 2 * kSumWords + lane % 16 * kStride + lane / 16 * 8;
    const auto four = [&](int i) -> Floats4& { return *reinterpret_cast<Floats4*>(own + i / 8 * 16 + i % 8); };
    LS_ROLLED for (int turn = 0; 2 * turn < args_.waves; turn++) {
      LS_MARK("turn", 0);
      if (turn == wave_id() / 2) {
        Floats4 totals[2 * kPanelTiles] = {};
        if (turn > 0) {
          LS_UNROLL for (int i = 0; i < 8 * kPanelTiles; i += 4) totals[i / 4] = four(i);
        }
        LS_UNROLL for (int i = 0; i < 8 * kPanelTiles; i++) {
          totals[i / 4][i % 4] = multiply_add(sums[i / 8][i % 8], factor, totals[i / 4][i % 4]);
        }
        LS_UNROLL for (int i = 0; i < 8 * kPanelTiles; i += 4) four(i) = totals[i / 4];
      }
      lds_barrier();
    }
  }

  const gemv_arguments& args_;
  const Panel panel_;
  float* const sums_;
};

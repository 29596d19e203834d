// GEMM in f16, for prefill. A stage is a unit, whose weights are unpacked on their way into LDS.
#pragma once
#include "gemm.h"

// Grid: fours of rows, segments that have rows of their own.
LS_KERNEL(LS_CONVERT_THREADS) void convert_rows(const convert_rows_arguments args) {
  const int rows = load_uniform(&args.batch->rows), width = args.inputs.width;
  if (group_x() * LS_CONVERT_ROWS >= rows) return;
  RowSweep sweep(args.inputs, rows);
  const int units = ceil_div(width, formats::kUnitValues);
  const auto unchanged = [](const Floats8& values) { return values; };
  const float squares = sweep.measure(units, unchanged, [](const Floats8&) {});
  const float scale = scale_to_fit(square_root(squares) * args.inputs.norm_bound);
  if (sweep.writes_scale) {
    args.row_scales[sweep.row] = norm_factor(args.inputs.norm, squares, width) * inverse_of_power(scale);
  }
  Words4* const quads = reinterpret_cast<Words4*>(stages_of(args.fragments, sweep.row, units)) + sweep.row % 16;
  sweep.write(units, unchanged, [&](const Floats8& values, int unit) {
    Words4 halves;
    LS_UNROLL for (int i = 0; i < 4; i++) halves[i] = pack_halves(values[2 * i] * scale, values[2 * i + 1] * scale);
    quads[(unit * kStageSteps + sweep.own_eighth % 4) * 32 + sweep.own_eighth / 4 * 16] = halves;
  });
}

template <class Format>
struct PackedTile {
  using Loaded = LaneWeights<Format>;
  static constexpr int kId = Format::kId;

  const u8* panel;
  int units, tile;
  LevelTable table;

  LS_DEVICE Loaded read(int unit) const {
    Loaded loaded{};
    loaded.read_tile(panel, units, unit, tile);
    return loaded;
  }

  LS_DEVICE void expand(const Loaded& loaded, Words4 (&steps)[kStageSteps]) const {
    loaded.unpack_tile(tile, table, steps);
  }

  static LS_DEVICE void multiply(Words4 rows, const Words4 (&tiles)[kPanelTiles], Floats8* sums) {
    LS_UNROLL for (int i = 0; i < kPanelTiles; i++) sums[i] = inlined_wmma(rows, tiles[i], sums[i]);
  }
};

// Grid: tiles along the rows, and along the outputs. Neighbouring workgroups read the same weights.
template <class Tile>
LS_DEVICE void multiply_in_f16(const gemm_f16_arguments& args) {
  LS_SHARED Words4 stages[Tile::kLdsQuads];
  LS_SHARED u32 tables[Tile::kWaves * kTableBytes / 4];
  const int rows = load_uniform(&args.batch->rows);
  if (group_x() * Tile::kRows >= rows) return;

  LS_ROLLED for (int part = 0; part <= args.outputs.gated; part++) {
    const Panel panel(args.outputs, Tile::first_panel(args.outputs), part);
    const LevelTable table(tables, wave_id() * kTableBytes / 4);
    const Decoding decoding = prepare_decoding(panel.matrix, 0, table);
    const int width = here_uniform(args.width), units = ceil_div(width, formats::kUnitValues);
    Panel own = panel;
    own.index += Tile::panels_on(panel, 16 * wave_id());
    Floats8 sums[Tile::kRowTiles][Tile::kWaves] = {};
    formats::LaneLayouts::with(decoding.layout, [&]<class Format>(Format) {
      const PackedTile<Format> weights{own.weights<Format>(0, width), units, wave_id() % kPanelTiles, table};
      multiply_tile<Tile>(weights, stages_of(args.fragments, panel.first_row, units), rows, units, stages, sums);
    });
    store_tile<Tile>(args.outputs, panel, part, rows, args.row_scales, decoding.scale, [](int) { return 1.0f; }, sums);
  }
}

LS_KERNEL(32 * LS_GEMM_WAVES) LS_ROOM_FOR(6) void gemm_f16(const gemm_f16_arguments args) {
  multiply_in_f16<LargeTile>(args);
}

LS_KERNEL(32 * LS_SMALL_GEMM_WAVES) LS_ROOM_FOR(6) void gemm_f16_small(const gemm_f16_small_arguments args) {
  multiply_in_f16<SmallTile>(args);
}

// GEMV, the matmul of decode passes of up to 16 rows, and of experts. It is bound by memory bandwidth.
//
// A row is a column of WMMA, so nothing about it depends on the others. The rows come in f16 (gemv_rows.h), and
// RMSNorm's factor is applied to the sums.
#pragma once
#include "gemv_panel.h"

// A wave's sums for one tile of rows. It asks for Depth units at a time, while it multiplies the Depth before them.
template <int Depth, bool Streaming>
class TileSums {
 public:
  Floats8 sums[kPanelTiles] = {};
  u32 exponent = kUsualExponent;  // of the scale that the lane's sums are in

  LS_DEVICE TileSums(const gemv_rows& rows, int row)
      : rows_(rows),
        places_(rows),
        fragment_(places_.fragment(row) + lane_id() / 16 * places_.slice_bytes()),
        exponent_(places_.exponent(row)) {}

  template <class Format>
  LS_DEVICE void multiply(const GemvPanel& panel, const u8* weights) {
    // Unscaled weights fill too many registers to be held twice, and those of 8 bits to be held four times.
    constexpr int kPlanes = formats::LaneUnit<Format>::kPlanes, kDepth = kPlanes < 8 ? Depth : 1;
    constexpr bool kPrefetch = kPlanes <= 8;
    Unit<Format> held[kDepth], next[kDepth] = {};
    // The one that surely exists comes last. The compiler would widen its short loads after a branch, and so wait.
    const auto read = [&](Unit<Format>(&units)[kDepth], int first) {
      LS_UNROLL for (int i = kDepth - 1; i >= 0; i--) {
        const int unit = first + i * panel.unit_step;
        if (i == 0 || unit < panel.units) read_unit(units[i], weights, panel.units, unit);
      }
      keep_order();
    };
    int unit = panel.first_unit;
    if constexpr (kPrefetch) read(next, unit);
    LS_ROLLED do {
      LS_MARK("unit", Format::kId);
      const int following = unit + kDepth * panel.unit_step;
      if constexpr (kPrefetch) {
        LS_UNROLL for (int i = 0; i < kDepth; i++) held[i] = next[i].copy();
        if (following < panel.units) read(next, following);
      } else {
        read(held, unit);
      }
      LS_UNROLL for (int i = 0; i < kDepth; i++) {
        if (i == 0 || unit + i * panel.unit_step < panel.units) multiply_unit(held[i], panel.table);
      }
      unit = following;
    }
    while (unit < panel.units);
    // Nothing is in flight now. Unless the compiler sees that, it waits among the first loads of other formats.
    if constexpr (kPrefetch) {
      LS_UNROLL for (const Unit<Format>& each : next) each.copy();
    }
  }

 private:
  template <class Format>
  struct Unit {
    LaneWeights<Format> weights;
    Words4 inputs[kUnitSteps];
    u32 exponent;

    // In other registers, which frees these for the next read.
    LS_DEVICE Unit copy() const {
      Unit other{weights.copy(), {}, here(exponent)};
      LS_UNROLL for (int i = 0; i < 4 * kUnitSteps; i++) other.inputs[i / 4][i % 4] = here(inputs[i / 4][i % 4]);
      return other;
    }
  };

  template <class Format>
  LS_DEVICE void read_unit(Unit<Format>& out, const u8* weights, int units, u32 unit) const {
    out.weights.template read<Streaming>(weights, units, unit);
    const u32 fragment = here(fragment_);
    LS_UNROLL for (int step = 0; step < kUnitSteps; step++) {
      const u8* start = rows_.fragments + (unit * places_.unit_bytes() + step * places_.step_bytes());
      out.inputs[step] = *at_byte<Words4>(start, fragment);
    }
    out.exponent = *at_byte<u8>(rows_.exponents + unit * LS_GEMV_ROWS, here(exponent_));
  }

  template <class Format>
  LS_DEVICE void multiply_unit(const Unit<Format>& unit, const LevelTable& table) {
    if (unit.exponent != exponent) {
      LS_MARK("rare", 0);
      const float ratio = scale_ratio(exponent, unit.exponent);
      LS_UNROLL for (int i = 0; i < 8 * kPanelTiles; i++) sums[i / 8][i % 8] *= ratio;
      exponent = unit.exponent;
    }
    LS_UNROLL for (int step = 0; step < kUnitSteps; step++) {
      Words4 tiles[kPanelTiles];
      unit.weights.unpack(step, table, tiles);
      LS_UNROLL for (int tile = 0; tile < kPanelTiles; tile++) {
        sums[tile] = inlined_wmma(tiles[tile], unit.inputs[step], sums[tile]);
      }
    }
  }

  const gemv_rows& rows_;
  const RowPlaces places_;
  const u32 fragment_, exponent_;  // the lane's, in bytes from a unit's first
};

// The rows of one workgroup: consecutive ones, or those that chose an expert.
struct TileRows {
  const gemv_arguments& args;
  const int tile;
  int count, expert = 0;
  i64 offset = 0;

  LS_DEVICE TileRows(const gemv_arguments& args, const GemvPanel& panel, int tile) : args(args), tile(tile) {
    const int rows = load_uniform(&args.batch->rows), sequences = load_uniform(&args.batch->sequence_count);
    panel.request_matrix(rows + sequences);
    count = lesser(LS_TILE_ROWS, (args.last_row ? sequences : rows) - tile * LS_TILE_ROWS);
    if (args.tiles) {
      count = load_uniform(&args.tiles[tile].count);
      expert = load_uniform(&args.tiles[tile].expert);
      offset = load_uniform(&args.tiles[tile].offset);
    }
    if (rows == 0) count = 0;
  }

  LS_DEVICE int output(int index) const {
    return args.tiles ? args.tiles[tile].pairs[index] : tile * LS_TILE_ROWS + index;
  }

  LS_DEVICE int input(int index) const {
    return args.tiles ? u32(output(index)) / u32(args.pairs_per_input) : output(index);
  }
};

template <int Depth, bool Streaming>
LS_DEVICE void multiply_tile(const gemv_arguments& args, int index, u32* lds) {
  GemvPanel::request_arguments(args);
  const GemvPanel panel(args, lds);
  const TileRows rows(args, panel, index);
  if (rows.count <= 0) return;
  // Lanes without a row of their own repeat the last.
  TileSums<Depth, Streaming> tile(args.inputs, panel.first_row() + rows.input(lesser(lane_id() % 16, rows.count - 1)));
  const float scale = panel.with_weights(rows.expert, [&]<class Format>(Format, const u8* weights) {
    tile.template multiply<Format>(panel, weights + rows.offset);
  });
  panel.finish(tile.sums, scale * scale_ratio(tile.exponent, 127), rows.count, rows);
}

// Grid: panels, tiles of rows. The three give the same bits.
LS_KERNEL(32 * LS_GEMV_MOST_WAVES) LS_ROOM_FOR(9) void gemv(const gemv_arguments args) {
  LS_SHARED u32 shared[GemvPanel::kLdsWords];
  multiply_tile<1, true>(args, group_y(), shared);
}

#ifndef LS_SAFE  // which is not tuned
// Twice the loads in flight for each wave, and fewer waves at once.
LS_KERNEL(32 * LS_GEMV_MOST_WAVES) LS_ROOM_FOR(6) void gemv_deep(const gemv_deep_arguments args) {
  LS_SHARED u32 shared[GemvPanel::kLdsWords];
  multiply_tile<2, true>(args, group_y(), shared);
}

// The weights are loaded like any other data, and not as a stream that the caches need not keep.
LS_KERNEL(32 * LS_GEMV_MOST_WAVES) LS_ROOM_FOR(9) void gemv_cached(const gemv_cached_arguments args) {
  LS_SHARED u32 shared[GemvPanel::kLdsWords];
  multiply_tile<1, false>(args, group_y(), shared);
}
#endif

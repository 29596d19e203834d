// The GEMV for passes of more than 16 rows. It reads and unpacks each weight once for up to 64 rows.
//
// A row gets the bits that gemv gives it: the same wave takes the same units in the same order, under the same scales.
#pragma once
#include "gemv_panel.h"

constexpr int kBlockTiles = int(LS_GEMV_ROWS) / LS_TILE_ROWS;
static_assert(kBlockTiles == 4, "a lane reads an exponent for each of its rows as one word");

// A wave's sums for one block of rows. A lane has a row in each tile. One past the last has any bits, which reach no
// other row, and a tile with no rows is skipped.
class BlockSums {
 public:
  Floats8 sums[kBlockTiles][kPanelTiles] = {};
  u32 exponents = kUsualExponent * 0x01010101;  // of the scales that the lane's sums are in, a byte for each tile

  LS_DEVICE BlockSums(const gemv_rows& rows, u32 block, int units, int count)
      : fragments_(rows.fragments + u64(block) * kBlockTiles * units * kUnitBytes),
        exponents_(rows.exponents + block * units * LS_GEMV_ROWS),
        units_(units),
        count_(count) {
    // In place of a tile with no rows, the last with any is read again, from the nearest cache.
    LS_UNROLL for (int rows = 0; rows < kBlockTiles; rows++) {
      tile_starts_[rows] = lesser(rows, (count - 1) >> 4) * units * kUnitBytes;
    }
  }

  // Loads return in order. So the next unit's weights are asked for halfway through this one, once all its rows are
  // here, and half of its weights have left their registers. Unscaled weights are read a step at a time, with the rows.
  template <class Format>
  LS_DEVICE void multiply(const GemvPanel& panel, const u8* packed) {
    constexpr bool kBySteps = formats::LaneUnit<Format>::kScales == Scales::kNone, kPrefetch = kAhead && !kBySteps;
    LaneWeights<Format> weights, next;
    Words4 inputs[kUnitSteps][kBlockTiles];
    u32 wanted;
    const auto read_step = [&](int unit, int step) {
      if constexpr (kBySteps) weights.read_step(packed, unit, step);
      if (step == 0) wanted = *at_byte<u32>(exponents_ + u32(unit) * LS_GEMV_ROWS, fresh_lane() % 16 * 4u);
      read_rows(unit, step, inputs[step]);
    };
    int unit = panel.first_unit;
    if constexpr (kPrefetch) next.template read<true>(packed, units_, unit), read_step(unit, 0);
    LS_ROLLED do {
      LS_MARK("unit", Format::kId);
      const int following = unit + panel.unit_step;
      if constexpr (kPrefetch) weights = next.copy();
      if constexpr (!kPrefetch && !kBySteps) weights.template read<true>(packed, units_, unit);
      LS_UNROLL for (int step = 0; step < kUnitSteps; step++) {
        if constexpr (!kPrefetch) {
          if (step == 0 || !kAhead) read_step(unit, step);
          if (kAhead && step + 1 < kUnitSteps) read_step(unit, step + 1);
        } else if (step == 0) {
          read_step(unit, 1);
        } else if (step == 1) {
          read_step(unit, 2), read_step(unit, 3);
        } else if (step == 2) {
          LS_UNROLL for (int i = 0; i < 2 * kBlockTiles; i++) arrive(inputs[2 + i / kBlockTiles][i % kBlockTiles]);
          next.discard();
          if (following < units_) next.template read<true>(packed, units_, following);
        } else {
          read_step(lesser(following, units_ - 1), 0);
        }
        keep_order();
        if (step == 0) rescale(wanted);
        Words4 tiles[kPanelTiles];
        weights.unpack(step, panel.table, tiles);
        multiply_step(tiles, inputs[step]);
        keep_order();
      }
      unit = following;
    }
    while (unit < units_);
    if constexpr (kPrefetch) {  // as in gemv
      LS_UNROLL for (const Words4& each : inputs[0]) arrive(each);
    }
  }

  // The first tile's place goes to the second, and so on.
  LS_DEVICE void drop_tile() {
    LS_UNROLL for (int i = 0; i < (kBlockTiles - 1) * kPanelTiles; i++) sums[i / 4][i % 4] = sums[i / 4 + 1][i % 4];
    exponents >>= 8;
  }

 private:
  static constexpr u32 kStepBytes = 32 * 16, kUnitBytes = kUnitSteps * kStepBytes;  // of a tile

  LS_DEVICE void read_rows(int unit, int step, Words4 (&inputs)[kBlockTiles]) const {
    const u32 lane = fresh_lane();
    LS_UNROLL for (int rows = 0; rows < kBlockTiles; rows++) {
      inputs[rows] = at_byte<Words4>(fragments_ + (tile_starts_[rows] + unit * kUnitBytes), 16 * lane)[32 * step];
    }
  }

  LS_DEVICE void rescale(u32 wanted) {
    const int own_rows = lesser((here_uniform(count_) + 15 - fresh_lane() % 16) >> 4, kBlockTiles);
    if (((wanted ^ exponents) & u32((u64(1) << 8 * own_rows) - 1)) == 0) return;
    LS_MARK("rare", 0);
    LS_UNROLL for (int rows = 0; rows < kBlockTiles; rows++) {
      const float ratio = scale_ratio(exponents >> 8 * rows & 255, wanted >> 8 * rows & 255);
      LS_UNROLL for (int i = 0; i < 8 * kPanelTiles; i++) sums[rows][i / 8][i % 8] *= ratio;
    }
    exponents = wanted;
  }

#ifdef LS_SAFE
  // The tiles of rows take turns in the first one's registers. Unrolled, this takes the compiler most of a minute.
  LS_DEVICE void multiply_step(const Words4 (&tiles)[kPanelTiles], Words4 (&inputs)[kBlockTiles]) {
    LS_ROLLED for (int first = 0; first < LS_GEMV_ROWS; first += 16) {
      LS_UNROLL for (int tile = 0; tile < kPanelTiles; tile++) {
        const Floats8 sum = first < count_ ? inlined_wmma(tiles[tile], inputs[0], sums[0][tile]) : sums[0][tile];
        LS_UNROLL for (int rows = 1; rows < kBlockTiles; rows++) sums[rows - 1][tile] = sums[rows][tile];
        sums[kBlockTiles - 1][tile] = sum;
      }
      LS_UNROLL for (int rows = 1; rows < kBlockTiles; rows++) inputs[rows - 1] = inputs[rows];
    }
  }
#else
  template <int Rows = 0>
  LS_DEVICE void multiply_step(const Words4 (&tiles)[kPanelTiles], const Words4 (&inputs)[kBlockTiles]) {
    if constexpr (Rows > 0) LS_MARK("tile", Rows);
    LS_UNROLL for (int tile = 0; tile < kPanelTiles; tile++) {
      sums[Rows][tile] = inlined_wmma(tiles[tile], inputs[Rows], sums[Rows][tile]);
    }
    if constexpr (Rows + 1 < kBlockTiles) {
      if (here_uniform(count_) > 16 * (Rows + 1)) multiply_step<Rows + 1>(tiles, inputs);
    }
  }
#endif

  const u8 *const fragments_, *const exponents_;
  const int units_, count_;
  u32 tile_starts_[kBlockTiles];
};

struct ConsecutiveRows {
  static constexpr int expert = 0;
  int first;

  LS_DEVICE int input(int index) const { return first + index; }
  LS_DEVICE int output(int index) const { return first + index; }
};

// Grid: panels, blocks of rows. The rows lie in tiles of 16.
LS_KERNEL(32 * LS_GEMV_MOST_WAVES) LS_ROOM_FOR(6) void gemv_64(const gemv_64_arguments args) {
  LS_SHARED u32 shared[GemvPanel::kLdsWords];
  GemvPanel::request_arguments(args);
  const GemvPanel panel(args, shared);
  const int first_row = group_y() * LS_GEMV_ROWS;
  const int count = lesser(LS_GEMV_ROWS, load_uniform(&args.batch->rows) - first_row);
  panel.request_matrix(count);
  if (count <= 0) return;
  BlockSums block(args.inputs, u32(panel.first_row() + first_row) / LS_GEMV_ROWS, panel.units, count);
  const float scale =
      panel.with_weights(0, [&]<class Format>(Format, const u8* weights) { block.multiply<Format>(panel, weights); });
  LS_ROLLED for (int done = 0; done < count; done += LS_TILE_ROWS) {
    LS_MARK("finish", 0);
    const float factor = scale * scale_ratio(block.exponents & 255, 127);
    panel.finish(block.sums[0], factor, lesser(LS_TILE_ROWS, count - done), ConsecutiveRows{first_row + done});
    block.drop_tile();
    lds_barrier();
  }
}

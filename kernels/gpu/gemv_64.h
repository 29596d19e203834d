// The GEMV for passes of more than 16 rows. It reads and unpacks each weight once for up to 64 rows.
//
// A row gets the bits that gemv gives it: the same wave takes the same units in the same order, under the same scales.
// But four tiles of sums leave no registers, and no time, to convert the activations for each panel. So a launch before
// this one converts them once, and notes where each wave's scale falls.
#pragma once
#include "gemv.h"

constexpr int kBlockTiles = int(LS_GEMV_ROWS) / LS_TILE_ROWS;
constexpr int kTileFragments = kUnitSteps * 32, kUnitFragments = kBlockTiles * kTileFragments;
static_assert(kBlockTiles == 4, "a lane reads a float for each of its rows as one Floats4");

// Grid: rows. A wave has the units that it has in the GEMV, sixteen at a time, with two lanes to each.
LS_KERNEL(32 * LS_GEMV_WAVES) void prepare_gemv_64(const prepare_gemv_64_arguments args) {
  const int row = group_x(), width = args.inputs.width, units = ceil_div(width, formats::kUnitValues);
  if (row >= args.batch->rows) return;
  const int block = row / LS_GEMV_ROWS, in_block = row % 16 * kBlockTiles + row / 16 % kBlockTiles;
  Words4* const fragments = reinterpret_cast<Words4*>(args.fragments) + u64(block) * units * kUnitFragments +
                            row / 16 % kBlockTiles * kTileFragments + lane_id() / 16 * 16 + row % 16;
  RowScale scale(args.inputs.norm_bound);
  float squares = 0;
  LS_ROLLED for (int first = wave_id(); first < units; first += 16 * LS_GEMV_WAVES) {
    LS_MARK("convert", 0);
    const int unit = first + lane_id() % 16 * LS_GEMV_WAVES, turns = lesser(16, ceil_div(units - first, LS_GEMV_WAVES));
    const InputSlice slice(args.inputs, width, 4 * u32(row * width), unit);
    float own_scale = 0, own_shrink = 1;
    LS_ROLLED for (int turn = 0; turn < turns; turn++) {
      LS_MARK("turn", 0);
      const float unit_squares = lane_read(slice.unit_squares, turn);
      squares += unit_squares;
      const float shrink = scale.fits(unit_squares) ? 1 : scale.make_room(unit_squares, args.inputs.norm_bound);
      if (turn == lane_id() % 16) own_scale = scale.value(), own_shrink = shrink;
    }
    if (unit >= units) continue;
    Words4 inputs[kUnitSteps];
    slice.to_halves(own_scale, inputs);
    LS_UNROLL for (int step = 0; step < kUnitSteps; step++) fragments[unit * kUnitFragments + 32 * step] = inputs[step];
    // Before a wave's first unit its sums are zero, and need no factor.
    if (lane_id() < 16)
      args.shrinks[(block * units + unit) * LS_GEMV_ROWS + in_block] = unit < LS_GEMV_WAVES ? 1 : own_shrink;
  }
  if (lane_id() > 0) return;
  const int at = (block * LS_GEMV_WAVES + wave_id()) * LS_GEMV_ROWS + in_block;
  args.inverse_scales[at] = scale.inverse();
  args.squares[at] = squares;
}

// A wave's sums for one block of rows. A lane has a row in each tile. One past the last has any bits, which reach no
// other row, and a tile with no rows is skipped.
class BlockRows {
 public:
  Floats8 sums[kBlockTiles][kPanelTiles] = {};

  LS_DEVICE BlockRows(const prepare_gemv_64_arguments& source, int units, int count)
      : fragments_(reinterpret_cast<const Words4*>(source.fragments) + u64(group_y()) * units * kUnitFragments),
        shrinks_(source.shrinks + group_y() * units * LS_GEMV_ROWS),
        units_(units),
        count_(count) {}

  // There is no room for a second unit of weights. While a wave waits for its own, the others on its SIMD multiply.
  // Nor is there room for one unit of unscaled weights, so those are read a step at a time, with the rows.
  template <class Format>
  LS_DEVICE void multiply(const u8* panel, const LevelTable& table) {
    constexpr bool kBySteps = formats::LaneUnit<Format>::kScales == Scales::kNone;
    LS_ROLLED for (int unit = wave_id(); unit < units_; unit += LS_GEMV_WAVES) {
      LS_MARK("unit", Format::kId);
      const u32 lane = fresh_lane();
      const int count = here_uniform(count_);
      const Floats4 shrinks = *at_byte<Floats4>(shrinks_ + u32(unit) * LS_GEMV_ROWS, lane % 16 * 16);
      LaneWeights<Format> weights;
      Words4 inputs[kUnitSteps][kBlockTiles];
      const auto read_step = [&](int step) {
        if constexpr (kBySteps) weights.read_step(panel, unit, step);
        // In place of a tile with no rows, the last with any is read again, from the nearest cache.
        LS_UNROLL for (int rows = 0; rows < kBlockTiles; rows++) {
          const u32 offset = 16 * (lesser(rows, (count - 1) >> 4) * kTileFragments + lane);
          inputs[step][rows] = at_byte<Words4>(fragments_ + u32(unit) * kUnitFragments, offset)[32 * step];
        }
      };
      if constexpr (!kBySteps) weights.template read<true>(panel, units_, unit);
      if (kAhead) read_step(0);
      keep_order();
      rescale(shrinks, count - int(lane % 16));
      LS_UNROLL for (int step = 0; step < kUnitSteps; step++) {
        if (step + kAhead < kUnitSteps) read_step(step + kAhead);
        keep_order();
        Words4 tiles[kPanelTiles];
        weights.unpack(step, table, tiles);
        multiply_step(tiles, inputs[step]);
        keep_order();
      }
    }
  }

 private:
  // `rows_left` counts from the lane's first row.
  LS_DEVICE void rescale(Floats4 shrinks, int rows_left) {
    bool falls = false;
    LS_UNROLL for (int rows = 0; rows < kBlockTiles; rows++) {
      falls |= (shrinks[rows] != 1) & (16 * rows < rows_left);
    }
    if (!falls) return;
    LS_MARK("rare", 0);
    LS_UNROLL for (int rows = 0; rows < kBlockTiles; rows++) {
      LS_UNROLL for (int i = 0; i < 8 * kPanelTiles; i++) sums[rows][i / 8][i % 8] *= shrinks[rows];
    }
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

  const Words4* const fragments_;
  const float* const shrinks_;
  const int units_, count_;
};

// Grid: panels, blocks of rows.
LS_KERNEL(32 * LS_GEMV_WAVES) LS_ROOM_FOR(6) void gemv_64(const gemv_64_arguments args) {
  LS_SHARED u32 shared[PartialSums::kWords];
  const PartialSums partial{shared};
  const int first_row = group_y() * LS_GEMV_ROWS, count = uniform(args.batch->rows - first_row);
  if (count <= 0) return;

  LS_ROLLED for (int part = 0; part <= args.outputs.gated; part++) {
    const Panel panel(args.outputs, group_x(), part);
    const LevelTable table = partial.table();
    const Decoding decoding = prepare_decoding(panel.matrix, 0, table);
    const int width = here_uniform(args.rows.inputs.width);
    BlockRows block(args.rows, ceil_div(width, formats::kUnitValues), count);
    formats::LaneLayouts::with(
        decoding.layout, [&]<class Format>(Format) { block.multiply<Format>(panel.weights<Format>(0, width), table); });
    wave_barrier();
    const u32 own = 4 * ((group_y() * LS_GEMV_WAVES + wave_id()) * LS_GEMV_ROWS + fresh_lane() % 16 * kBlockTiles);
    const Floats4 inverse_scales = *at_byte<Floats4>(args.rows.inverse_scales, own);
    const Floats4 squares = *at_byte<Floats4>(args.rows.squares, own);

    LS_UNROLL for (int rows = 0; rows < kBlockTiles; rows++) {
      if (16 * rows >= here_uniform(count)) continue;
      partial.put(block.sums[rows], inverse_scales[rows], squares[rows]);
      lds_barrier();
      if (const int index = 16 * rows + here(thread_id()) / 16; index < count) {
        Result results[kPanelTiles];
        partial.add_up(args.rows.inputs, decoding.scale, first_row + index, results);
        panel.finish(args.outputs, part, results);
      }
      lds_barrier();
    }
  }
}

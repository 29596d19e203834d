// GEMM in int8 (W8A8), for prefill. WMMA takes int8 at twice the rate of f16.
//
// The rows and the weights are both quantized to int8 first, with one scale for a whole row of either, so that the sums
// can stay integers to the end. That alone would lose most of a row to its outliers. So each unit's 64 columns are
// first mixed by a Hadamard transform, which spreads an outlier over all of them and leaves the products as they were.
// The signs of some columns are flipped before it, or it would gather an offset that they share into one outlier.
//
// A stage is two units. If a row ends with half of one, the rest of it is zeros in the rows, and anything in the
// weights.
#pragma once
#include "gemm.h"

constexpr float kLargestByte = 127;

LS_DEVICE int byte_stages(int width) { return ceil_div(width, 2 * formats::kUnitValues); }

// Magnitudes compare as integers, among which NaN is the largest. So it reaches the results.
LS_DEVICE int larger_size(int size, float value) { return greater(size, int(bits_of(value) & 0x7fffffff)); }

// The quantization step of a row with this largest magnitude. A row of zeros has one too.
LS_DEVICE float byte_step(int size) { return float_of(greater(size, int(bits_of(0x1p-100f)))) * (1 / kLargestByte); }

LS_DEVICE Words2 to_bytes(const Floats8& values, float inverse_step) {
  constexpr float kRounder = 0x1.8p23f;  // a sum with it has the nearest whole number in its low bits
  Words2 words;
  LS_UNROLL for (int word = 0; word < 2; word++) {
    const auto rounded = [&](int i) { return bits_of(multiply_add(values[4 * word + i], inverse_step, kRounder)); };
    words[word] = byte_permute(rounded(1), rounded(0), 0x0c0c0400) | byte_permute(rounded(3), rounded(2), 0x04000c0c);
  }
  return words;
}

// The sign of a column in its unit. This pattern's transform has the same magnitude everywhere.
LS_DEVICE bool is_turned(int column) { return count_bits(column & column >> 3 & 7) % 2; }

// ---- Rows ----

template <int Mask>
LS_DEVICE void mix_lanes(Floats8& values) {
  const float sign = lane_id() & Mask ? -1 : 1;
  LS_UNROLL for (int i = 0; i < 8; i++) values[i] = multiply_add(values[i], sign, lane_xor<Mask>(values[i]));
}

// Eight neighbouring lanes have a unit of the row.
LS_DEVICE Floats8 mixed_eight(Floats8 values, int eighth) {
  LS_UNROLL for (int i = 0; i < 8; i++) values[i] = is_turned(8 * eighth + i) ? -values[i] : values[i];
  LS_UNROLL for (int mask = 1; mask < 8; mask *= 2) {
    const Floats8 before = values;
    LS_UNROLL for (int i = 0; i < 8; i++) values[i] = before[i ^ mask] + (i & mask ? -before[i] : before[i]);
  }
  mix_lanes<1>(values), mix_lanes<2>(values), mix_lanes<4>(values);
  return values;
}

// Grid: as for convert_rows.
LS_KERNEL(LS_CONVERT_THREADS) void quantize_rows(const quantize_rows_arguments args) {
  const int rows = load_uniform(&args.batch->rows), width = args.inputs.width, stages = byte_stages(width);
  if (group_x() * LS_CONVERT_ROWS >= rows) return;
  RowSweep sweep(args.inputs, rows);
  const int eighth = sweep.own_eighth;
  const auto mixed = [&](const Floats8& values) { return mixed_eight(values, eighth); };
  int size = 0;
  const float squares = sweep.measure(2 * stages, mixed, [&](const Floats8& values) {
    LS_UNROLL for (int i = 0; i < 8; i++) size = larger_size(size, values[i]);
  });
  const auto larger = [](float a, float b) { return float_of(larger_size(bits_of(a), b)); };
  const float step = byte_step(bits_of(sweep.fold_row(float_of(size), larger)));
  if (sweep.writes_scale) args.row_scales[sweep.row] = norm_factor(args.inputs.norm, squares, width) * step;
  Words2* const pairs = reinterpret_cast<Words2*>(stages_of(args.fragments, sweep.row, stages));
  sweep.write(2 * stages, mixed, [&](const Floats8& values, int unit) {
    const int quad = (2 * unit + eighth / 2 % 2) * 32 + eighth / 4 * 16 + sweep.row % 16;
    pairs[2 * quad + eighth % 2] = to_bytes(values, reciprocal(step));
  });
}

// ---- Weights ----

// The 16x16 Hadamard matrix, as the first operand of WMMA. A product with it mixes the columns of a step.
LS_DEVICE Words4 hadamard_tile(int step) {
  const int row = lane_id() % 16, half = lane_id() / 16;
  const auto entry = [&](int e) {
    return count_bits(row & (8 * half + e)) % 2 != is_turned(32 * half + 8 * step + e) ? -1.0f : 1.0f;
  };
  Words4 tile;
  LS_UNROLL for (int i = 0; i < 4; i++) tile[i] = pack_halves(entry(2 * i), entry(2 * i + 1));
  return tile;
}

LS_DEVICE void mix_steps(Floats8 (&steps)[kUnitSteps]) {
  LS_UNROLL for (int i = 0; i < 8; i++) {
    const float a = steps[0][i] + steps[1][i], b = steps[0][i] - steps[1][i];
    const float c = steps[2][i] + steps[3][i], d = steps[2][i] - steps[3][i];
    steps[0][i] = a + c, steps[1][i] = b + d, steps[2][i] = a - c, steps[3][i] = b - d;
  }
}

LS_DEVICE void unpack_unit(const Panel& panel, int layout, const LevelTable& table, int width, int unit,
                           Words4 (&tiles)[kUnitSteps][kPanelTiles]) {
  formats::LaneLayouts::with(layout, [&]<class Format>(Format) {
    LS_MARK("unpack", Format::kId);
    LaneWeights<Format> weights;
    weights.template read<false>(panel.weights<Format>(0, width), formats::LaneUnit<Format>::units(width), unit);
    LS_UNROLL for (int step = 0; step < kUnitSteps; step++) {
      weights.unpack(step, table, tiles[step]);
      LS_UNROLL for (int i = 0; i < 16; i++) tiles[step][i / 4][i % 4] = here(tiles[step][i / 4][i % 4]);
    }
  });
}

// The waves take a panel's units in turn, once to find each row's step and again to round it.
template <int Waves>
LS_DEVICE void quantize_slot(const quantize_weights_arguments& args, int slot) {
  constexpr int kTableWords = kTableBytes / 4;
  LS_SHARED u32 tables[Waves * kTableWords];
  LS_SHARED int wave_sizes[Waves * kPanelRows];
  const Panel panel(args.outputs, slot >> args.outputs.gated, slot & args.outputs.gated);
  const LevelTable table(tables, wave_id() * kTableWords);
  const Decoding decoding = prepare_decoding(panel.matrix, 0, table);
  const int units = ceil_div(args.width, formats::kUnitValues);
  const Words4 hadamard[] = {hadamard_tile(0), hadamard_tile(1), hadamard_tile(2), hadamard_tile(3)};
  int sizes[kPanelTiles] = {};
  float inverse_steps[kPanelTiles] = {};

  LS_ROLLED for (int rounding = 0; rounding < 2; rounding++) {
    LS_ROLLED for (int unit = wave_id(); unit < units; unit += Waves) {
      Words4 tiles[kUnitSteps][kPanelTiles];
      unpack_unit(panel, here_uniform(decoding.layout), table, here_uniform(args.width), unit, tiles);
      LS_UNROLL for (int tile = 0; tile < kPanelTiles; tile++) {
        LS_MARK("mix", 0);
        Floats8 mixed[kUnitSteps];
        LS_UNROLL for (int step = 0; step < kUnitSteps; step++) {
          mixed[step] = inlined_wmma(hadamard[step], tiles[step][tile], Floats8{});
        }
        mix_steps(mixed);
        if (here_uniform(rounding)) {
          LS_MARK("round", 0);
          u32* const out = stages_of(args.weights, slot * kPanelRows + 16 * tile, byte_stages(args.width));
          LS_UNROLL for (int two = 0; two < 2; two++) {
            const Words2 even = to_bytes(mixed[2 * two], inverse_steps[tile]);
            const Words2 odd = to_bytes(mixed[2 * two + 1], inverse_steps[tile]);
            reinterpret_cast<Words4*>(out)[(2 * unit + two) * 32 + lane_id()] =
                Words4{even[0], even[1], odd[0], odd[1]};
          }
        } else {
          LS_MARK("measure", 0);
          LS_UNROLL for (int i = 0; i < 8 * kUnitSteps; i++) sizes[tile] =
              larger_size(sizes[tile], mixed[i / 8][i % 8]);
        }
      }
    }
    if (rounding) break;
    LS_UNROLL for (int tile = 0; tile < kPanelTiles; tile++) {
      const int size = greater(sizes[tile], lane_xor<16>(sizes[tile]));
      if (lane_id() < 16) wave_sizes[wave_id() * kPanelRows + 16 * tile + lane_id()] = size;
    }
    barrier();
    LS_UNROLL for (int tile = 0; tile < kPanelTiles; tile++) {
      const int offset = 16 * tile + lane_id() % 16;
      int size = 0;
      for (int wave = 0; wave < Waves; wave++) size = greater(size, wave_sizes[wave * kPanelRows + offset]);
      inverse_steps[tile] = reciprocal(byte_step(size));
      // The two transforms have made each product 64 times too large.
      const float scale = byte_step(size) * decoding.scale * (1.0f / formats::kUnitValues);
      if (thread_id() < 16) args.weight_scales[slot * kPanelRows + offset] = scale;
    }
  }
}

// Grid: slots.
LS_KERNEL(32 * LS_GEMM_WAVES) void quantize_weights(const quantize_weights_arguments args) {
  if (args.batch->rows) quantize_slot<LS_GEMM_WAVES>(args, group_x());
}

// ---- Their product ----

struct ByteTile {
  struct Loaded {
    Words4 steps[kStageSteps];
  };
  static constexpr int kId = 0;

  const u32* stages;

  LS_DEVICE Loaded read(int stage) const {
    const Words4* own = at_byte<Words4>(stages + u32(stage) * (4 * kStageQuads), 16 * u32(fresh_lane()));
    return {{own[0], own[32], own[64], own[96]}};
  }

  LS_DEVICE void expand(const Loaded& loaded, Words4 (&steps)[kStageSteps]) const {
    LS_UNROLL for (int step = 0; step < kStageSteps; step++) steps[step] = loaded.steps[step];
  }

  static LS_DEVICE void multiply(Words4 rows, const Words4 (&tiles)[kPanelTiles], Ints8* sums) {
    LS_UNROLL for (int word = 0; word < 4; word += 2) {
      LS_UNROLL for (int i = 0; i < kPanelTiles; i++) {
        sums[i] =
            inlined_wmma_i8(Words2{rows[word], rows[word + 1]}, Words2{tiles[i][word], tiles[i][word + 1]}, sums[i]);
      }
    }
  }
};

// Grid: tiles along the rows, and along the outputs. Rounding weights is bound by memory and multiplying by WMMA, so
// the workgroups that round the next matmul's are mixed in among the tiles.
template <class Tile>
LS_DEVICE void multiply_in_int8(const gemm_int8_arguments& args) {
  LS_SHARED Words4 stages[Tile::kLdsQuads];
  const int rows = load_uniform(&args.batch->rows), first = Tile::first_panel(args.outputs);
  if (group_x() >= args.row_groups) {
    const int slot = (group_x() - args.row_groups) * args.output_groups + group_y();
    if (rows && slot < args.next.slots) quantize_slot<Tile::kWaves>(args.next, slot);
    return;
  }
  if (group_x() * Tile::kRows >= rows) return;

  LS_ROLLED for (int part = 0; part <= args.outputs.gated; part++) {
    const Panel panel(args.outputs, first, part);
    // The row of the rounded weights that holds one of the tile's outputs.
    const auto rounded = [&](int output) {
      return ((first + Tile::panels_on(panel, output)) * (1 + args.outputs.gated) + part) * kPanelRows +
             output % kPanelRows;
    };
    const int count = byte_stages(args.width);
    Ints8 sums[Tile::kRowTiles][Tile::kWaves] = {};
    multiply_tile<Tile>(ByteTile{stages_of(args.weights, rounded(16 * wave_id()), count)},
                        stages_of(args.fragments, panel.first_row, count), rows, count, stages, sums);
    store_tile<Tile>(
        args.outputs, panel, part, rows, args.row_scales, 1,
        [&](int output) { return args.weight_scales[rounded(output)]; }, sums);
  }
}

LS_KERNEL(32 * LS_GEMM_WAVES) LS_ROOM_FOR(6) void gemm_int8(const gemm_int8_arguments args) {
  multiply_in_int8<LargeTile>(args);
}

LS_KERNEL(32 * LS_SMALL_GEMM_WAVES) LS_ROOM_FOR(6) void gemm_int8_small(const gemm_int8_small_arguments args) {
  multiply_in_int8<SmallTile>(args);
}

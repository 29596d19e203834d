// The matmul of prefill. A wave keeps a tile of 64 outputs by 64 rows in registers, so each weight is unpacked once for
// four matrix instructions. The waves of a workgroup share their rows, which reach them through the cache in the order
// that the lanes read: nothing goes through LDS, and no wave waits for another.
#pragma once
#include "matmul.h"

constexpr int kRowTiles = LS_WIDE_ROWS / LS_TILE_ROWS, kConvertThreads = 256;

// Grid: rows.
LS_KERNEL(kConvertThreads) void convert_rows(const convert_rows_arguments args) {
  const int row = group_x(), width = args.inputs.width, steps = ceil_div(width, formats::kUnitValues) * kUnitSteps;
  if (row >= args.span->rows) return;
  const float* x = args.inputs.x + u64(row) * width;
  const float squares = group_sum(squares_from(x, width, thread_id(), kConvertThreads), kConvertThreads);
  const float scale = scale_to_fit(square_root(squares) * args.inputs.norm_bound);
  if (thread_id() == 0) args.row_scales[row] = norm_factor(args.inputs.norm, squares, width) * inverse_of_power(scale);
  Words4* fragments = reinterpret_cast<Words4*>(args.fragments) + u64(row / 16) * steps * 32 + row % 16;
  for (int eighth = thread_id(); eighth < 2 * steps; eighth += kConvertThreads) {
    Words4 halves{};
    if (8 * eighth < width) {
      float values[8];
      LS_UNROLL for (int i = 0; i < 8; i++) values[i] = x[8 * eighth + i];
      if (const float* weights = args.inputs.norm.weight) {
        LS_UNROLL for (int i = 0; i < 8; i++) values[i] *= weights[8 * eighth + i];
      }
      LS_UNROLL for (int i = 0; i < 4; i++) halves[i] = pack_halves(values[2 * i] * scale, values[2 * i + 1] * scale);
    }
    fragments[(eighth / 8 * kUnitSteps + eighth % 4) * 32 + eighth / 4 % 2 * 16] = halves;
  }
}

// Each step's rows are asked for a step ahead, so a unit waits for memory only at its start.
#ifdef LS_SAFE
constexpr int kAhead = 0;  // the portable product needs those registers
#else
constexpr int kAhead = 1;
#endif

template <class Format>
LS_DEVICE void multiply_tiles(const u8* panel, const LevelTable& table, const Words4* fragments, int width,
                              Floats8 (&sums)[kRowTiles][kPanelTiles]) {
  const int units = formats::LaneUnit<Format>::units(width);
  LS_ROLLED for (int unit = 0; unit < units; unit++) {
    LS_MARK("unit", Format::kId);
    LaneWeights<Format> weights;
    Words4 inputs[kUnitSteps][kRowTiles];
    const u32 lane = fresh_lane();
    const auto read_inputs = [&](int step) {
      LS_UNROLL for (int rows = 0; rows < kRowTiles; rows++) {
        inputs[step][rows] =
            at_byte<Words4>(fragments + u32(rows * units + unit) * kUnitSteps * 32, 16 * lane)[32 * step];
      }
    };
    weights.template read<false>(panel, units, unit);
    if (kAhead) read_inputs(0);
    keep_order();
    LS_UNROLL for (int step = 0; step < kUnitSteps; step++) {
      if (step + kAhead < kUnitSteps) read_inputs(step + kAhead);
      keep_order();
      Words4 tiles[kPanelTiles];
      weights.unpack(step, table, tiles);
      LS_UNROLL for (int i = 0; i < kPanelTiles * kRowTiles; i++) {
        const int tile = i / kRowTiles, rows = i % kRowTiles;
        sums[rows][tile] = inlined_wmma(tiles[tile], inputs[step][rows], sums[rows][tile]);
      }
      keep_order();
    }
  }
}

// Grid: runs of 64 rows, fours of panels. Neighbouring workgroups read the same weights.
LS_KERNEL(32 * LS_WIDE_PANELS) LS_ROOM_FOR(6) void multiply_wide(const multiply_wide_arguments args) {
  // A wave's table, and later 16 rows of its sums on their way to being stored a row at a time.
  constexpr int kStride = kPanelRows + 4, kWaveWords = LS_TILE_ROWS * kStride;
  LS_SHARED u32 shared[LS_WIDE_PANELS * kWaveWords];
  u32* const own = shared + wave_id() * kWaveWords;
  const int first_row = group_x() * LS_WIDE_ROWS, live_rows = args.span->rows - first_row;
  const Words4* fragments = reinterpret_cast<const Words4*>(args.fragments) +
                            u64(first_row / 16) * ceil_div(args.width, formats::kUnitValues) * kUnitSteps * 32;

  LS_ROLLED for (int part = 0; part <= args.outputs.gated; part++) {
    const Panel panel(args.outputs, group_y() * LS_WIDE_PANELS + wave_id(), part);
    if (live_rows <= 0 || panel.index * kPanelRows >= panel.matrix.outputs) return;
    const LevelTable table(shared, wave_id() * kWaveWords);
    const Decoding decoding = prepare_decoding(panel.matrix, 0, table);
    const int width = here_uniform(args.width);
    Floats8 sums[kRowTiles][kPanelTiles] = {};
    formats::LaneLayouts::with(decoding.layout, [&]<class Format>(Format) {
      multiply_tiles<Format>(panel.weights<Format>(0, width), table, fragments, width, sums);
    });
    const int lane = fresh_lane();
    LS_UNROLL for (int rows = 0; rows < kRowTiles; rows++) {
      const int first = here_uniform(first_row) + rows * LS_TILE_ROWS;
      const int count = lesser(LS_TILE_ROWS, first_row + live_rows - first);
      if (count <= 0) continue;
      const float factor = args.row_scales[first + lesser(lane % 16, count - 1)] * decoding.scale;
      wave_barrier();
      LS_UNROLL for (int i = 0; i < 8 * kPanelTiles; i++) {
        own[lane % 16 * kStride + i / 8 * 16 + lane / 16 * 8 + i % 8] = bits_of(sums[rows][i / 8][i % 8] * factor);
      }
      wave_barrier();
      LS_ROLLED for (int done = 0; done < count; done += 4) {
        Result results[8];
        LS_UNROLL for (int i = 0; i < 8; i++) {
          const int index = done + i / 2, offset = i % 2 * 32 + lane;
          results[i] = {first + lesser(index, count - 1), offset, index < count,
                        float_of(own[index * kStride + offset])};
        }
        panel.finish(args.outputs, part, results);
      }
    }
  }
}

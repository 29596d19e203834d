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
    const auto value = [&](int i) { return weighted(args.inputs.norm, x[8 * eighth + i], 8 * eighth + i) * scale; };
    Words4 halves{};
    if (8 * eighth < width) {
      LS_UNROLL for (int i = 0; i < 4; i++) halves[i] = pack_halves(value(2 * i), value(2 * i + 1));
    }
    fragments[(eighth / 8 * kUnitSteps + eighth % 4) * 32 + eighth / 4 % 2 * 16] = halves;
  }
}

template <class Format>
LS_DEVICE void multiply_tiles(const u8* panel, const u32* table, const Words4* fragments, int width,
                              Floats8 (&sums)[kRowTiles][kPanelTiles]) {
  const int units = formats::LaneUnit<Format>::units(width), tile_fragments = units * kUnitSteps * 32;
  LS_ROLLED for (int unit = 0; unit < units; unit++) {
    LaneWeights<Format> weights;
    weights.template read<false>(panel, units, unit);
    LS_UNROLL for (int step = 0; step < kUnitSteps; step++) {
      Words4 inputs[kRowTiles];
      LS_UNROLL for (int rows = 0; rows < kRowTiles; rows++) {
        inputs[rows] = (fragments + rows * tile_fragments + (unit * kUnitSteps + step) * 32)[lane_id()];
      }
      LS_UNROLL for (int tile = 0; tile < kPanelTiles; tile++) {
        const Words4 fragment = weights.fragment(tile, step, table);
        LS_UNROLL for (int rows = 0; rows < kRowTiles; rows++) {
          sums[rows][tile] = wmma_f16(fragment, inputs[rows], sums[rows][tile]);
        }
      }
    }
  }
}

// Grid: runs of 64 rows, fours of panels. Neighbouring workgroups read the same weights.
LS_KERNEL(32 * LS_WIDE_PANELS) void multiply_wide(const multiply_wide_arguments args) {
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
    const Decoding decoding = prepare_decoding(panel.matrix, 0, own);
    Floats8 sums[kRowTiles][kPanelTiles] = {};
    formats::LaneLayouts::with(decoding.layout, [&]<class Format>(Format) {
      multiply_tiles<Format>(panel.weights<Format>(0, args.width), own, fragments, args.width, sums);
    });
    LS_UNROLL for (int rows = 0; rows < kRowTiles; rows++) {
      wave_barrier();
      LS_UNROLL for (int i = 0; i < 8 * kPanelTiles; i++) {
        own[lane_id() % 16 * kStride + i / 8 * 16 + lane_id() / 16 * 8 + i % 8] = bits_of(sums[rows][i / 8][i % 8]);
      }
      wave_barrier();
      LS_ROLLED for (int index = 0; index < lesser(LS_TILE_ROWS, live_rows - rows * LS_TILE_ROWS); index++) {
        const int row = first_row + rows * LS_TILE_ROWS + index;
        const float factor = args.row_scales[row] * decoding.scale;
        LS_UNROLL for (int half = 0; half < 2; half++) {
          const int offset = 32 * half + lane_id();
          panel.finish(args.outputs, part, row, offset, float_of(own[index * kStride + offset]) * factor);
        }
      }
    }
  }
}

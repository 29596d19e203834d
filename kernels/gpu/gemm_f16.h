// GEMM in f16, for prefill. A wave keeps a tile of 64 outputs by 64 rows in registers, so each weight is unpacked once
// for four WMMAs. The waves of a workgroup share their rows, which reach them through the cache in the order that the
// lanes read: nothing goes through LDS, and no wave waits for another.
#pragma once
#include "matmul.h"

constexpr int kRowTiles = int(LS_GEMM_ROWS) / LS_TILE_ROWS, kConvertThreads = 256;

LS_DEVICE Floats8 weighted_eight(const ls_rms_norm& norm, const float* x, int first) {
  Floats8 values;
  LS_UNROLL for (int i = 0; i < 8; i++) values[i] = x[first + i];
  if (norm.weight) {
    LS_UNROLL for (int i = 0; i < 8; i++) values[i] *= norm.weight[first + i];
  }
  return values;
}

// Grid: rows.
LS_KERNEL(kConvertThreads) void convert_rows(const convert_rows_arguments args) {
  const int row = group_x(), width = args.inputs.width, steps = ceil_div(width, formats::kUnitValues) * kUnitSteps;
  if (row >= args.batch->rows) return;
  const float* x = args.inputs.x + u64(row) * width;
  const float squares = group_sum(squares_from(x, width, thread_id(), kConvertThreads), kConvertThreads);
  const float scale = scale_to_fit(square_root(squares) * args.inputs.norm_bound);
  if (thread_id() == 0) args.row_scales[row] = norm_factor(args.inputs.norm, squares, width) * inverse_of_power(scale);
  Words4* fragments = reinterpret_cast<Words4*>(args.fragments) + u64(row / 16) * steps * 32 + row % 16;
  for (int eighth = thread_id(); eighth < 2 * steps; eighth += kConvertThreads) {
    Words4 halves{};
    if (8 * eighth < width) {
      const Floats8 values = weighted_eight(args.inputs.norm, x, 8 * eighth);
      LS_UNROLL for (int i = 0; i < 4; i++) halves[i] = pack_halves(values[2 * i] * scale, values[2 * i + 1] * scale);
    }
    fragments[(eighth / 8 * kUnitSteps + eighth % 4) * 32 + eighth / 4 % 2 * 16] = halves;
  }
}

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

constexpr int kStoreStride = kPanelRows + 4, kStoreWords = LS_TILE_ROWS * kStoreStride;

// A wave's sums pass through its kStoreWords of LDS, 16 rows at once, so that they are stored a row at a time.
// Only sums of integers have a scale for each output.
template <class Sums>
LS_DEVICE void store_tiles(const matmul_outputs& outputs, const Panel& panel, int part, int first_row, int live_rows,
                           const float* row_scales, u32* lds, const Sums (&sums)[kRowTiles][kPanelTiles], float scale,
                           const float* output_scales) {
  const int lane = fresh_lane();
  LS_UNROLL for (int rows = 0; rows < kRowTiles; rows++) {
    const int first = here_uniform(first_row) + rows * LS_TILE_ROWS;
    const int count = lesser(LS_TILE_ROWS, first_row + live_rows - first);
    if (count <= 0) continue;
    const float factor = row_scales[first + lesser(lane % 16, count - 1)] * scale;
    wave_barrier();
    LS_UNROLL for (int i = 0; i < 8 * kPanelTiles; i++) {
      lds[lane % 16 * kStoreStride + i / 8 * 16 + lane / 16 * 8 + i % 8] =
          bits_of(float(sums[rows][i / 8][i % 8]) * factor);
    }
    wave_barrier();
    LS_ROLLED for (int done = 0; done < count; done += 4) {
      Result results[8];
      LS_UNROLL for (int i = 0; i < 8; i++) {
        const int index = done + i / 2, offset = i % 2 * 32 + lane;
        results[i] = {first + lesser(index, count - 1), offset, index < count,
                      float_of(lds[index * kStoreStride + offset])};
        if constexpr (formats::kSame<Sums, Ints8>) results[i].sum *= output_scales[offset];
      }
      panel.finish(outputs, part, results);
    }
  }
}

// Grid: blocks of 64 rows, groups of 4 panels. Neighbouring workgroups read the same weights.
LS_KERNEL(32 * LS_GEMM_PANELS) LS_ROOM_FOR(6) void gemm_f16(const gemm_f16_arguments args) {
  LS_SHARED u32 shared[LS_GEMM_PANELS * kStoreWords];  // a wave's table, and later its sums
  u32* const own = shared + wave_id() * kStoreWords;
  const int first_row = group_x() * LS_GEMM_ROWS, live_rows = args.batch->rows - first_row;
  const Words4* fragments = reinterpret_cast<const Words4*>(args.fragments) +
                            u64(first_row / 16) * ceil_div(args.width, formats::kUnitValues) * kUnitSteps * 32;

  LS_ROLLED for (int part = 0; part <= args.outputs.gated; part++) {
    const Panel panel(args.outputs, group_y() * LS_GEMM_PANELS + wave_id(), part);
    if (live_rows <= 0 || panel.index * kPanelRows >= panel.matrix.outputs) return;
    const LevelTable table(shared, wave_id() * kStoreWords);
    const Decoding decoding = prepare_decoding(panel.matrix, 0, table);
    const int width = here_uniform(args.width);
    Floats8 sums[kRowTiles][kPanelTiles] = {};
    formats::LaneLayouts::with(decoding.layout, [&]<class Format>(Format) {
      multiply_tiles<Format>(panel.weights<Format>(0, width), table, fragments, width, sums);
    });
    store_tiles(args.outputs, panel, part, first_row, live_rows, args.row_scales, own, sums, decoding.scale, nullptr);
  }
}

// The tile of the GEMMs, in f16 and in int8.
//
// A workgroup goes along K in stages. A stage of 16 rows, of either operand, lies as [step][lane] of 16 bytes: 64
// columns in f16, or 128 in int8. Each wave brings 16 of the tile's outputs into LDS, for all to use, and multiplies
// all of them by rows that are its alone, which go from memory to its registers. So a workgroup reads each byte once
// and unpacks each weight once. LDS holds two stages, and so one barrier a stage is enough.
//
// Every sum takes its columns in order, in one wave. So its bits depend neither on the tile nor on the row count.
#pragma once
#include "gemm_rows.h"

// Wave w has the tiles of rows w and w + Waves, so the live ones of a short pass are spread over the SIMDs.
// Loads run `Depth` stages ahead.
template <int Waves, int Depth>
struct GemmTile {
  static constexpr int kWaves = Waves, kPanels = Waves / kPanelTiles, kRowTiles = int(LS_GEMM_WAVE_ROWS) / LS_TILE_ROWS;
  static constexpr int kRows = Waves * LS_GEMM_WAVE_ROWS, kDepth = kAhead ? Depth : 1;
  static constexpr int kLdsQuads = 2 * Waves * kStageQuads;

  static LS_DEVICE int first_row(int tile) { return group_x() * kRows + (tile * Waves + wave_id()) * LS_TILE_ROWS; }

  // Among the op's. A workgroup's panels are of one matrix, so that all its waves take the loop of one format.
  static LS_DEVICE int first_panel(const matmul_outputs& outputs) {
    int group = group_y(), before = 0, segment = 0;
    LS_UNROLL for (int i = 0; i < LS_MAX_SEGMENTS - 1; i++) {
      const int panels = ceil_div(outputs.segments[i].outputs, kPanelRows), groups = ceil_div(panels, kPanels);
      if (segment == i && group >= groups) group -= groups, before += panels, segment++;
    }
    return before + group * kPanels;
  }

  // How far the panel that holds one of the tile's outputs is from `first`. The matrix's last stands in for any beyond.
  static LS_DEVICE int panels_on(const Panel& first, int output) {
    return lesser(output / kPanelRows, (first.matrix.outputs - 1) / kPanelRows - first.index);
  }
};

using LargeTile = GemmTile<LS_GEMM_WAVES, 1>;
// Its stages are short, and few of its waves share a SIMD.
using SmallTile = GemmTile<LS_SMALL_GEMM_WAVES, 2>;

// `weights` has the wave's 16 outputs: read(stage) starts the loads, and expand() makes a stage of what they bring.
template <class Tile, class Weights, class Sums>
LS_DEVICE void multiply_tile(const Weights& weights, const u32* fragments, int rows, int stages, Words4* lds,
                             Sums (&sums)[Tile::kRowTiles][Tile::kWaves]) {
  constexpr int kDepth = Tile::kDepth, kRowTiles = Tile::kRowTiles, kBuffer = Tile::kLdsQuads / 2;
  const auto clamped = [&](int stage) { return lesser(stage, stages - 1); };
  const u32* own_rows[kRowTiles];
  // A tile with no rows still reads, so that no load is in a branch. But its lanes all read the same bytes.
  int live_stages[kRowTiles];
  u32 lane_bytes[kRowTiles];
  LS_UNROLL for (int i = 0; i < kRowTiles; i++) {
    own_rows[i] = stages_of(fragments, lesser(Tile::first_row(i), rows - 1), stages);
    live_stages[i] = here_uniform(Tile::first_row(i) < rows ? stages : 0);
    lane_bytes[i] = live_stages[i] ? 16 * fresh_lane() : 0;
  }
  const auto read_rows = [&](int stage, int step, Words4(&inputs)[kRowTiles]) {
    LS_UNROLL for (int i = 0; i < kRowTiles; i++) {
      lane_bytes[i] = here(lane_bytes[i]);
      inputs[i] = at_byte<Words4>(own_rows[i] + u32(clamped(stage)) * (4 * kStageQuads), lane_bytes[i])[32 * step];
    }
  };
  Words4* const own_lds = lds + fresh_lane();
  const int own_stage = here_uniform(wave_id() * kStageQuads);
  const auto supply = [&](typename Weights::Loaded& loaded, int stage, int buffer) {
    Words4 quads[kStageSteps];
    weights.expand(loaded, quads);
    LS_UNROLL for (int step = 0; step < kStageSteps; step++) {
      own_lds[buffer * kBuffer + own_stage + 32 * step] = quads[step];
    }
    keep_order();
    loaded = weights.read(clamped(stage + kDepth));
    keep_order();
  };

  // Stage s is in place s % kDepth of each. These loads are in the loop's order, or its waits would be for more.
  typename Weights::Loaded loaded[kDepth];
  Words4 inputs[kDepth][kStageSteps][kRowTiles];
  LS_UNROLL for (int stage = 0; stage < kDepth; stage++) loaded[stage] = weights.read(clamped(stage));
  LS_UNROLL for (int stage = 0; stage < kDepth; stage++) {
    if (stage == kDepth - 1) supply(loaded[0], 0, 0);
    LS_UNROLL for (int step = 0; step < kAhead * kStageSteps; step++) {
      read_rows(stage, step, inputs[stage][step]);
      keep_order();
    }
  }
  LS_ROLLED for (int first = 0; first < stages; first += kDepth) {
    LS_MARK("stage", Weights::kId);
    LS_UNROLL for (int place = 0; place < kDepth; place++) {
      const int stage = first + place, buffer = (kDepth % 2 ? stage : place) & 1;
      const auto read_panel = [&](int step, int panel, Words4(&tiles)[kPanelTiles]) {
        LS_UNROLL for (int i = 0; i < kPanelTiles; i++) {
          tiles[i] = own_lds[buffer * kBuffer + (panel * kPanelTiles + i) * kStageQuads + 32 * step];
        }
        keep_order();
      };
      const auto multiply = [&](const Words4(&step)[kRowTiles], int panel, const Words4(&tiles)[kPanelTiles]) {
        LS_UNROLL for (int i = 0; i < kRowTiles; i++) {
          if (stage >= (live_stages[i] = here_uniform(live_stages[i]))) continue;
          LS_MARK("tile", i);
          Weights::multiply(step[i], tiles, &sums[i][panel * kPanelTiles]);
        }
        keep_order();
      };
      lds_barrier();
      Words4 tiles[2][kPanelTiles];
      if (kAhead) read_panel(0, 0, tiles[0]);
      supply(loaded[(place + 1) % kDepth], stage + 1, buffer ^ 1);
      if constexpr (kAhead) {
        constexpr int kTurns = kStageSteps * Tile::kPanels;
        LS_UNROLL for (int turn = 0; turn < kTurns; turn++) {
          const int step = turn / Tile::kPanels, panel = turn % Tile::kPanels, next = turn + 1;
          if (next < kTurns) read_panel(next / Tile::kPanels, next % Tile::kPanels, tiles[next % 2]);
          multiply(inputs[place][step], panel, tiles[turn % 2]);
          if (panel == Tile::kPanels - 1) read_rows(stage + kDepth, step, inputs[place][step]);
        }
      } else {  // the portable product is long, and needs the registers
        LS_ROLLED for (int step = 0; step < kStageSteps; step++) {
          read_rows(stage, step, inputs[0][0]);
          LS_UNROLL for (int panel = 0; panel < Tile::kPanels; panel++) {
            read_panel(step, panel, tiles[0]);
            multiply(inputs[0][0], panel, tiles[0]);
          }
        }
      }
    }
  }
  lds_barrier();  // before the next part overwrites a stage
}

// The epilogue, for a lane that has one output in each 16 and 8 rows of a tile. Those rows' addresses then serve all
// its outputs. scale_of(output) is a factor of that output's sums.
template <class Tile, class Sums, class ScaleOf>
LS_DEVICE void store_tile(const matmul_outputs& outputs, const Panel& panel, int part, int rows,
                          const float* row_scales, float scale, ScaleOf scale_of,
                          const Sums (&sums)[Tile::kRowTiles][Tile::kWaves]) {
  const int lane = fresh_lane(), first_output = panel.index * kPanelRows;
  float scales[Tile::kWaves], biases[Tile::kWaves];
  LS_UNROLL for (int tile = 0; tile < Tile::kWaves; tile++) {
    const int output = lesser(first_output + 16 * tile + lane % 16, panel.matrix.outputs - 1);
    scales[tile] = scale_of(16 * tile + lane % 16);
    biases[tile] = panel.matrix.bias ? panel.matrix.bias[output] : -0.0f;
  }
  LS_UNROLL for (int i = 0; i < Tile::kRowTiles; i++) {
    const int first_row = Tile::first_row(i), live = rows - first_row;
    if (live <= 0) continue;
    const u64 corner = u64(first_row) * outputs.out_width + panel.column + first_output;
    float factors[8];
    u32 offsets[8];  // in bytes from the corner
    LS_UNROLL for (int e = 0; e < 8; e++) {
      const int row = lesser(lane / 16 * 8 + e, live - 1);
      factors[e] = row_scales[panel.first_row + first_row + row] * scale;
      offsets[e] = 4 * (row * outputs.out_width + lane % 16);
    }
    LS_UNROLL for (int tile = 0; tile < Tile::kWaves; tile++) {
      if (first_output + 16 * tile + lane % 16 >= panel.matrix.outputs) continue;
      const auto at = [&](const float* array, int e) {
        return at_byte<float>(array + corner, offsets[e] = here(offsets[e])) + 16 * tile;
      };
      Floats8 values, loaded;
      LS_UNROLL for (int e = 0; e < 8; e++) values[e] =
          float(sums[i][tile][e]) * factors[e] * scales[tile] + biases[tile];
      const auto read = [&](const float* array) {
        LS_UNROLL for (int e = 0; e < 8; e++) loaded[e] = *at(array, e);
        keep_order();
      };
      if (part == 1) {
        LS_MARK("up", 0);
        read(outputs.out);
        LS_UNROLL for (int e = 0; e < 8; e++) values[e] = up_factor(outputs.activation, values[e]) * loaded[e];
      } else if (outputs.gated) {
        LS_MARK("gate", 0);
        LS_UNROLL for (int e = 0; e < 8; e++) values[e] = gate_factor(outputs.activation, values[e]);
      } else if (outputs.add_to) {
        LS_MARK("residual", 0);
        read(outputs.add_to);
        LS_UNROLL for (int e = 0; e < 8; e++) values[e] += loaded[e];
      }
      LS_UNROLL for (int e = 0; e < 8; e++) {
        if (lane / 16 * 8 + e < live) *const_cast<float*>(at(outputs.out, e)) = values[e];
      }
    }
  }
}

// What the GEMV and the GEMMs share: finding a panel, and scaling whole rows to fit f16.
#pragma once
#include "unpacking.h"

constexpr int kPanelRows = formats::kLanePanelRows, kPanelTiles = 4, kUnitSteps = 4;

// Rows that are already in f16 are prefetched a step ahead, so a unit waits for memory only at its start.
#ifdef LS_SAFE
constexpr int kAhead = 0;  // the portable product needs those registers
#else
constexpr int kAhead = 1;
#endif

// The largest power of two that keeps `bound` under 2^15. Only exponents change, so the scale is undone exactly.
LS_DEVICE float scale_to_fit(float bound) {
  constexpr int kLowest = 127 - 64;  // smaller rows, such as those of zeros, are all scaled alike
  const int exponent = greater(int(bits_of(bound) >> 23 & 255), kLowest);
  return float_of(u32(2 * 127 + 14 - exponent) << 23);
}

LS_DEVICE float inverse_of_power(float scale) { return float_of((2 * 127 << 23) - bits_of(scale)); }

// The two factors of a gated unit. Comparisons clamp them, so that NaN stays NaN.
LS_DEVICE float gate_factor(const ls_activation& activation, float gate) {
  gate = gate > activation.limit ? activation.limit : gate;
  return gate * sigmoid(gate * multiply_add(activation.cubic * gate, gate, activation.linear));
}

LS_DEVICE float up_factor(const ls_activation& activation, float up) {
  return (absolute(up) > activation.limit ? (up < 0 ? -activation.limit : activation.limit) : up) + activation.offset;
}

// One of an op's panels.
struct Panel {
  ls_matrix matrix;
  int index;      // in its matrix
  int column;     // of its matrix's first output in the op's
  int first_row;  // of its matrix's input

  // Part 0 is the only one, or the gate; part 1 is the up projection.
  LS_DEVICE Panel(const matmul_outputs& outputs, int panel, int part) : index(panel), column(0) {
    int segment = part;
    LS_UNROLL for (int i = 0; i < LS_MAX_SEGMENTS - 1; i++) {
      const int rows = outputs.segments[i].outputs;
      if (!outputs.gated && segment == i && i + 1 < outputs.segment_count && index * kPanelRows >= rows) {
        index -= ceil_div(rows, kPanelRows);
        column += rows;
        segment++;
      }
    }
    matrix = outputs.segments[segment];
    first_row = segment * outputs.segment_rows;
  }

  template <class Format>
  LS_DEVICE const u8* weights(int expert, int width) const {
    return matrix.packed + expert * matrix.expert_bytes + index * formats::LaneUnit<Format>::panel_bytes(width);
  }
};

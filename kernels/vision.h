// What the CPU's and the GPU's vision kernels share. Include it after abi.h.
#pragma once
#include "batch.h"

// The four entries of the position table around a row's point.
struct TableCell {
  const float *upper, *lower;  // the left entry of each pair
  int right;                   // from there to the right one
  float down, across;          // the shares of the lower and the right entries

  LS_ANYWHERE TableCell(const ls_add_positions& op, int row) {
    const float y = op.points[2 * row], x = op.points[2 * row + 1];
    const int top = int(y), left = int(x);
    upper = op.table + (size_t(top) * op.side + left) * op.width;
    lower = upper + size_t(top + 1 < op.side) * op.side * op.width;
    right = left + 1 < op.side ? op.width : 0;
    down = y - float(top), across = x - float(left);
  }

  LS_ANYWHERE float at(int column) const {
    const auto between = [](float from, float to, float share) { return from + share * (to - from); };
    return between(between(upper[column], upper[right + column], across),
                   between(lower[column], lower[right + column], across), down);
  }
};

LS_ANYWHERE const float* embedded_row(const ls_embed_images& op, const ls_batch& batch, int row) {
  if (row_at(batch, row).y < 0) return op.x + size_t(row) * op.width;
  const ls_sequence& sequence = sequence_of(batch, row);
  return ring_row(op.ring, sequence.slot, position_of(sequence, row));
}

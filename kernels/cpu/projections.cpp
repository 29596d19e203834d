// Matmuls with their norm before and their epilogue after.
#include "matmul.h"
#include "vector_math.h"

namespace {

void fill(const Activations& input, const float* x, const ls_norm& norm, std::span<const ls_matrix> readers,
          ls_pool& pool) {
  pool.for_each(input.rows, [&](int row) { input.set_row(row, x + size_t(row) * input.width, norm, readers); });
}

int terms_of(const ls_project& op) { return op.precise ? 2 : 1; }

}  // namespace

size_t workspace_bytes(const ls_project& op, int rows) { return Activations::bytes(rows, op.width, terms_of(op)); }

void run(const ls_project& op, const Pass& pass) {
  const int rows = op.last_row ? 1 : pass.rows;
  const std::span segments(op.segments, op.segment_count);
  const Activations input(pass.workspace, rows, op.width, terms_of(op));
  fill(input, op.x + size_t(pass.rows - rows) * op.width, op.norm, segments, pass.pool);
  const int batch = kBatchRows / input.terms;
  int panels = 0, out_width = 0;
  for (const ls_matrix& matrix : segments) {
    panels += ceil_div(matrix.outputs, kPanelRows);
    out_width += matrix.outputs;
  }
  pass.pool.for_each(panels, [&](int panel) {
    const ls_matrix* matrix = op.segments;
    int column = 0;
    for (; panel * kPanelRows >= matrix->outputs; matrix++) {
      panel -= ceil_div(matrix->outputs, kPanelRows);
      column += matrix->outputs;
    }
    column += panel * kPanelRows;
    const int outputs = std::min(kPanelRows, matrix->outputs - panel * kPanelRows);
    PanelSums sums;
    for (int first = 0; first < rows; first += batch) {
      const int count = std::min(batch, rows - first);
      multiply_panel(*matrix, panel, input, first, count, sums);
      for (int row = 0; row < count; row++) {
        const size_t at = size_t(first + row) * out_width + column;
        if (op.add_to)
          for (int i = 0; i < outputs; i++) sums.rows[row][i] += op.add_to[at + i];
        std::copy_n(sums.rows[row], outputs, op.out + at);
      }
    }
  });
}

size_t workspace_bytes(const ls_swiglu& op, int rows) { return Activations::bytes(rows, op.width, 1); }

void run(const ls_swiglu& op, const Pass& pass) {
  const Activations input(pass.workspace, pass.rows, op.width, 1);
  fill(input, op.x, op.norm, std::array{op.gate, op.up}, pass.pool);
  pass.pool.for_each(ceil_div(op.gate.outputs, kPanelRows), [&](int panel) {
    const int outputs = std::min(kPanelRows, op.gate.outputs - panel * kPanelRows);
    PanelSums gate, up;
    for (int first = 0; first < pass.rows; first += kBatchRows) {
      const int count = std::min(kBatchRows, pass.rows - first);
      multiply_panel(op.gate, panel, input, first, count, gate);
      multiply_panel(op.up, panel, input, first, count, up);
      for (int row = 0; row < count; row++) {
        float* out = op.out + size_t(first + row) * op.gate.outputs + panel * kPanelRows;
        for (int i = 0; i < outputs; i += kLanes)
          store_some(out + i, outputs - i, silu(load<Floats>(gate.rows[row] + i)) * load<Floats>(up.rows[row] + i));
      }
    }
  });
}

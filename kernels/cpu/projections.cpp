// Matmuls fused with RMSNorm before, and a residual or SwiGLU after.
#include "matmul.h"
#include "vector_math.h"

namespace {

// The activations of an op's matrices: one copy for all, or one for each if they are rotated.
class Inputs {
 public:
  Inputs(std::span<const ls_matrix> readers, int rows, int width, int terms)
      : readers_(readers),
        copies_(std::ranges::any_of(readers, &ls_matrix::rotation) ? readers.size() : 1),
        rows_(rows),
        width_(width),
        terms_(terms) {}

  size_t bytes() const { return copies_ * Activations::bytes(rows_, width_, terms_); }

  void fill(const float* x, const ls_rms_norm& norm, const Pass& pass, bool last_row = false) {
    memory_ = static_cast<char*>(pass.workspace);
    pass.pool.for_each(copies_ * rows_, [&](int task) {
      const int copy = task / rows_, row = task % rows_;
      const float* own = x + size_t(input_row(pass.batch, last_row, row)) * width_;
      (*this)[copy].set_row(row, own, norm, copies_ > 1 ? readers_.subspan(copy, 1) : readers_);
    });
  }

  Activations operator[](int reader) const {
    return {memory_ + reader % copies_ * Activations::bytes(rows_, width_, terms_), rows_, width_, terms_};
  }

 private:
  const std::span<const ls_matrix> readers_;
  const int copies_, rows_, width_, terms_;
  char* memory_ = nullptr;
};

int terms_of(const ls_project& op) { return op.precise ? 2 : 1; }

// A panel's columns are a few lines in each row, which no processor sees coming. They arrive during the matmul.
void prefetch_columns(const float* first, size_t stride, int rows) {
  for (int row = 0; row < rows; row++)
    for (int i = 0; i < kPanelRows; i += 64 / sizeof(float)) __builtin_prefetch(first + row * stride + i);
}

// Comparisons clamp, so that NaN stays NaN.
LS_INLINE Floats activate(const ls_activation& form, Floats gate, Floats up) {
  const Floats limit = splat(form.limit);
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return gate / (1.0f + exp(-gate * (form.linear + form.cubic * gate * gate))) * (up + form.offset);
}

struct Pick {
  float peak;
  int panel;
};

// The best panel of each class, with the LS_DRAFT_HEAD_PICKS best of those first. Ties go to the first panel.
std::array<Pick, LS_DRAFT_HEAD_CLASSES> pick_panels(const float* estimates, int panels) {
  std::array<Pick, LS_DRAFT_HEAD_CLASSES> picks;
  for (int i = 0; i < LS_DRAFT_HEAD_CLASSES; i++) picks[i] = {-INFINITY, i};
  for (int panel = 0; panel < panels; panel++) {
    Pick& best = picks[panel % LS_DRAFT_HEAD_CLASSES];
    Floats peaks = splat(best.peak);
    for (int i = 0; i < kPanelRows; i += kLanes) peaks = max(load<Floats>(estimates + panel * kPanelRows + i), peaks);
    if (const float peak = max_lanes(peaks); peak > best.peak) best = {peak, panel};
  }
  std::nth_element(picks.begin(), picks.begin() + LS_DRAFT_HEAD_PICKS, picks.end(),
                   [](Pick a, Pick b) { return a.peak != b.peak ? a.peak > b.peak : a.panel < b.panel; });
  return picks;
}

void project_through_draft_head(const ls_project& op, const Activations& input, ls_pool& pool) {
  const size_t width = op.draft_head.outputs;
  const int panels = op.draft_head.outputs / kPanelRows;
  pool.for_each(panels, [&](int panel) { project_panel(op.draft_head, panel, input, nullptr, op.out, width); });
  for (int row = 0; row < input.rows; row++) {
    float* const out = op.out + row * width;
    const auto picks = pick_panels(out, panels);
    pool.for_each(LS_DRAFT_HEAD_PICKS, [&](int rank) {
      PanelSums sums;
      multiply_panel(op.segments[0], picks[rank].panel, input, row, 1, sums);
      std::copy_n(sums.rows[0], kPanelRows, out + picks[rank].panel * kPanelRows);
    });
  }
}

}  // namespace

void project_panel(const ls_matrix& matrix, int panel, const Activations& input, const float* add_to, float* out,
                   size_t stride) {
  const int batch = kBatchRows / input.terms, outputs = std::min(kPanelRows, matrix.outputs - panel * kPanelRows);
  PanelSums sums;
  for (int first = 0; first < input.rows; first += batch) {
    const int count = std::min(batch, input.rows - first);
    const size_t corner = first * stride + panel * kPanelRows;
    prefetch_columns(out + corner, stride, count);
    if (add_to) prefetch_columns(add_to + corner, stride, count);
    multiply_panel(matrix, panel, input, first, count, sums);
    for (int row = 0; row < count; row++) {
      for (int i = 0; i < outputs; i += kLanes) {
        const size_t at = corner + row * stride + i;
        const Floats sum = load<Floats>(sums.rows[row] + i);
        store_some(out + at, outputs - i, add_to ? sum + load_some(add_to + at, outputs - i) : sum);
      }
    }
  }
}

void swiglu_panel(const ls_matrix& gate, const ls_matrix& up, const ls_activation& activation, int panel,
                  const Activations& input, const Activations& up_input, float* out) {
  const int outputs = std::min(kPanelRows, gate.outputs - panel * kPanelRows);
  PanelSums gates, ups;
  for (int first = 0; first < input.rows; first += kBatchRows) {
    const int count = std::min(kBatchRows, input.rows - first);
    multiply_panel(gate, panel, input, first, count, gates);
    prefetch_columns(out + size_t(first) * gate.outputs + panel * kPanelRows, gate.outputs, count);
    multiply_panel(up, panel, up_input, first, count, ups);
    for (int row = 0; row < count; row++) {
      float* columns = out + size_t(first + row) * gate.outputs + panel * kPanelRows;
      for (int i = 0; i < outputs; i += kLanes)
        store_some(columns + i, outputs - i,
                   activate(activation, load<Floats>(gates.rows[row] + i), load<Floats>(ups.rows[row] + i)));
    }
  }
}

size_t workspace_bytes(const ls_project& op, int rows) {
  return Inputs(std::span(op.segments, op.segment_count), rows, op.width, terms_of(op)).bytes();
}

void run(const ls_project& op, const Pass& pass) {
  const std::span segments(op.segments, op.segment_count);
  const ls_matrix heads[] = {op.draft_head, op.segments[0]};
  Inputs inputs(op.draft_head.packed ? std::span<const ls_matrix>(heads) : segments,
                output_rows(pass.batch, op.last_row), op.width, terms_of(op));
  inputs.fill(op.x, op.norm, pass, op.last_row);
  if (op.draft_head.packed) return project_through_draft_head(op, inputs[0], pass.pool);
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
    project_panel(*matrix, panel, inputs[matrix - op.segments], op.add_to ? op.add_to + column : nullptr,
                  op.out + column, out_width);
  });
}

size_t workspace_bytes(const ls_swiglu& op, int rows) {
  return Inputs(std::array{op.gate, op.up}, rows, op.width, 1).bytes();
}

void run(const ls_swiglu& op, const Pass& pass) {
  const std::array matrices{op.gate, op.up};
  Inputs inputs(matrices, pass.rows, op.width, 1);
  inputs.fill(op.x, op.norm, pass);
  pass.pool.for_each(ceil_div(op.gate.outputs, kPanelRows), [&](int panel) {
    swiglu_panel(op.gate, op.up, op.activation, panel, inputs[0], inputs[1], op.out);
  });
}

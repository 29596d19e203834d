// What only a vision tower needs, and the op that gives its output to the language model.
#include "vector_math.h"

// After the ABI.
#include "../vision.h"

void run(const ls_layer_norm& op, const Pass& pass) {
  pass.pool.for_each(pass.rows, [&](int row) {
    const float* const x = op.x + size_t(row) * op.width;
    float* const out = op.out + size_t(row) * op.width;
    Floats sums{};
    for (int i = 0; i < op.width; i += kLanes) sums += load_some(x + i, op.width - i);
    const float mean = sum_lanes(sums) / float(op.width);
    for (int i = 0; i < op.width; i++) out[i] = x[i] - mean;
    const float scale = 1 / std::sqrt(sum_of_squares(out, op.width) / float(op.width) + op.epsilon);
    for (int i = 0; i < op.width; i++) out[i] = out[i] * scale * op.weight[i] + op.bias[i];
  });
}

void run(const ls_pad_heads& op, const Pass& pass) {
  pass.pool.for_each(pass.rows, [&](int row) {
    for (size_t head = size_t(row) * op.heads; head < size_t(row + 1) * op.heads; head++) {
      float* const out = op.out + head * op.out_size;
      std::fill(std::copy_n(op.x + head * op.size, std::min(op.size, op.out_size), out), out + op.out_size, 0.0f);
    }
  });
}

void run(const ls_add_positions& op, const Pass& pass) {
  pass.pool.for_each(pass.rows, [&](int row) {
    const TableCell cell(op, row);
    const size_t start = size_t(row) * op.width;
    for (int i = 0; i < op.width; i++) op.out[start + i] = op.x[start + i] + cell.at(i);
  });
}

void run(const ls_embed_images& op, const Pass& pass) {
  pass.pool.for_each(pass.rows, [&](int row) {
    std::copy_n(embedded_row(op, pass.batch, row), op.width, op.out + size_t(row) * op.width);
  });
}

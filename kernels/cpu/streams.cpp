// Hyper-connections: several residual streams, side by side in a row.
#include "vector_math.h"

void run(const ls_mix_streams& op, const Pass& pass) {
  const int size = op.width / op.streams;
  pass.pool.for_each(pass.rows, [&](int row) {
    for (int i = 0; i < size; i += kLanes) {
      Floats sum{};
      for (int stream = 0; stream < op.streams; stream++) {
        const size_t at = size_t(row) * op.width + stream * size + i;
        const Floats values = load_some(op.x + at, size - i);
        sum += op.gates ? values * sigmoid(load_some(op.gates + at, size - i)) : values;
      }
      store_some(op.out + size_t(row) * size + i, size - i, sum / float(op.streams));
    }
  });
}

void run(const ls_add_to_streams& op, const Pass& pass) {
  pass.pool.for_each(pass.rows, [&](int row) {
    const float* x = op.x + size_t(row) * op.width;
    for (int stream = 0; stream < op.streams; stream++) {
      const float gate = op.gates ? 2 * sigmoid(op.gates[size_t(row + 1) * op.gate_width - op.streams + stream]) : 1;
      const size_t at = (size_t(row) * op.streams + stream) * op.width;
      for (int i = 0; i < op.width; i++) op.out[at + i] = (op.add_to ? op.add_to[at + i] : 0) + gate * x[i];
    }
  });
}

void run(const ls_gate_streams& op, const Pass& pass) {
  pass.pool.for_each(pass.rows * op.streams, [&](int task) {
    const size_t at = size_t(task) * op.width;
    const float score = dot(op.queries + at, op.keys + at, op.width) / std::sqrt(float(op.width));
    const float root = std::sqrt(std::max(std::abs(score), 1e-6f));
    const float gate = sigmoid(score == 0 ? 0 : std::copysign(root, score));
    const float* x = op.x + size_t(task / op.streams) * op.width;
    for (int i = 0; i < op.width; i++) op.out[at + i] = gate * x[i];
  });
}

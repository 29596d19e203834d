// Gated DeltaNet. A head's state is [block of 32 value columns][key][32]; the columns never mix, so a block stays in
// the L1 cache for a run of positions.
#include "vector_math.h"

namespace {

constexpr int kColumns = 32, kVectors = kColumns / kLanes;
constexpr int kRunPositions = 16;

// What one position does to one head.
struct Step {
  alignas(64) float query[LS_MAX_DELTA_SIZE], key[LS_MAX_DELTA_SIZE], value[LS_MAX_DELTA_SIZE];
  float decay, beta;
};

int channels_of(const ls_recurrence& layer) { return (2 * layer.key_heads + layer.value_heads) * layer.size; }

// One value head of one sequence, taken through the replayed positions and then its rows, with the same arithmetic.
class Head {
 public:
  Head(const ls_delta_rule& op, const ls_sequence& sequence, int head)
      : op_(op),
        layer_(op.recurrence),
        sequence_(sequence),
        head_(head),
        size_(layer_.size),
        channels_(channels_of(layer_)) {}

  void advance() {
    const int start = sequence_.context - sequence_.replayed, end = sequence_.context + sequence_.rows;
    float* stored = layer_.state + size_t(sequence_.slot * layer_.value_heads + head_) * size_ * size_;
    if (start == 0)
      std::fill_n(state_, size_ * size_, 0.0f);
    else
      std::copy_n(stored, size_ * size_, state_);
    walk(start, end - sequence_.pending);
    if (end - sequence_.pending > start) std::copy_n(state_, size_ * size_, stored);
    walk(end - sequence_.pending, end);
    for (int row = 0; row < sequence_.rows; row++) gate(row);
  }

 private:
  const float* inputs_at(int position) const {
    if (position < sequence_.context) return ring_row(layer_.records, sequence_.slot, position);
    return op_.x + size_t(sequence_.first_row + position - sequence_.context) * op_.width;
  }

  float* output_at(int row) const {
    return op_.out + (size_t(sequence_.first_row + row) * layer_.value_heads + head_) * size_;
  }

  void convolve(int position, int channel, float* out) const {
    std::fill_n(out, size_, 0.0f);
    for (int tap = std::max(0, layer_.taps - 1 - position); tap < layer_.taps; tap++) {
      const float* inputs = inputs_at(position - (layer_.taps - 1) + tap) + channel;
      const float* weights = layer_.convolution + tap * channels_ + channel;
      for (int i = 0; i < size_; i += kLanes)
        store(out + i, multiply_add(load<Floats>(weights + i), load<Floats>(inputs + i), load<Floats>(out + i)));
    }
    for (int i = 0; i < size_; i += kLanes) store(out + i, silu(load<Floats>(out + i)));
  }

  void l2_normalize(float* vector, float length) const {
    const float scale = length / std::sqrt(sum_of_squares(vector, size_) + layer_.norm.epsilon);
    for (int i = 0; i < size_; i++) vector[i] *= scale;
  }

  void prepare(int position, Step& step) const {
    const int key_head = head_ % layer_.key_heads;
    convolve(position, key_head * size_, step.query);
    convolve(position, (layer_.key_heads + key_head) * size_, step.key);
    convolve(position, (2 * layer_.key_heads + head_) * size_, step.value);
    l2_normalize(step.query, 1 / std::sqrt(float(size_)));
    l2_normalize(step.key, 1);
    const int width = position < sequence_.context ? layer_.records.width : op_.width;
    const float* betas = inputs_at(position) + width - 2 * layer_.value_heads;
    const float alpha = betas[layer_.value_heads + head_] + layer_.decay_bias[head_];
    step.beta = sigmoid(betas[head_]);
    step.decay = std::exp(layer_.decay_rates[head_] * (alpha > 20 ? alpha : std::log1p(std::exp(alpha))));
  }

  // `out` is null for a replayed position.
  void update(const Step& step, int column, float* out) {
    float* const block = state_ + column * size_;
    Floats deltas[kVectors] = {}, outputs[kVectors] = {};
    for (int key = 0; key < size_; key++) {
      LS_UNROLL for (int i = 0; i < kVectors; i++) {
        deltas[i] = multiply_add(load<Floats>(block + key * kColumns + i * kLanes), splat(step.key[key]), deltas[i]);
      }
    }
    LS_UNROLL for (int i = 0; i < kVectors; i++) {
      deltas[i] = step.beta * (load<Floats>(step.value + column + i * kLanes) - step.decay * deltas[i]);
    }
    const Floats decay = splat(step.decay);
    for (int key = 0; key < size_; key++) {
      const Floats key_part = splat(step.key[key]), query_part = splat(step.query[key]);
      LS_UNROLL for (int i = 0; i < kVectors; i++) {
        float* cell = block + key * kColumns + i * kLanes;
        const Floats updated = multiply_add(deltas[i], key_part, load<Floats>(cell) * decay);
        store(cell, updated);
        outputs[i] = multiply_add(updated, query_part, outputs[i]);
      }
    }
    if (out) std::memcpy(out + column, outputs, sizeof outputs);
  }

  void walk(int start, int end) {
    Step steps[kRunPositions];
    for (; start < end; start += kRunPositions) {
      const int count = std::min(kRunPositions, end - start), first_row = start - sequence_.context;
      for (int i = 0; i < count; i++) prepare(start + i, steps[i]);
      for (int column = 0; column < size_; column += kColumns)
        for (int i = 0; i < count; i++)
          update(steps[i], column, first_row + i < 0 ? nullptr : output_at(first_row + i));
    }
  }

  void gate(int row) const {
    const float* gates = inputs_at(sequence_.context + row) + channels_ + head_ * size_;
    float normed[LS_MAX_DELTA_SIZE];
    rms_norm(output_at(row), size_, layer_.norm, normed);
    for (int i = 0; i < size_; i += kLanes) {
      const Floats z = load<Floats>(gates + i);
      store(output_at(row) + i, load<Floats>(normed + i) * (layer_.sigmoid_gate ? sigmoid(z) : silu(z)));
    }
  }

  const ls_delta_rule& op_;
  const ls_recurrence& layer_;
  const ls_sequence& sequence_;
  const int head_, size_, channels_;
  alignas(64) float state_[LS_MAX_DELTA_SIZE * LS_MAX_DELTA_SIZE];
};

}  // namespace

void run(const ls_delta_rule& op, const Pass& pass) {
  const ls_recurrence& layer = op.recurrence;
  const int heads = layer.value_heads, channels = channels_of(layer), gates = 2 * heads;
  pass.pool.for_each(pass.batch.sequence_count * heads,
                     [&](int task) { Head(op, pass.batch.sequences[task / heads], task % heads).advance(); });
  for (const ls_sequence& sequence : pass.sequences()) {
    for (int i = std::max(0, sequence.rows - sequence.pending - (layer.taps - 1)); i < sequence.rows; i++) {
      const float* inputs = op.x + size_t(sequence.first_row + i) * op.width;
      float* record = ring_row(layer.records, sequence.slot, sequence.context + i);
      std::copy_n(inputs, channels, record);
      std::copy_n(inputs + op.width - gates, gates, record + channels);
    }
  }
}

void run(const ls_commit_state& op, const Pass& pass) { run(ls_delta_rule{nullptr, 0, op.recurrence, nullptr}, pass); }

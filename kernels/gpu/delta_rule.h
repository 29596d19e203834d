// Gated DeltaNet. A workgroup keeps one value head's state in registers from its first position to its last: eight
// lanes share two value columns, and take the keys in fours. Sixteen positions at a time are convolved side by side, a
// wave to each, then run through the state in order, and then normed and gated side by side again.
#pragma once
#include "waves.h"

constexpr int kRunPositions = 16, kKeyLanes = 8, kKeyQuads = LS_MAX_DELTA_SIZE / (4 * kKeyLanes);
constexpr int kLaneValues = LS_MAX_DELTA_SIZE / 32;

// What one position does to one head. A head smaller than the largest is padded with zeros.
struct alignas(16) DeltaStep {
  float query[LS_MAX_DELTA_SIZE], key[LS_MAX_DELTA_SIZE];
  float value[LS_MAX_DELTA_SIZE];  // and then the output
  float decay, beta;
};

// A wave's work on one position of one head.
class DeltaPosition {
 public:
  LS_DEVICE DeltaPosition(const ls_delta_rule& op, const ls_span& span, int head, int position)
      : op_(op), layer_(op.recurrence), span_(span), head_(head), position_(position) {}

  LS_DEVICE void prepare(DeltaStep& step) const {
    const int key_head = head_ % layer_.key_heads;
    convolve(key_head, fast_rsqrt(float(layer_.size)), step.query);
    convolve(layer_.key_heads + key_head, 1, step.key);
    convolve(2 * layer_.key_heads + head_, 0, step.value);
    if (lane_id() > 0) return;
    const int width = position_ < span_.position ? layer_.records.width : op_.width;
    const float* betas = inputs_at(position_) + width - 2 * layer_.value_heads;
    const float alpha = betas[layer_.value_heads + head_] + layer_.decay_bias[head_];
    const float softplus = alpha > 20 ? alpha : kLn2 * fast_log2(1 + fast_exp(alpha));
    step.beta = sigmoid(betas[head_]);
    step.decay = fast_exp(layer_.decay_rates[head_] * softplus);
  }

  LS_DEVICE void gate(const DeltaStep& step) const {
    const int size = layer_.size;
    const float factor = norm_factor(layer_.norm, wave_sum(squares_from(step.value, size, lane_id(), 32)), size);
    const float* gates = inputs_at(position_) + channels() + head_ * size;
    float* out = op_.out + (u64(position_ - span_.position) * layer_.value_heads + head_) * size;
    for (int i = lane_id(); i < size; i += 32) out[i] = step.value[i] * factor * layer_.norm.weight[i] * silu(gates[i]);
  }

  // Each head keeps its own channels, and the first heads those of the queries and keys.
  LS_DEVICE void record() const {
    const float* inputs = inputs_at(position_);
    float* record = ring_row(layer_.records, position_);
    for (int i = lane_id(); i < layer_.size; i += 32) {
      const int own = head_ * layer_.size + i, keys_at = layer_.key_heads * layer_.size;
      record[2 * keys_at + own] = inputs[2 * keys_at + own];
      if (head_ < layer_.key_heads) record[own] = inputs[own], record[keys_at + own] = inputs[keys_at + own];
    }
    const int gate = lane_id() * layer_.value_heads + head_;
    if (lane_id() < 2) record[channels() + gate] = inputs[op_.width - 2 * layer_.value_heads + gate];
  }

 private:
  LS_DEVICE int channels() const { return (2 * layer_.key_heads + layer_.value_heads) * layer_.size; }

  LS_DEVICE const float* inputs_at(int position) const {
    if (position < span_.position) return ring_row(layer_.records, position);
    return op_.x + u64(position - span_.position) * op_.width;
  }

  // Of the channels of one head among all three kinds. A length of 0 leaves it as it comes.
  LS_DEVICE void convolve(int head, float length, float* out) const {
    float values[kLaneValues] = {}, squares = 0;
    LS_UNROLL for (int tap = 0; tap < LS_MAX_TAPS; tap++) {
      const int position = position_ - (layer_.taps - 1) + tap;
      if (tap >= layer_.taps || position < 0) continue;
      const float* inputs = inputs_at(position) + head * layer_.size;
      const float* weights = layer_.convolution + tap * channels() + head * layer_.size;
      LS_UNROLL for (int i = 0; i < kLaneValues; i++) {
        const int channel = lesser(32 * i, layer_.size - 32) + lane_id();
        values[i] = multiply_add(weights[channel], inputs[channel], values[i]);
      }
    }
    LS_UNROLL for (int i = 0; i < kLaneValues; i++) {
      values[i] = 32 * i < layer_.size ? silu(values[i]) : 0;
      squares = multiply_add(values[i], values[i], squares);
    }
    const float scale = length == 0 ? 1 : length * fast_rsqrt(wave_sum(squares) + layer_.norm.epsilon);
    LS_UNROLL for (int i = 0; i < kLaneValues; i++) out[32 * i + lane_id()] = values[i] * scale;
  }

  const ls_delta_rule& op_;
  const ls_recurrence& layer_;
  const ls_span& span_;
  const int head_, position_;
};

// A thread's part of the state. In memory that is [head][four keys][column][thread].
class StatePart {
 public:
  LS_DEVICE StatePart(const ls_recurrence& layer, int head, bool fresh)
      : stored_(reinterpret_cast<Floats4*>(layer.state + u64(head) * layer.size * layer.size) + thread_id()),
        size_(layer.size) {
    LS_UNROLL for (int i = 0; i < 2 * kKeyQuads; i++) cells_[i] =
        fresh || !exists(i) ? Floats4{} : stored_[i * 4 * size_];
  }

  LS_DEVICE void store() const {
    LS_UNROLL for (int i = 0; i < 2 * kKeyQuads; i++) {
      if (exists(i)) stored_[i * 4 * size_] = cells_[i];
    }
  }

  LS_DEVICE void update(DeltaStep& step, bool with_output) {
    const int column = thread_id() / kKeyLanes * 2;
    const float decay = step.decay, beta = step.beta, values[2] = {step.value[column], step.value[column + 1]};
    Floats4 keys[kKeyQuads];
    read(step.key, keys);
    LS_UNROLL for (int side = 0; side < 2; side++) {
      const float delta = beta * (values[side] - decay * dot(keys, side));
      LS_UNROLL for (int i = 0; i < 4 * kKeyQuads; i++) {
        Floats4& cell = cells_[i / 4 * 2 + side];
        cell[i % 4] = multiply_add(delta, keys[i / 4][i % 4], cell[i % 4] * decay);
      }
    }
    if (!with_output) return;
    read(step.query, keys);
    const float first = dot(keys, 0), second = dot(keys, 1);
    wave_barrier();
    if (thread_id() % kKeyLanes == 0) step.value[column] = first, step.value[column + 1] = second;
  }

 private:
  LS_DEVICE bool exists(int cell) const { return cell / 2 * 4 * kKeyLanes < size_; }

  static LS_DEVICE void read(const float* vector, Floats4 (&quads)[kKeyQuads]) {
    LS_UNROLL for (int i = 0; i < kKeyQuads; i++) {
      quads[i] = reinterpret_cast<const Floats4*>(vector)[i * kKeyLanes + thread_id() % kKeyLanes];
    }
  }

  LS_DEVICE float dot(const Floats4 (&quads)[kKeyQuads], int side) const {
    float sum = 0;
    LS_UNROLL for (int i = 0; i < 4 * kKeyQuads; i++) {
      sum = multiply_add(cells_[i / 4 * 2 + side][i % 4], quads[i / 4][i % 4], sum);
    }
    return wave_sum<kKeyLanes>(sum);
  }

  Floats4* const stored_;
  const int size_;
  Floats4 cells_[2 * kKeyQuads];
};

LS_DEVICE void record_latest(const ls_delta_rule& op, const ls_span& span) {
  const int first = greater(0, span.rows - span.pending - (op.recurrence.taps - 1));
  for (int row = first + wave_id(); row < span.rows; row += op.recurrence.size / 8)
    DeltaPosition(op, span, group_x(), span.position + row).record();
}

// Grid: value heads, of four threads for each value of a head.
LS_KERNEL(4 * LS_MAX_DELTA_SIZE) void delta_rule(const delta_rule_arguments args) {
  LS_SHARED DeltaStep steps[kRunPositions];
  const ls_delta_rule& op = args.op;
  const ls_span span = *args.span;
  const int head = group_x(), waves = op.recurrence.size / 8;
  const int start = span.position - span.replayed, end = span.position + span.rows;
  StatePart state(op.recurrence, head, start == 0);
  LS_ROLLED for (int first = start; first < end; first += kRunPositions) {
    const int count = lesser(kRunPositions, end - first);
    for (int i = wave_id(); i < count; i += waves) DeltaPosition(op, span, head, first + i).prepare(steps[i]);
    barrier();
    LS_ROLLED for (int i = 0; i < count; i++) {
      state.update(steps[i], first + i >= span.position);
      if (first + i + 1 == end - span.pending) state.store();
    }
    barrier();
    // The wave that gates a step is the one that prepares it next.
    for (int i = wave_id(); i < count; i += waves)
      if (first + i >= span.position) DeltaPosition(op, span, head, first + i).gate(steps[i]);
    wave_barrier();
  }
  if (args.records) record_latest(op, span);
}

// Grid: as delta_rule.
LS_KERNEL(4 * LS_MAX_DELTA_SIZE) void record_inputs(const record_inputs_arguments args) {
  record_latest(args.op, *args.span);
}

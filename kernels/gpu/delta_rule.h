// Gated DeltaNet. A workgroup keeps one value head's state in registers from its first position to its last: eight
// lanes share two value columns, and take the key dimensions in fours. Sixteen positions at a time are convolved in
// parallel, a wave to each, then run through the state in order, and then get RMSNorm and the gate in parallel again.
#pragma once
#include "waves.h"

constexpr int kRunPositions = 16, kKeyLanes = 8, kKeyQuads = LS_MAX_DELTA_SIZE / (4 * kKeyLanes);
static_assert(LS_MAX_DELTA_SIZE == 4 * 32, "a lane takes four of a head's channels");

// What one position does to one head. A head smaller than the largest is padded with zeros.
struct alignas(16) DeltaStep {
  float query[LS_MAX_DELTA_SIZE], key[LS_MAX_DELTA_SIZE];
  float value[LS_MAX_DELTA_SIZE];  // and then the output
  float decay, beta;
};

// A wave's work on one position of one head. Lanes past the end of a small head repeat its last channels.
class DeltaPosition {
 public:
  LS_DEVICE DeltaPosition(const ls_delta_rule& op, const ls_sequence& sequence, int head, int position)
      : op_(op),
        layer_(op.recurrence),
        sequence_(sequence),
        slot_(here_uniform(sequence.slot)),
        head_(here_uniform(head)),
        position_(position),
        lane_(fresh_lane()),
        size_(here_uniform(layer_.size)),
        taps_(here_uniform(layer_.taps)) {}

  LS_DEVICE void prepare(DeltaStep& step) const {
    LS_MARK("prepare", 0);
    const float* taps[LS_MAX_TAPS];  // oldest first; one that does not exist is any row
    LS_UNROLL for (int tap = 0; tap < LS_MAX_TAPS; tap++) {
      taps[tap] = inputs_at(has_tap(tap) ? position_ - (taps_ - 1) + tap : position_);
    }
    const int key_head = head_ % layer_.key_heads,
              width = position_ < sequence_.context ? layer_.records.width : op_.width;
    const float* betas = inputs_at(position_) + width - 2 * layer_.value_heads;
    const float beta = betas[head_], alpha = betas[layer_.value_heads + head_] + layer_.decay_bias[head_];
    const float rate = layer_.decay_rates[head_];
    store(step.query, l2_normalized(convolve(taps, key_head), fast_rsqrt(float(size_))));
    store(step.key, l2_normalized(convolve(taps, layer_.key_heads + key_head), 1));
    store(step.value, convolve(taps, 2 * layer_.key_heads + head_));
    if (lane_ > 0) return;
    step.beta = sigmoid(beta);
    step.decay = fast_exp(rate * (alpha > 20 ? alpha : kLn2 * fast_log2(1 + fast_exp(alpha))));
  }

  LS_DEVICE void gate(const DeltaStep& step) const {
    LS_MARK("gate", 0);
    const Floats4 gates = read(inputs_at(position_) + channels() + head_ * size_), weights = read(layer_.norm.weight);
    Floats4 values = read(step.value);
    const float factor = norm_factor(layer_.norm, squares(values), size_);
    LS_UNROLL for (int i = 0; i < 4; i++) values[i] = values[i] * factor * weights[i] * silu(gates[i]);
    if (inside()) store(op_.out + (u64(row_of(position_)) * layer_.value_heads + head_) * size_, values);
  }

  // Saves the inputs for replay. Each value head saves its own channels, and the first key_heads also q and k.
  LS_DEVICE void record() const {
    const float* inputs = inputs_at(position_);
    float* record = record_at(position_);
    const int own = head_ * size_, keys_at = layer_.key_heads * size_;
    const int gate = lane_ % 2 * layer_.value_heads + head_;
    const Floats4 query = read(inputs + own), key = read(inputs + keys_at + own),
                  value = read(inputs + 2 * keys_at + own);
    const float beta_or_alpha = inputs[op_.width - 2 * layer_.value_heads + gate];
    if (!inside()) return;
    store(record + 2 * keys_at + own, value);
    if (head_ < layer_.key_heads) store(record + own, query), store(record + keys_at + own, key);
    if (lane_ < 2) record[channels() + gate] = beta_or_alpha;
  }

 private:
  LS_DEVICE int channels() const { return (2 * layer_.key_heads + layer_.value_heads) * size_; }
  LS_DEVICE int row_of(int position) const { return sequence_.first_row + position - sequence_.context; }
  LS_DEVICE bool inside() const { return 4 * lane_ < size_; }
  LS_DEVICE bool has_tap(int tap) const { return tap < taps_ && position_ + tap >= taps_ - 1; }

  // Each slot has its own records, as it has its own state, so the ring's stride need not take a register.
  LS_DEVICE float* record_at(int position) const {
    const ls_ring& ring = layer_.records;
    return ring_row({ring.buffer, ring.rows, ring.width, ring.rows}, slot_, position);
  }

  LS_DEVICE const float* inputs_at(int position) const {
    if (position < sequence_.context) return record_at(position);
    return op_.x + u64(row_of(position)) * op_.width;
  }

  // A value at a time, as rows are not aligned. AMD's cards take the four in one instruction all the same.
  LS_DEVICE Floats4 read(const float* head) const {
    const float* own = at_byte<float>(head, 4 * u32(lesser(4 * lane_, size_ - 4)));
    return Floats4{own[0], own[1], own[2], own[3]};
  }

  LS_DEVICE void store(float* head, Floats4 values) const {
    LS_UNROLL for (int i = 0; i < 4; i++) head[4 * lane_ + i] = values[i];
  }

  LS_DEVICE float squares(Floats4 values) const {
    float sum = 0;
    LS_UNROLL for (int i = 0; i < 4; i++) sum = multiply_add(values[i], values[i], sum);
    return wave_sum(inside() ? sum : 0);
  }

  LS_DEVICE Floats4 l2_normalized(Floats4 values, float length) const {
    const float scale = length * fast_rsqrt(squares(values) + layer_.norm.epsilon);
    LS_UNROLL for (int i = 0; i < 4; i++) values[i] *= scale;
    return values;
  }

  // The causal convolution and SiLU. `head` counts through those of q, then k, then v.
  LS_DEVICE Floats4 convolve(const float* (&taps)[LS_MAX_TAPS], int head) const {
    Floats4 inputs[LS_MAX_TAPS], weights[LS_MAX_TAPS], values{};
    LS_UNROLL for (int tap = 0; tap < LS_MAX_TAPS; tap++) {
      inputs[tap] = read(taps[tap] + head * size_);
      weights[tap] = read(layer_.convolution + lesser(tap, taps_ - 1) * channels() + head * size_);
    }
    keep_order();
    LS_UNROLL for (int i = 0; i < 4 * LS_MAX_TAPS; i++) {
      const float sum = multiply_add(weights[i / 4][i % 4], inputs[i / 4][i % 4], values[i % 4]);
      values[i % 4] = has_tap(i / 4) ? sum : values[i % 4];
    }
    LS_UNROLL for (int i = 0; i < 4; i++) values[i] = silu(inside() ? values[i] : 0);
    return values;
  }

  const ls_delta_rule& op_;
  const ls_recurrence& layer_;
  const ls_sequence& sequence_;
  const int slot_, head_, position_, lane_, size_, taps_;
};

// A thread's part of the state. In memory that is [slot][head][four keys][column][thread].
class StatePart {
 public:
  LS_DEVICE StatePart(const ls_recurrence& layer, int slot, int head, bool fresh)
      : stored_(
            reinterpret_cast<Floats4*>(layer.state + u64(slot * layer.value_heads + head) * layer.size * layer.size) +
            thread_id()),
        size_(layer.size) {
    LS_UNROLL for (int i = 0; i < 2 * kKeyQuads; i++) cells_[i] =
        fresh || !exists(i) ? Floats4{} : stored_[i * 4 * size_];
  }

  LS_DEVICE void store() const {
    const int size = here_uniform(size_);
    LS_UNROLL for (int i = 0; i < 2 * kKeyQuads; i++) {
      if (exists(i)) stored_[i * 4 * size] = cells_[i];
    }
  }

  LS_DEVICE void update(DeltaStep& step, bool with_output) {
    LS_MARK("update", 0);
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
    LS_MARK("output", 0);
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

LS_DEVICE void record_latest(const ls_delta_rule& op, const ls_sequence& sequence) {
  const int first = greater(0, sequence.rows - sequence.pending - (op.recurrence.taps - 1));
  for (int row = first + wave_id(); row < sequence.rows; row += op.recurrence.size / 8)
    DeltaPosition(op, sequence, group_x(), sequence.context + row).record();
}

// Grid: value heads, sequences. A workgroup has four threads for each dimension of a head.
LS_KERNEL(4 * LS_MAX_DELTA_SIZE) void delta_rule(const delta_rule_arguments args) {
  LS_SHARED DeltaStep steps[kRunPositions];
  const ls_delta_rule& op = args.op;
  if (group_y() >= args.batch->sequence_count) return;
  const ls_sequence sequence = args.batch->sequences[group_y()];
  if (op.x && sequence.rows == 0) return;  // without inputs the op only replays, and always has no rows
  const int head = group_x(), waves = op.recurrence.size / 8;
  const int start = sequence.context - sequence.replayed, end = sequence.context + sequence.rows;
  StatePart state(op.recurrence, sequence.slot, head, start == 0);
  LS_ROLLED for (int first = start; first < end; first += kRunPositions) {
    const int count = lesser(kRunPositions, end - first);
    for (int i = wave_id(); i < count; i += waves) DeltaPosition(op, sequence, head, first + i).prepare(steps[i]);
    barrier();
    LS_ROLLED for (int i = 0; i < count; i++) {
      state.update(steps[i], first + i >= sequence.context);
      if (first + i + 1 == end - sequence.pending) state.store();
    }
    barrier();
    // The wave that gates a step is the one that prepares it next.
    for (int i = wave_id(); i < count; i += waves)
      if (first + i >= sequence.context) DeltaPosition(op, sequence, head, first + i).gate(steps[i]);
    wave_barrier();
  }
  if (args.records) record_latest(op, sequence);
}

// Grid: as delta_rule.
LS_KERNEL(4 * LS_MAX_DELTA_SIZE) void record_inputs(const record_inputs_arguments args) {
  if (group_y() >= args.batch->sequence_count) return;
  const ls_sequence sequence = args.batch->sequences[group_y()];
  record_latest(args.op, sequence);
}

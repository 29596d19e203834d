// Gated DeltaNet. A workgroup keeps one value head's state in registers from its first position to its last. It takes
// a run of positions at a time, a wave to each: they are convolved in parallel, go through the state in order, and get
// RMSNorm and the gate in parallel again. The next run's inputs are on their way meanwhile.
//
// To load the compute units evenly, a long prefill halves each head by position, and the state passes through memory
// as it does between passes. Halves by column would each convolve q and k, and the norm would need a pass of its own.
#pragma once
#include "gemv_rows.h"

constexpr int kMostRunPositions = LS_MAX_DELTA_SIZE / 8;
static_assert(LS_MAX_DELTA_SIZE == 4 * 32, "a lane takes four of a head's channels");

// What one position does to one head. The q and k of a head smaller than the largest are padded with zeros.
struct alignas(16) DeltaStep {
  Floats4 query[32], key[32];
  float value[LS_MAX_DELTA_SIZE];  // and then the output
  float decay, beta;
};

// A lane's four channels of q, k and v, for each tap of the convolution. The last tap is the position's own.
using DeltaTaps = Floats4[3][LS_MAX_TAPS];

// A lane's part of one position's inputs, before any arithmetic.
struct DeltaInputs {
  DeltaTaps taps;
  Floats4 gates;
  float beta, alpha;

  // One wait for all of it, on every path. Else the compiler may wait again among the loads of the next position.
  LS_DEVICE void arrive() {
    LS_UNROLL for (int i = 0; i < 3 * LS_MAX_TAPS; i++) taps[i % 3][i / 3] = here(taps[i % 3][i / 3]);
    gates = here(gates), beta = here(beta), alpha = here(alpha);
  }
};

// A wave's work on single positions of one head. Lanes past the end of a small head repeat its last channels.
class DeltaHead {
 public:
  LS_DEVICE DeltaHead(const ls_delta_rule& op, const ls_sequence& sequence, int head)
      : op_(op), layer_(op.recurrence), sequence_(sequence), head_(head), key_head_(head % layer_.key_heads) {}

  LS_DEVICE void load_weights() {
    const float* rows[LS_MAX_TAPS];
    LS_UNROLL for (int tap = 0; tap < LS_MAX_TAPS; tap++) {
      rows[tap] = layer_.convolution + greater(0, tap - (LS_MAX_TAPS - layer_.taps)) * channels();
    }
    read_taps(rows, weights_);
    norm_weights_ = read(layer_.norm.weight, own_bytes());
    rate_ = layer_.decay_rates[head_], bias_ = layer_.decay_bias[head_];
    silu_ = here(layer_.sigmoid_gate ? 0.0f : 1.0f);
  }

  // A tap that does not exist reads the position's own row. One that is replayed has no gates, and reads its v.
  LS_DEVICE void load(int position, DeltaInputs& inputs) const {
    const float* rows[LS_MAX_TAPS];
    LS_UNROLL for (int tap = 0; tap < LS_MAX_TAPS; tap++) {
      rows[tap] = inputs_at(has_tap(position, tap) ? position - (LS_MAX_TAPS - 1 - tap) : position);
    }
    LS_MARK("load", 0);
    read_taps(rows, inputs.taps);
    const float* row = rows[LS_MAX_TAPS - 1];
    const bool replayed = position < sequence_.context;
    inputs.gates = read(row, own_bytes() + 4 * (replayed ? first_channel(2) : channels() + head_ * layer_.size));
    const float* betas = row + (replayed ? layer_.records.width : op_.width) - 2 * layer_.value_heads + head_;
    inputs.beta = betas[0], inputs.alpha = betas[layer_.value_heads];
  }

  // Returns what the normalized output is to be multiplied by.
  LS_DEVICE Floats4 prepare(int position, DeltaInputs& inputs, DeltaStep& step) const {
    if (!has_tap(position, 0)) {
      LS_MARK("rare", 0);
      LS_UNROLL for (int i = 0; i < 3 * (LS_MAX_TAPS - 1); i++) {
        if (!has_tap(position, i / 3)) inputs.taps[i % 3][i / 3] = Floats4{};
      }
    }
    LS_MARK("prepare", 0);
    step.query[lane_id()] = l2_normalized(convolve(inputs, 0), fast_rsqrt(float(layer_.size)));
    step.key[lane_id()] = l2_normalized(convolve(inputs, 1), 1);
    reinterpret_cast<Floats4*>(step.value)[lane_id()] = convolve(inputs, 2);
    const float alpha = inputs.alpha + bias_;
    step.beta = sigmoid(inputs.beta);
    step.decay = fast_exp(rate_ * (alpha > 20 ? alpha : kLn2 * fast_log2(1 + fast_exp(alpha))));
    Floats4 gates;
    LS_UNROLL for (int i = 0; i < 4; i++) gates[i] =
        norm_weights_[i] * (multiply_add(inputs.gates[i], silu_, 1 - silu_) * sigmoid(inputs.gates[i]));
    return gates;
  }

  LS_DEVICE void put_out(int position, const DeltaStep& step, Floats4 gates, const gemv_rows& for_gemv) const {
    LS_MARK("gate", 0);
    Floats4 values = reinterpret_cast<const Floats4*>(step.value)[lane_id()];
    const float factor = norm_factor(layer_.norm, squares(values), layer_.size);
    LS_UNROLL for (int i = 0; i < 4; i++) values[i] = values[i] * factor * gates[i];
    if (inside()) write(op_.out + (u64(row_of(position)) * layer_.value_heads + head_) * layer_.size, values);
    if (!for_gemv.fragments) return;
    GemvRowWriter<4>(for_gemv, head_ * layer_.size + 4 * fresh_lane())
        .write(row_of(position), {values[0], values[1], values[2], values[3]}, inside());
  }

  // Of the pass's positions, a later pass may replay this one and those after it, or take them as taps.
  LS_DEVICE int first_recorded() const {
    return sequence_.context + greater(0, sequence_.rows - sequence_.pending - (layer_.taps - 1));
  }

  // Each value head saves its own channels, and the first key_heads also q and k.
  LS_DEVICE void record(int position, const DeltaInputs& inputs) const {
    float* record = record_at(position);
    if (!inside()) return;
    LS_UNROLL for (int part = 0; part < 3; part++) {
      if (part == 2 || head_ == key_head_) write(record + first_channel(part), inputs.taps[part][LS_MAX_TAPS - 1]);
    }
    record[channels() + head_] = inputs.beta, record[channels() + layer_.value_heads + head_] = inputs.alpha;
  }

 private:
  LS_DEVICE int channels() const { return (2 * layer_.key_heads + layer_.value_heads) * layer_.size; }
  LS_DEVICE int first_channel(int part) const {
    return (part * layer_.key_heads + (part == 2 ? head_ : key_head_)) * layer_.size;
  }
  LS_DEVICE int row_of(int position) const { return sequence_.first_row + position - sequence_.context; }
  LS_DEVICE bool inside() const { return 4 * lane_id() < layer_.size; }
  LS_DEVICE u32 own_bytes() const { return 4 * u32(lesser(4 * fresh_lane(), layer_.size - 4)); }
  LS_DEVICE bool has_tap(int position, int tap) const {
    return LS_MAX_TAPS - 1 - tap <= lesser(position, layer_.taps - 1);
  }

  // Each slot has its own records, as it has its own state, so the ring's stride need not take a register.
  LS_DEVICE float* record_at(int position) const {
    const ls_ring& ring = layer_.records;
    return ring_row({ring.buffer, ring.rows, ring.width, ring.rows}, sequence_.slot, position);
  }

  LS_DEVICE const float* inputs_at(int position) const {
    if (position < sequence_.context) return record_at(position);
    return op_.x + u64(row_of(position)) * op_.width;
  }

  // A value at a time, as rows are not aligned. AMD's cards take the four in one instruction all the same.
  static LS_DEVICE Floats4 read(const float* head, u32 own_bytes) {
    const float* own = at_byte<float>(head, own_bytes);
    return Floats4{own[0], own[1], own[2], own[3]};
  }

  LS_DEVICE void read_taps(const float* (&rows)[LS_MAX_TAPS], DeltaTaps& taps) const {
    const u32 own = own_bytes();
    LS_UNROLL for (int i = 0; i < 3 * LS_MAX_TAPS; i++) {
      taps[i % 3][i / 3] = read(rows[i / 3], own + 4 * first_channel(i % 3));
    }
  }

  LS_DEVICE void write(float* head, Floats4 values) const {
    float* own = reinterpret_cast<float*>(reinterpret_cast<u8*>(head) + own_bytes());
    LS_UNROLL for (int i = 0; i < 4; i++) own[i] = values[i];
  }

  LS_DEVICE float squares(Floats4 values) const {
    float sum = values[0] * values[0];
    LS_UNROLL for (int i = 1; i < 4; i++) sum = multiply_add(values[i], values[i], sum);
    return wave_sum(inside() ? sum : 0);
  }

  LS_DEVICE Floats4 l2_normalized(Floats4 values, float length) const {
    const float scale = length * fast_rsqrt(squares(values) + layer_.norm.epsilon);
    LS_UNROLL for (int i = 0; i < 4; i++) values[i] *= inside() ? scale : 0;
    return values;
  }

  // The causal convolution and SiLU.
  LS_DEVICE Floats4 convolve(const DeltaInputs& inputs, int part) const {
    Floats4 values;
    LS_UNROLL for (int i = 0; i < 4 * LS_MAX_TAPS; i++) {
      const float weight = weights_[part][i / 4][i % 4], input = inputs.taps[part][i / 4][i % 4];
      values[i % 4] = i < 4 ? weight * input : multiply_add(weight, input, values[i % 4]);
    }
    LS_UNROLL for (int i = 0; i < 4; i++) values[i] = silu(values[i]);
    return values;
  }

  const ls_delta_rule& op_;
  const ls_recurrence& layer_;
  const ls_sequence& sequence_;
  const int head_, key_head_;
  DeltaTaps weights_;
  Floats4 norm_weights_;
  float rate_, bias_;
  float silu_;  // 0 for a sigmoid gate. It is in a vector register, as no scalar one is free
};

// A thread's part of the state: eight key dimensions of four value columns, which sixteen lanes share.
//
// Element e of cell [quad][turn] has key 64 quad + 4 (lane % 16) + e, and the thread's column e ^ turn. So neighbouring
// elements share no operand, and AMD's cards issue them in pairs. The thread's column c is column c ^ lane % 4 of the
// four, so a lane finds its partner's share of its own first column in a fixed register.
//
// In memory the state is [slot][head][turn][four columns][four keys].
class StatePart {
 public:
  LS_DEVICE StatePart(const ls_recurrence& layer, int slot, int head)
      : stored_(
            reinterpret_cast<Floats4*>(layer.state + u64(slot * layer.value_heads + head) * layer.size * layer.size)),
        quads_(layer.size / 4) {
    LS_UNROLL for (int i = 0; i < kCells; i++) cells_[i] = *place(i, thread_id());
  }

  // The first use of what the constructor asked for.
  LS_DEVICE void arrive(bool fresh) {
    LS_UNROLL for (int i = 0; i < kCells; i++) cells_[i] = here(cells_[i]);
    if (!fresh && quads_ == LS_MAX_DELTA_SIZE / 4) return;
    LS_MARK("rare", 0);
    LS_UNROLL for (int i = 0; i < kCells; i++) cells_[i] = fresh || !exists(i) ? Floats4{} : cells_[i];
  }

  LS_DEVICE void store() const {
    const int thread = here(thread_id());
    LS_UNROLL for (int i = 0; i < kCells; i++) {
      if (exists(i)) *place(i, thread) = cells_[i];
    }
  }

  // What update() takes. It is read a step early, so that no step begins with a wait for LDS.
  struct Change {
    Floats4 key[2];
    float value, decay, beta;

    LS_DEVICE explicit Change(const DeltaStep& step)
        : key{step.key[lane_id() % 16], step.key[16 + lane_id() % 16]},
          value(step.value[column()]),
          decay(step.decay),
          beta(step.beta) {}
  };

  LS_DEVICE void update(const Change& change) {
    LS_MARK("update", 0);
    const float decay = uniform(change.decay);
    LS_UNROLL for (int i = 0; i < kCells; i++) {
      LS_UNROLL for (int e = 0; e < 4; e++) cells_[i][e] *= decay;
      cells_[i] = here(cells_[i]);
    }
    const float delta = change.beta * (change.value - dot(change.key));
    const Floats4 deltas = here(Floats4{delta, lane_xor<1>(delta), lane_xor<2>(delta), lane_xor<3>(delta)});
    LS_UNROLL for (int i = 0; i < kCells; i++) {
      cells_[i] = apart(cells_[i]);
      LS_UNROLL for (int e = 0; e < 4; e++) {
        cells_[i][e] = multiply_add(deltas[e ^ i % 4], change.key[i / 4][e], cells_[i][e]);
      }
      cells_[i] = here(cells_[i]);
    }
  }

  // Four lanes write the same value.
  LS_DEVICE void put_out(const Floats4 (&query)[2], DeltaStep& step) const {
    LS_MARK("output", 0);
    step.value[column()] = dot(query);
  }

 private:
  static constexpr int kCells = 8;

  static LS_DEVICE int column() { return thread_id() / 16 * 4 + thread_id() % 4; }
  LS_DEVICE bool exists(int cell) const { return cell / 4 * 16 + lane_id() % 16 < quads_; }

  LS_DEVICE Floats4* place(int cell, u32 thread) const {
    const u32 own = thread / 16 * quads_ + lesser(cell / 4 * 16 + thread % 16, quads_ - 1);
    return reinterpret_cast<Floats4*>(reinterpret_cast<u8*>(stored_ + cell % 4 * quads_ * quads_) + 16 * own);
  }

  // With the thread's first column.
  LS_DEVICE float dot(const Floats4 (&vector)[2]) const {
    Floats4 sums;
    LS_UNROLL for (int i = 0; i < kCells; i++) {
      LS_UNROLL for (int e = 0; e < 4; e++) {
        const float cell = cells_[i][e], factor = vector[i / 4][e];
        sums[e ^ i % 4] = i ? multiply_add(cell, factor, sums[e ^ i % 4]) : cell * factor;
      }
      sums = apart(sums);
    }
    float sum = (sums[0] + lane_xor<1>(sums[1])) + lane_xor<2>(sums[2] + lane_xor<1>(sums[3]));
    sum += lane_xor<4>(sum);
    return sum + lane_xor<8>(sum);
  }

  Floats4* const stored_;
  const int quads_;
  Floats4 cells_[kCells];
};

// Grid: value heads or their halves, from first_group on; sequences. A workgroup has four threads for each dimension of
// a head.
LS_KERNEL(4 * LS_MAX_DELTA_SIZE) LS_ROOM_FOR(8) void delta_rule(const delta_rule_arguments args) {
  LS_SHARED DeltaStep steps[kMostRunPositions + 1];  // the last is read ahead, and never used
  const ls_delta_rule& op = args.op;
  if (group_y() >= args.batch->sequence_count) return;
  const ls_sequence sequence = args.batch->sequences[group_y()];
  if (op.x && sequence.rows == 0) return;  // without inputs the op only replays, and always has no rows
  const int waves = op.recurrence.size / 8, group = args.first_group + group_x();
  const bool second_half = group >= op.recurrence.value_heads;
  const int own_head = group - second_half * op.recurrence.value_heads;
  int start = sequence.context - sequence.replayed, end = sequence.context + sequence.rows;
  int stored = end - sequence.pending;  // the state is left as it is before this position
  if (args.halved) {
    const int middle = start + (stored - start) / (2 * kMostRunPositions) * kMostRunPositions;
    if (second_half)
      start = middle;
    else
      end = stored = middle;
  }
  if (start == end) return;
  DeltaHead head(op, sequence, own_head);
  DeltaInputs inputs;
  Floats4 gates{};
  const auto prepare = [&](int position) {
    inputs.arrive();
    if (position >= end) return;
    gates = head.prepare(position, inputs, steps[wave_id()]);
    if (args.records && position >= head.first_recorded()) head.record(position, inputs);
  };
  // Loads return in order, so the first run is prepared while the state is still on its way.
  head.load_weights();
  head.load(lesser(start + wave_id(), end - 1), inputs);
  keep_order();
  StatePart state(op.recurrence, sequence.slot, own_head);
  keep_order();
  prepare(start + wave_id());
  state.arrive(start == 0);
  LS_ROLLED for (int first = start; first < end; first += waves) {
    const int own = first + wave_id(), last = lesser(first + waves, end);
    if (own + waves < end) head.load(own + waves, inputs);
    lds_barrier();
    DeltaStep* step = steps;
    StatePart::Change change(*step);
    LS_ROLLED for (int position = first; position < last; position++, step++) {
      const Floats4 query[2] = {step->query[lane_id() % 16], step->query[16 + lane_id() % 16]};
      state.update(change);
      change = StatePart::Change(step[1]);
      if (position >= sequence.context) state.put_out(query, *step);
      if (position + 1 == stored) state.store();
    }
    lds_barrier();
    // Read here, as there are no scalar registers to keep it in.
    const gemv_rows for_gemv = (&args.for_gemv)[here_uniform(0)];
    if (own >= sequence.context && own < end) head.put_out(own, steps[wave_id()], gates, for_gemv);
    wave_barrier();
    prepare(own + waves);
  }
}

// Grid: value heads, sequences.
LS_KERNEL(4 * LS_MAX_DELTA_SIZE) void record_inputs(const record_inputs_arguments args) {
  if (group_y() >= args.batch->sequence_count) return;
  const ls_sequence sequence = args.batch->sequences[group_y()];
  const DeltaHead head(args.op, sequence, group_x());
  const int end = sequence.context + sequence.rows;
  for (int position = head.first_recorded() + wave_id(); position < end; position += args.op.recurrence.size / 8) {
    DeltaInputs inputs;
    head.load(position, inputs);
    head.record(position, inputs);
  }
}

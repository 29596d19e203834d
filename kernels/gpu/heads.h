// Attention's work on single heads, a wave to each: QK-norm, RoPE and the KV cache write before it, and the merge of
// its splits after it.
#pragma once
#include "gemv_rows.h"
#include "kv_cache.h"

static_assert(LS_HEAD_PART == 8 * 32, "a lane has eight consecutive dimensions of each part of a head");
static_assert(LS_MAX_HEAD_SIZE == 2 * LS_HEAD_PART, "a wide head has two parts");

// A lane's first dimension. Lanes past the end of a small head repeat its last.
LS_DEVICE int own_dimension(int size) { return lesser(8 * lane_id(), size - 8); }

// A value at a time, as rows are not aligned. AMD's cards take four in one instruction all the same.
LS_DEVICE Floats8 read_head(const float* head, int size) {
  const float* own = at_byte<float>(head, 4 * u32(own_dimension(size)));
  return Floats8{own[0], own[1], own[2], own[3], own[4], own[5], own[6], own[7]};
}

// The orthonormal Hadamard transform of each `run` consecutive values, from the stage that pairs those `Half` apart.
template <int Half = 1>
LS_DEVICE void hadamard_in_runs(Floats8& values, int run) {
  if (Half < run) {
    const Floats8 old = values;
    LS_UNROLL for (int i = 0; i < 8; i++) {
      if constexpr (Half < 8)
        values[i] = i & Half ? old[i ^ Half] - old[i] : old[i] + old[i ^ Half];
      else
        values[i] = multiply_add(lane_id() & Half / 8 ? -1.0f : 1.0f, old[i], lane_xor<Half / 8>(old[i]));
    }
    if constexpr (2 * Half < LS_HEAD_PART) hadamard_in_runs<2 * Half>(values, run);
    if constexpr (Half == 1) {
      const float scale = 1 / square_root(float(run));
      LS_UNROLL for (int i = 0; i < 8; i++) values[i] *= scale;
    }
  }
}

// A lane's dimensions of each part of a head. `size` is that of a part.
template <int Parts>
struct Head {
  Floats8 parts[Parts];

  static LS_DEVICE Head read(const float* x, int size) {
    Head head;
    LS_UNROLL for (int part = 0; part < Parts; part++) head.parts[part] = read_head(x + part * LS_HEAD_PART, size);
    return head;
  }

  LS_DEVICE void put(float* lds) const {
    LS_UNROLL for (int i = 0; i < 8 * Parts; i++) lds[i / 8 * LS_HEAD_PART + 8 * lane_id() + i % 8] =
        parts[i / 8][i % 8];
    wave_barrier();
  }

  LS_DEVICE void normalize(const ls_rms_norm& norm, const Head& weights, int size) {
    float squares = 0;
    LS_UNROLL for (int i = 0; i < 8 * Parts; i++) squares =
        multiply_add(parts[i / 8][i % 8], parts[i / 8][i % 8], squares);
    const float factor = norm_factor(norm, wave_sum(8 * lane_id() < size ? squares : 0), Parts * size);
    LS_UNROLL for (int i = 0; i < 8 * Parts; i++) parts[i / 8][i % 8] =
        parts[i / 8][i % 8] * factor * weights.parts[i / 8][i % 8];
  }

  LS_DEVICE void hadamard(int run) { LS_UNROLL for (Floats8& part : parts) hadamard_in_runs(part, run); }
};

// QK-norm and RoPE. All that they take from memory is asked for at once.
template <int Parts>
LS_DEVICE void norm_and_rotate(Head<Parts>& head, int size, const ls_rms_norm& norm, const ls_rope& rope, int row,
                               float* lds) {
  constexpr int kTurns = Parts * LS_HEAD_PART / 64;
  Head<Parts> weights{};
  if (norm.weight) weights = Head<Parts>::read(norm.weight, size);
  const float* angles = rope.angles + u64(row) * 2 * rope.pairs;
  float cosines[kTurns], sines[kTurns];
  LS_UNROLL for (int turn = 0; turn < kTurns; turn++) {
    const u32 own = 4 * lesser(32 * turn + lane_id(), rope.pairs - 1);
    cosines[turn] = *at_byte<float>(angles, own), sines[turn] = *at_byte<float>(angles + rope.pairs, own);
  }
  keep_order();
  LS_UNROLL for (int turn = 0; turn < kTurns; turn++) cosines[turn] = here(cosines[turn]),
                                                      sines[turn] = here(sines[turn]);

  if (norm.weight) head.normalize(norm, weights, size);
  head.put(lds);
  LS_UNROLL for (int turn = 0; turn < kTurns; turn++) {
    const int pair = 32 * turn + lane_id();
    if (pair >= rope.pairs) continue;
    const int first = rope.neighbours ? 2 * pair : pair, second = first + (rope.neighbours ? 1 : rope.pairs);
    const float a = lds[first], b = lds[second];
    lds[first] = a * cosines[turn] - b * sines[turn];
    lds[second] = a * sines[turn] + b * cosines[turn];
  }
  wave_barrier();
  LS_UNROLL for (int i = 0; i < 8 * Parts; i++) head.parts[i / 8][i % 8] =
      lds[i / 8 * LS_HEAD_PART + 8 * lane_id() + i % 8];
}

LS_DEVICE int padded_size(const ls_kv_layer& cache) { return ceil_div(cache.head_size, 64) * 64; }

constexpr float kNoLevel = -1e30f;  // of a split with no weight yet

// Among the queries of all KV heads.
LS_DEVICE u64 query_index(const attend_arguments& args, int row, int head) {
  const int group = args.op.heads / args.op.cache.heads;
  return u64(head / group) * args.capacity + row * group + head % group;
}

LS_DEVICE const float* query_in_row(const ls_attend& op, int row, int head) {
  return op.x + u64(row) * op.width + head * op.cache.head_size * (op.gated ? 2 : 1);
}

// Grid: rows.
LS_KERNEL(32) void rope_angles(const rope_angles_arguments args) {
  const int row = group_x(), pairs = args.op.pairs;
  if (row >= args.batch->rows) return;
  const ls_row place = row_at(*args.batch, row);
  for (int pair = lane_id(); pair < pairs; pair += 32) {
    const int position = rope_position_of(args.op, place, pair);
    const double turns = double(position) * args.op.frequencies[pair] * 0.15915494309189535;
    const float within_a_turn = float(turns - round_even(turns));
    args.op.out[(2 * row) * pairs + pair] = args.op.magnitude * cosine_of_turns(within_a_turn);
    args.op.out[(2 * row + 1) * pairs + pair] = args.op.magnitude * sine_of_turns(within_a_turn);
  }
}

// WMMA cannot skip a masked value: it multiplies it by zero. So cached values are always finite, and a position that
// overflowed gets a NaN key instead, whose score can be masked.
template <int Parts>
LS_DEVICE void write_kv(const ls_write_kv& op, const ls_batch& batch, int head, int row, float* lds) {
  const ls_kv_layer& cache = op.cache;
  const int size = cache.head_size / Parts;
  if (!cache.paged) {
    const ls_sequence& sequence = sequence_of(batch, row);
    if (row + cache.pages * LS_PAGE_TOKENS < sequence.first_row + sequence.rows) return;  // a later row overwrites it
  }
  const int cache_slot = cache_slot_of(cache, batch, row);
  const float* x = op.x + u64(row + 1) * op.width - (cache.heads - head) * cache.head_size;
  auto value = Head<Parts>::read(x, size);
  auto key = Head<Parts>::read(op.keys_as_values ? x : x - cache.heads * cache.head_size, size);
  norm_and_rotate(key, size, op.norm, op.rope, row, lds);
  if (op.value_norm.weight) value.normalize(op.value_norm, Head<Parts>::read(op.value_norm.weight, size), size);
  key.hadamard(cache.key_rotation);
  value.hadamard(cache.value_rotation);
  bool fits = true;  // in f16, with room for the rounding of a quantized value
  LS_UNROLL for (int i = 0; i < 8 * Parts; i++) fits &=
      absolute(key.parts[i / 8][i % 8]) < 60000 && absolute(value.parts[i / 8][i % 8]) < 60000;
  if (ballot(!fits && 8 * lane_id() < size)) {
    LS_MARK("rare", 0);
    LS_UNROLL for (int i = 0; i < 8 * Parts; i++) key.parts[i / 8][i % 8] = float_of(kInfinityBits | 1 << 22),
                                                                       value.parts[i / 8][i % 8] = 0;
  }
  key.put(lds);
  value.put(lds + Parts * LS_HEAD_PART);

  // A lane to each slice of the key, and then of the value. If they have one type, they are quantized together.
  constexpr int kSlices = Parts * LS_HEAD_PART / 32;
  if (lane_id() >= 2 * kSlices || lane_id() % kSlices * 32 >= cache.head_size) return;
  const SlicePlace place(cache, lane_id() < kSlices, head, lane_id() % kSlices);
  CacheFormats::with(place.type(),
                     [&]<class Format>(Format) { place.write<Format>(cache_slot, lds + 32 * lane_id()); });
}

// Scores come out in units of log2.
template <int Parts>
LS_DEVICE void prepare_query(const attend_arguments& args, const ls_batch& batch, int head, int row, float* lds) {
  const ls_attend& op = args.op;
  const int size = op.cache.head_size / Parts, padded = padded_size(op.cache);
  auto query = Head<Parts>::read(query_in_row(op, row, head), size);
  norm_and_rotate(query, size, op.norm, op.rope, row, lds);
  query.hadamard(op.cache.key_rotation);
  float scale = op.gain * kLog2E / square_root(float(op.cache.head_size));
  if (op.temperature_scale != 0) {
    const u32 periods = u32(row_at(batch, row).rope_position) / u32(op.temperature_length);
    scale *= 1 + op.temperature_scale * kLn2 * fast_log2(float(1 + periods));
  }
  Words4* out = reinterpret_cast<Words4*>(args.queries) + query_index(args, row, head) * (padded / 8);
  LS_UNROLL for (int part = 0; part < Parts; part++) {
    const Floats8& own = query.parts[part];
    Words4 halves;
    LS_UNROLL for (int i = 0; i < 4; i++) {
      halves[i] = 8 * lane_id() < size ? pack_halves(own[2 * i] * scale, own[2 * i + 1] * scale) : 0;
    }
    if (8 * lane_id() < padded) out[32 * part + lane_id()] = halves;
  }
}

// Grid: KV heads and then query heads, rows.
template <int Parts>
LS_DEVICE void prepare_head(const prepare_heads_arguments& args) {
  LS_SHARED float values[2 * Parts * LS_HEAD_PART];
  const int query_head = group_x() - args.write_kv.cache.heads, row = group_y();
  if (row >= args.batch->rows) return;
  if (query_head < 0)
    write_kv<Parts>(args.write_kv, *args.batch, group_x(), row, values);
  else
    prepare_query<Parts>(args.attend, *args.batch, query_head, row, values);
}

LS_KERNEL(32) void prepare_heads(const prepare_heads_arguments args) { prepare_head<1>(args); }
LS_KERNEL(32) void prepare_wide_heads(const prepare_wide_heads_arguments args) { prepare_head<2>(args); }

// Grid: heads, rows, parts of a head. There are at most 32 splits, a lane to each. One that is wholly masked is
// skipped.
LS_KERNEL(32) void merge_splits(const merge_splits_arguments args) {
  LS_SHARED float shares[32];
  const ls_attend& op = args.op;
  const int head = group_x(), row = group_y(), size = op.cache.head_size;
  if (row >= args.batch->rows) return;
  const u64 first = query_index(args, row, head) * args.splits;
  const float* own = args.weights + 2 * (first + lesser(lane_id(), args.splits - 1));
  const float level = own[0], total = own[1];
  const int part = group_z() * LS_HEAD_PART, dimension = part + own_dimension(size - part);
  const float sink = op.sinks ? op.sinks[head] * kLog2E : kNoLevel;
  Floats8 gates{}, sums{};
  if (op.gated) gates = read_head(query_in_row(op, row, head) + size + part, size - part);
  const ls_sequence& sequence = sequence_of(*args.batch, row);
  const int positions = op.causal ? position_of(sequence, row) + 1 : cached_positions(sequence);
  const int reached = lesser(args.splits, ceil_div(positions, args.stripe * LS_CHUNK_TOKENS));
  keep_order();

  const float peak = maximum(sink, fold(level, [](float a, float b) { return maximum(a, b); }));
  const float share = lane_id() < args.splits && total != 0 ? fast_exp2(level - peak) * total : 0;
  shares[lane_id()] = share / (wave_sum(share) + (op.sinks ? fast_exp2(sink - peak) : 0));
  wave_barrier();

  const Words4* means = reinterpret_cast<const Words4*>(args.means) + first * (size / 8) + dimension / 8;
  const auto read_split = [&](int split) { return means[split * (size / 8)]; };
  for_each_loaded(0, reached, 1, read_split, [&](const Words4& mean, int split) {
    if (shares[split] == 0) return;
    LS_UNROLL for (int i = 0; i < 8; i++) {
      sums[i] = multiply_add(i % 2 ? high_half(mean[i / 2]) : low_half(mean[i / 2]), shares[split], sums[i]);
    }
  });
  hadamard_in_runs(sums, op.cache.value_rotation);
  if (op.gated) {
    LS_UNROLL for (int i = 0; i < 8; i++) sums[i] *= sigmoid(gates[i]);
  }
  if (args.for_gemv.fragments) {
    const float values[8] = {sums[0], sums[1], sums[2], sums[3], sums[4], sums[5], sums[6], sums[7]};
    GemvRowWriter<8>(args.for_gemv, head * size + dimension).write(row, values, 8 * lane_id() < size);
  }
  if (8 * lane_id() >= size) return;
  float* out = op.out + (u64(row) * op.heads + head) * size + dimension;
  LS_UNROLL for (int i = 0; i < 8; i++) out[i] = sums[i];
}

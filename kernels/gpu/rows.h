// Embedding lookup, hidden-state rings, concat, norms, unary functions, and the short convolutions along rows.
#pragma once
#include "gemv_rows.h"
#include "unpacking.h"

constexpr int kRowThreads = 256;

// The lanes of a wave share out the loops of a block's decoder.
struct WholeWave {
  static LS_DEVICE formats::Indices<32> share(int count) { return {fresh_lane(), count}; }
};

// Grid: blocks of 256 values, tokens.
LS_KERNEL(32) void get_rows(const get_rows_arguments args) {
  LS_SHARED formats::Block blocks[LS_GET_ROWS_VALUES / 32];
  const ls_table& table = args.table;
  const int index = group_y(), first = group_x() * LS_GET_ROWS_VALUES;
  if (index >= args.batch->rows * greater(args.per_row, 1)) return;
  const int count = lesser(LS_GET_ROWS_VALUES, table.width - first);
  const int token =
      args.per_row ? args.tokens[index] : token_at(*args.batch, index, args.tokens, args.context, args.filler);
  float* out = args.out + u64(index) * table.width + first;
  if (token < 0 || token >= table.entries) {
    for (int i = lane_id(); i < count; i += 32) out[i] = 0;
    return;
  }
  formats::Weights::with(table.type, [&]<class Format>(Format) {
    const u8* bytes =
        table.tensor + token * formats::row_bytes<Format>(table.width) + formats::row_bytes<Format>(first);
    if constexpr (formats::kIsFloat<Format>) {
      LS_ROLLED for (int i = lane_id(); i < count; i += 32) out[i] =
          Format::read(bytes + i * Format::kBytes) * table.scale;
    } else {
      LS_ROLLED for (int i = 0; i < count / Format::kValues; i++) {
        Format::template decode<WholeWave>(bytes + i * Format::kBytes, table.grid, blocks[i]);
      }
      wave_barrier();
      LS_ROLLED for (int i = lane_id(); i < count; i += 32) {
        out[i] = formats::value_at<Format>(blocks[i / Format::kValues], i % Format::kValues) * table.scale;
      }
    }
  });
}

LS_DEVICE float row_factor(const float* x, int width, const ls_rms_norm& norm) {
  if (!norm.weight) return 1;
  return norm_factor(norm, group_sum(squares_from(x, width, thread_id(), kRowThreads), kRowThreads), width);
}

LS_DEVICE void copy_normed(const float* x, int width, const ls_rms_norm& norm, float* out) {
  apply_norm(norm, x, row_factor(x, width, norm), width, thread_id(), kRowThreads, out);
}

// Grid: rows.
LS_KERNEL(kRowThreads) void save_hidden(const save_hidden_arguments args) {
  const ls_save_hidden& op = args.op;
  if (group_x() >= args.batch->rows) return;
  const ls_sequence& sequence = sequence_of(*args.batch, group_x());
  if (group_x() + op.ring.rows <= last_row_of(sequence)) return;  // a later row overwrites it
  copy_normed(op.x + u64(group_x()) * op.width, op.width, op.norm,
              ring_row(op.ring, sequence.slot, position_of(sequence, group_x())) + op.column);
}

// Grid: blocks of columns, rows.
LS_KERNEL(kRowThreads) void load_hidden(const load_hidden_arguments args) {
  const ls_load_hidden& op = args.op;
  const int row = group_y(), column = group_x() * kRowThreads + thread_id();
  if (row >= args.batch->rows || column >= op.ring.width) return;
  const ls_sequence& sequence = sequence_of(*args.batch, row);
  const int position = position_of(sequence, row) - op.lag;
  op.out[u64(row) * op.ring.width + column] = position < 0 ? 0 : ring_row(op.ring, sequence.slot, position)[column];
}

// Grid: the two halves, rows.
LS_KERNEL(kRowThreads) void concat(const concat_arguments args) {
  const ls_concat& op = args.op;
  if (group_y() >= args.batch->rows) return;
  const u64 row = group_y();
  float* const out = op.out + row * (op.width + op.second_width);
  if (group_x() == 0)
    copy_normed(op.x + row * op.width, op.width, op.norm, out);
  else
    copy_normed(op.second + row * op.second_width, op.second_width, op.second_norm, out + op.width);
}

// A thread's two neighbouring columns of a row that is `width` wide, in a grid whose x is blocks of columns. Threads
// past the end load the last column, and store nothing.
struct ColumnPair {
  const int first = 2 * (group_x() * kRowThreads + thread_id()), width;

  LS_DEVICE explicit ColumnPair(int width) : width(width) {}

  LS_DEVICE int operator[](int i) const { return lesser(first + i, width - 1); }

  LS_DEVICE void store(const float (&values)[2], float* row) const {
    LS_UNROLL for (int i = 0; i < 2; i++) {
      if (first + i < width) row[first + i] = values[i];
    }
  }
};

// Grid: blocks of a stream's columns, rows, streams.
LS_KERNEL(kRowThreads) void normalize(const normalize_arguments args) {
  const ls_normalize& op = args.op;
  const int row = group_y(), size = u32(op.width) / u32(op.streams), start = group_z() * size;
  if (row >= args.batch->rows) return;
  const ColumnPair columns(size);
  const GemvRowWriter<2> writer(args.for_gemv, start + columns.first);
  const u64 at = u64(row) * op.width + start;
  float values[2], residuals[2];
  LS_UNROLL for (int i = 0; i < 2; i++) {
    values[i] = weighted(op.norm, op.x[at + columns[i]], start + columns[i]);
    residuals[i] = op.add_to ? op.add_to[at + columns[i]] : 0;
  }
  const float factor = row_factor(op.x + at, size, op.norm);
  LS_UNROLL for (int i = 0; i < 2; i++) values[i] = op.scale * multiply_add(values[i], factor, residuals[i]);
  columns.store(values, op.out + at);
  if (args.for_gemv.fragments) writer.write(row, values, columns.first < size);
}

// The standard normal distribution function, to 1e-7: formula 7.1.26 of Abramowitz and Stegun.
LS_DEVICE float normal_cdf(float x) {
  const float t = reciprocal(multiply_add(0.231641888f, absolute(x), 1));
  const float series = 0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f)));
  const float tail = t * series * fast_exp(-0.5f * x * x);
  return x < 0 ? tail : 1 - tail;
}

// Grid: blocks of columns, rows.
LS_KERNEL(kRowThreads) void unary(const unary_arguments args) {
  const ls_unary& op = args.op;
  const int row = group_y();
  if (row >= output_rows(*args.batch, op.last_row)) return;
  const ColumnPair columns(op.out_width);
  const GemvRowWriter<2> writer(args.for_gemv, columns.first);
  float values[2];
  LS_UNROLL for (int i = 0; i < 2; i++) values[i] = op.x[u64(row) * op.width + op.first_column + columns[i]];
  LS_UNROLL for (float& value : values) {
    if (op.function == LS_UNARY_SILU) value = silu(value);
    if (op.function == LS_UNARY_SOFTCAP) value = op.cap * (2 * sigmoid(value * (2 * reciprocal(op.cap))) - 1);
    if (op.function == LS_UNARY_GELU) value *= sigmoid(value * multiply_add(kGeluCubic * value, value, kGeluLinear));
    if (op.function == LS_UNARY_GELU_ERF) value *= normal_cdf(value);
  }
  columns.store(values, op.out + u64(row) * op.out_width);
  if (args.for_gemv.fragments) writer.write(row, values, true);
}

// Grid: blocks of columns, rows.
LS_KERNEL(kRowThreads) void dilated_conv(const dilated_conv_arguments args) {
  const ls_dilated_conv& op = args.op;
  const int row = group_y();
  if (row >= args.batch->rows) return;
  const ColumnPair columns(op.width);
  const ls_sequence& sequence = sequence_of(*args.batch, row);
  float sums[2] = {};
  LS_ROLLED for (int tap = 0; tap < op.taps && tap * op.dilation <= position_of(sequence, row); tap++) {
    const float* x = earlier_row(op.x, op.recent, sequence, row, tap * op.dilation);
    LS_UNROLL for (int i = 0; i < 2; i++) sums[i] =
        multiply_add(op.weights[tap * op.width + columns[i]], x[columns[i]], sums[i]);
  }
  LS_UNROLL for (int i = 0; i < 2; i++) sums[i] = op.add_to[u64(row) * op.width + columns[i]] + silu(sums[i]);
  columns.store(sums, op.out + u64(row) * op.width);
}

// Grid: blocks of columns, rows.
LS_KERNEL(kRowThreads) void convolve_rows(const convolve_rows_arguments args) {
  const ls_convolve& op = args.op;
  const int row = group_y();
  const ColumnPair columns(op.width);
  if (row >= args.batch->rows) return;
  const GemvRowWriter<2> writer(args.for_gemv, columns.first);
  const int taps = lesser(op.taps, row - sequence_of(*args.batch, row).first_row + 1);
  const float* adjustments = op.adjustments + u64(row) * op.adjustment_width + op.first_adjustment;
  float sums[2];
  LS_UNROLL for (int i = 0; i < 2; i++) sums[i] = op.add_to ? op.add_to[u64(row) * op.width + columns[i]] : 0;
  for (int tap = 0; tap < taps; tap++) {
    const float* x = op.x + u64(row - tap) * op.width;
    const float* scales = op.norm.weight ? op.norm.weight : x;
    float weights[2], values[2], norm_weights[2];
    LS_UNROLL for (int i = 0; i < 2; i++) {
      const u32 at = tap * op.width + columns[i];
      weights[i] = op.base[at] + adjustments[at / op.group_size];
      values[i] = x[columns[i]], norm_weights[i] = scales[columns[i]];
    }
    const float factor = row_factor(x, op.width, op.norm);
    LS_UNROLL for (int i = 0; i < 2; i++) {
      sums[i] = multiply_add(weights[i], values[i] * factor * (op.norm.weight ? norm_weights[i] : 1), sums[i]);
    }
  }
  columns.store(sums, op.out + u64(row) * op.width);
  if (args.for_gemv.fragments) writer.write(row, sums, true);
}

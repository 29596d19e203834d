// Hyper-connections: several residual streams, side by side in a row.
#pragma once
#include "rows.h"

// Grid: blocks of a stream's columns, rows.
LS_KERNEL(kRowThreads) void mix_streams(const mix_streams_arguments args) {
  struct Loaded {
    float values[2], gates[2];
  };
  const ls_mix_streams& op = args.op;
  const int row = group_y(), size = u32(op.width) / u32(op.streams);
  if (row >= args.batch->rows) return;
  const ColumnPair columns(size);
  const GemvRowWriter<2> writer(args.for_gemv, columns.first);
  const float *x = op.x + u64(row) * op.width, *gates = op.gates ? op.gates + u64(row) * op.width : x;
  const auto load = [&](int stream) {
    const int first = stream * size + columns[0], second = stream * size + columns[1];
    return Loaded{{x[first], x[second]}, {gates[first], gates[second]}};
  };
  float sums[2] = {};
  for_each_loaded<4>(0, op.streams, 1, load, [&](const Loaded& each, int) {
    LS_UNROLL for (int i = 0; i < 2; i++) sums[i] =
        multiply_add(each.values[i], op.gates ? sigmoid(each.gates[i]) : 1, sums[i]);
  });
  LS_UNROLL for (float& sum : sums) sum *= reciprocal(float(op.streams));
  columns.store(sums, op.out + u64(row) * size);
  if (args.for_gemv.fragments) writer.write(row, sums, true);
}

// Grid: blocks of a stream's columns, rows, streams.
LS_KERNEL(kRowThreads) void add_to_streams(const add_to_streams_arguments args) {
  const ls_add_to_streams& op = args.op;
  const u64 row = group_y(), at = (row * op.streams + group_z()) * op.width;
  if (group_y() >= args.batch->rows) return;
  const ColumnPair columns(op.width);
  const float gate = op.gates ? 2 * sigmoid(op.gates[(row + 1) * op.gate_width - op.streams + group_z()]) : 1;
  float sums[2];
  LS_UNROLL for (int i = 0; i < 2; i++) {
    sums[i] = multiply_add(gate, op.x[row * op.width + columns[i]], op.add_to ? op.add_to[at + columns[i]] : 0);
  }
  columns.store(sums, op.out + at);
}

// Grid: blocks of a stream's columns, rows, streams.
LS_KERNEL(kRowThreads) void gate_streams(const gate_streams_arguments args) {
  const ls_gate_streams& op = args.op;
  const u64 row = group_y(), at = (row * op.streams + group_z()) * op.width;
  if (group_y() >= args.batch->rows) return;
  const ColumnPair columns(op.width);
  float values[2] = {op.x[row * op.width + columns[0]], op.x[row * op.width + columns[1]]}, products = 0;
  for_each_loaded(
      thread_id(), op.width, kRowThreads, [&](int i) { return op.queries[at + i] * op.keys[at + i]; },
      [&](float product, int) { products += product; });
  const float score = group_sum(products, kRowThreads) * fast_rsqrt(float(op.width));
  const float root = square_root(absolute(score) < 1e-6f ? 1e-6f : absolute(score));
  LS_UNROLL for (float& value : values) value *= sigmoid(score == 0 ? 0 : score < 0 ? -root : root);
  columns.store(values, op.out + at);
}

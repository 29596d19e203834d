// What only a vision tower needs, and the op that gives its output to the language model.
#pragma once
#include "rows.h"

// After the ABI.
#include "../vision.h"

// Grid: rows. A wave takes a row, so its two sums need no barrier, and its later sweeps find the row in the cache.
LS_KERNEL(32) void layer_norm(const layer_norm_arguments args) {
  struct Loaded {
    float value, weight, bias;
  };
  constexpr int kInFlight = 12;  // a third of a lane's share of 1,152 columns
  const ls_layer_norm& op = args.op;
  if (group_x() >= args.batch->rows) return;
  const float* const x = op.x + u64(group_x()) * op.width;
  float* const out = op.out + u64(group_x()) * op.width;
  const auto mean_of = [&](auto term) {
    float sum = 0;
    for_each_loaded<kInFlight>(
        lane_id(), op.width, 32, [&](int i) { return x[i]; }, [&](float value, int) { sum += term(value); });
    return wave_sum(sum) / float(op.width);
  };
  const float mean = mean_of([](float value) { return value; });
  const float scale = fast_rsqrt(mean_of([&](float value) { return (value - mean) * (value - mean); }) + op.epsilon);
  for_each_loaded<kInFlight>(
      lane_id(), op.width, 32, [&](int i) { return Loaded{x[i], op.weight[i], op.bias[i]}; },
      [&](Loaded each, int i) { out[i] = multiply_add((each.value - mean) * scale, each.weight, each.bias); });
}

// Grid: blocks of the output's columns, rows. Both sizes are even, so a thread's columns are of one head.
LS_KERNEL(kRowThreads) void pad_heads(const pad_heads_arguments args) {
  const ls_pad_heads& op = args.op;
  const int row = group_y();
  if (row >= args.batch->rows) return;
  const ColumnPair columns(op.heads * op.out_size);
  const int head = u32(columns[0]) / u32(op.out_size), first = columns[0] - head * op.out_size;
  const float* const x = op.x + (u64(row) * op.heads + head) * op.size;
  float values[2];
  LS_UNROLL for (int i = 0; i < 2; i++) values[i] = x[lesser(first + i, op.size - 1)];
  if (first >= op.size) values[0] = values[1] = 0;
  columns.store(values, op.out + u64(row) * columns.width);
}

// Grid: blocks of columns, rows.
LS_KERNEL(kRowThreads) void add_positions(const add_positions_arguments args) {
  const ls_add_positions& op = args.op;
  const int row = group_y();
  if (row >= args.batch->rows) return;
  const ColumnPair columns(op.width);
  const TableCell cell(op, row);
  float values[2];
  LS_UNROLL for (int i = 0; i < 2; i++) values[i] = op.x[u64(row) * op.width + columns[i]] + cell.at(columns[i]);
  columns.store(values, op.out + u64(row) * op.width);
}

// Grid: blocks of columns, rows.
LS_KERNEL(kRowThreads) void embed_images(const embed_images_arguments args) {
  const ls_embed_images& op = args.op;
  const int row = group_y();
  if (row >= args.batch->rows) return;
  const ColumnPair columns(op.width);
  const float* const source = embedded_row(op, *args.batch, row);
  const float values[2] = {source[columns[0]], source[columns[1]]};
  columns.store(values, op.out + u64(row) * op.width);
}

// Routing for a mixture of experts, and the sum of their results. The GEMV does the rest, tile by tile.
#pragma once
#include "gemv_rows.h"

constexpr int kRouteThreads = LS_MAX_EXPERTS, kCombineThreads = 256;

// Top-k routing, a wave to a row, with ties to the lowest expert. NaN logits still choose valid experts.
LS_DEVICE void choose_experts(const route_arguments& args, int row) {
  constexpr int kEach = LS_MAX_EXPERTS / 32;
  const auto larger = [](u32 a, u32 b) { return a > b ? a : b; };
  u32 keys[kEach];  // 0 once taken
  LS_UNROLL for (int i = 0; i < kEach; i++) {
    const int expert = 32 * i + lane_id();
    keys[i] = expert < args.experts ? larger(1, ordered(args.routes[u64(row) * args.route_width + expert])) : 0;
  }
  float peak = 0, weight = 0;  // lane i keeps rank i
  int chosen = 0;
  LS_ROLLED for (int rank = 0; rank < args.used; rank++) {
    u32 best = 0, inverted_expert = 0;
    LS_UNROLL for (int i = 0; i < kEach; i++) best = larger(best, keys[i]);
    best = fold(best, larger);
    LS_UNROLL for (int i = kEach - 1; i >= 0; i--) {
      if (keys[i] == best) inverted_expert = ~u32(32 * i + lane_id());
    }
    const int expert = int(~fold(inverted_expert, larger));
    LS_UNROLL for (int i = 0; i < kEach; i++) {
      if (32 * i + lane_id() == expert) keys[i] = 0;
    }
    if (rank == 0) peak = from_ordered(best);
    if (lane_id() == rank) chosen = expert, weight = fast_exp(from_ordered(best) - peak);
  }
  const float total = wave_sum(weight);
  if (lane_id() >= args.used) return;
  args.chosen[row * args.used + lane_id()] = chosen;
  args.weights[row * args.used + lane_id()] = weight / total;
}

// Grid: one workgroup. Where a pair lands among its expert's varies from run to run, which changes no result.
LS_KERNEL(kRouteThreads) void route(const route_arguments args) {
  LS_SHARED u32 counts[LS_MAX_EXPERTS];
  LS_SHARED u32 places[LS_MAX_EXPERTS];  // the next free one in each expert's tiles
  LS_SHARED u32 tiles_taken[1];
  const int pairs = args.batch->rows * args.used, expert = thread_id();
  if (pairs == 0) return;
  counts[expert] = 0;
  if (thread_id() == 0) tiles_taken[0] = 0;
  for (int row = wave_id(); row < args.batch->rows; row += kRouteThreads / 32) choose_experts(args, row);
  barrier();
  for (int pair = thread_id(); pair < pairs; pair += kRouteThreads) atomic_add(&counts[args.chosen[pair]], 1u);
  barrier();
  if (const int count = int(counts[expert])) {
    const int tiles = ceil_div(count, LS_TILE_ROWS), first = int(atomic_add(tiles_taken, u32(tiles)));
    places[expert] = first * LS_TILE_ROWS;
    for (int i = 0; i < tiles; i++) {
      args.tiles[first + i].expert = expert;
      args.tiles[first + i].offset = 0;
      args.tiles[first + i].count = lesser(LS_TILE_ROWS, count - i * LS_TILE_ROWS);
    }
  }
  barrier();
  for (int tile = int(tiles_taken[0]) + thread_id(); tile < args.tile_count; tile += kRouteThreads)
    args.tiles[tile].count = 0;
  for (int pair = thread_id(); pair < pairs; pair += kRouteThreads) {
    const u32 place = atomic_add(&places[args.chosen[pair]], 1u);
    args.tiles[place / LS_TILE_ROWS].pairs[place % LS_TILE_ROWS] = pair;
  }
}

// Grid: blocks of columns, rows. A thread has two columns.
LS_KERNEL(kCombineThreads) void combine_experts(const combine_experts_arguments args) {
  struct Two {
    float values[2];
  };
  struct Share {
    Two results;
    float weight;
  };
  const ls_experts& op = args.op;
  const int row = group_y(), column = 2 * (group_x() * kCombineThreads + thread_id());
  if (row >= args.batch->rows) return;
  const GemvRowWriter<2> writer(args.for_gemv, column);
  const auto read = [&](const float* rows, int row) {
    return *reinterpret_cast<const Two*>(rows + u64(row) * op.width + lesser(column, op.width - 2));
  };
  Two sums = op.add_to ? read(op.add_to, row) : Two{};
  const auto add = [&](const Share& share, int = 0) {
    LS_UNROLL for (int i = 0; i < 2; i++) sums.values[i] =
        multiply_add(share.weight, share.results.values[i], sums.values[i]);
  };
  for_each_loaded(
      row * op.used, (row + 1) * op.used, 1,
      [&](int pair) { return Share{read(args.results, pair), args.weights[pair]}; }, add);
  if (op.shared) add({read(op.shared, row), sigmoid(op.routes[u64(row) * op.route_width + op.experts])});
  if (column < op.width) *reinterpret_cast<Two*>(op.out + u64(row) * op.width + column) = sums;
  if (args.for_gemv.fragments) writer.write(row, sums.values, true);
}

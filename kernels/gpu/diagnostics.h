// Kernels that no model launches. They find which launch is running, and measure memory bandwidth.
#pragma once
#include "primitives/peers.h"
#include "probe_arguments.h"
#include "waves.h"

// Grid: one wave. A stream runs in order, so the number that the host finds is that of the launch under way.
LS_KERNEL(32) void mark_launch(const mark_launch_arguments args) {
  if (thread_id() == 0) store_shared(reinterpret_cast<Words4*>(args.mark), Words4{args.number, 0, 0, 0});
}

// Grid: any. Only reads, as a matmul reads its weights. With no words, it is an empty launch.
LS_KERNEL(LS_READ_THREADS) void read_memory(const read_memory_arguments args) {
  const Words4* quads = reinterpret_cast<const Words4*>(args.words);
  u32 sum = 0;
  for_each_loaded(
      group_x() * LS_READ_THREADS + thread_id(), args.quads, groups_x() * LS_READ_THREADS,
      [&](int i) { return load_streaming(quads + i); },
      [&](Words4 quad, int) { sum += quad[0] + quad[1] + quad[2] + quad[3]; });
  sum = fold(sum, [](u32 a, u32 b) { return a + b; });
  if (lane_id() == 0 && sum) atomic_add(args.sum, sum);
}

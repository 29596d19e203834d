// The least work that still brings every cache line in from memory: the ceiling for a pass of one row.
#include "ops.h"
#include "simd.h"

uint64_t ls_read_through(ls_pool* pool, const uint8_t* bytes, size_t count, ls_reading reading) {
  constexpr size_t kLine = 64, kTasks = 1024;
  const size_t stream_lines = (count / kLine + reading.streams - 1) / reading.streams;
  std::atomic<uint64_t> total{0};
  pool->for_each(kTasks, [&](int task) {
    uint64_t folded = 0;
    for (size_t line = stream_lines * task / kTasks; line < stream_lines * (task + 1) / kTasks; line++) {
      for (size_t at = line * kLine; at + kLine <= count; at += stream_lines * kLine) {
        __builtin_prefetch(bytes + at + reading.prefetch_bytes);
        folded ^= load<uint64_t>(bytes + at);
      }
    }
    total ^= folded;
  });
  return total;
}

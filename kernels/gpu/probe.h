// Applies every primitive to given operands. The host knows the results, and their order.
#pragma once
#include "primitives.h"
#include "probe_arguments.h"

namespace probing {

constexpr int kThreads = 64, kGroupsY = 2, kResults = 64;

struct Results {
  u32* next;

  template <class T>
  LS_DEVICE void add(T value) {
    if constexpr (sizeof(T) == 8) {
      add(u32(__builtin_bit_cast(u64, value)));
      add(u32(__builtin_bit_cast(u64, value) >> 32));
    } else {
      *next = __builtin_bit_cast(u32, value);
      next += kThreads;
    }
  }
};

LS_DEVICE void lanes(Results& results, u32 word) {
  results.add(thread_id() | lane_id() << 8 | wave_id() << 16);
  results.add(group_x() | group_y() << 8 | group_z() << 16 | uniform(groups_x()) << 24);
  results.add(lane_xor<1>(word));
  results.add(lane_xor<2>(word));
  results.add(lane_xor<4>(word));
  results.add(lane_xor<8>(word));
  results.add(lane_xor<16>(word));
  results.add(lane_read(word, word & 31));
  results.add(ballot(word & 1));
}

LS_DEVICE void memory(Results& results, u32 word, u64* totals) {
  LS_SHARED u32 mirror[kThreads];
  LS_SHARED u32 narrow[2];
  LS_SHARED u64 wide[2];
  mirror[thread_id()] = word;
  if (thread_id() < 2) narrow[thread_id()] = 0, wide[thread_id()] = 0;
  wave_barrier();
  results.add(mirror[thread_id() ^ 31]);
  barrier();
  results.add(mirror[thread_id() ^ 63]);

  const u64 long_word = u64(word) << 20;
  atomic_add(&narrow[0], word), atomic_max(&narrow[1], word);
  atomic_add(&wide[0], long_word), atomic_max(&wide[1], long_word);
  barrier();
  results.add(narrow[0]), results.add(narrow[1]), results.add(wide[0]), results.add(wide[1]);

  u32* gemv_totals = reinterpret_cast<u32*>(totals + 2);
  atomic_add(&totals[0], long_word), atomic_max(&totals[1], long_word);
  atomic_add(&gemv_totals[0], word), atomic_max(&gemv_totals[1], word);
}

LS_DEVICE void floats(Results& results, float positive, float any, float turns) {
  const float not_a_number = square_root(-positive);
  results.add(pack_halves(positive, any));
  results.add(multiply_add(positive, any, turns));
  results.add(positive * any + turns);
  results.add(maximum(maximum(any, turns), not_a_number));
  results.add(minimum(not_a_number, minimum(any, turns)));
  results.add(absolute(any));
  results.add(fast_exp2(any));
  results.add(fast_log2(positive));
  results.add(fast_rsqrt(positive));
  results.add(reciprocal(positive));
  results.add(square_root(positive));
  results.add(any / positive);
  results.add(round_even(any));
  results.add(sine_of_turns(turns));
  results.add(cosine_of_turns(turns));
  results.add(round_even(double(any)));
  results.add(double(any) / positive * turns + any);
}

}  // namespace probing

LS_KERNEL(probing::kThreads) void probe(const probe_arguments args) {
  using probing::kThreads;
  const int group = (group_z() * probing::kGroupsY + group_y()) * groups_x() + group_x();
  probing::Results results{global(args.results) + group * probing::kResults * kThreads + thread_id()};
  const Words4* halves = reinterpret_cast<const Words4*>(args.halves) + thread_id();
  const Words2* words = reinterpret_cast<const Words2*>(args.words) + thread_id();
  const float* floats = args.floats + thread_id();
  const Words4 a = load_streaming(halves), b = halves[kThreads];
  const Words2 bytes = load_streaming(words);
  const u32 word = load_streaming(args.words + 2 * thread_id());

  probing::lanes(results, word);
  probing::memory(results, word, args.totals);
  results.add(u32(load_streaming(reinterpret_cast<const u8*>(args.words) + thread_id())) << 16 |
              load_streaming(reinterpret_cast<const u16*>(args.words) + thread_id()));
  results.add(byte_permute(bytes[1], bytes[0], words[2 * kThreads][0]));
  results.add(count_bits(word) | leading_zeros(word >> lane_id()) << 8);

  Floats8 float_sums;
  Ints8 int_sums;
  LS_UNROLL for (int e = 0; e < 8; e++) float_sums[e] = float(e + thread_id()), int_sums[e] = e + thread_id();
  float_sums = wmma_f16(a, b, float_sums);
  int_sums = wmma_i8(bytes, words[kThreads], int_sums);
  LS_UNROLL for (int e = 0; e < 8; e++) results.add(float(float_sums[e]));
  LS_UNROLL for (int e = 0; e < 8; e++) results.add(i32(int_sums[e]));

  results.add(halves_add(a[0], b[0]));
  results.add(halves_mul(a[0], b[0]));
  results.add(halves_fma(a[0], b[0], halves[2 * kThreads][0]));
  results.add(low_half(a[0]));
  results.add(high_half(a[0]));
  probing::floats(results, floats[0], floats[kThreads], floats[2 * kThreads]);
}

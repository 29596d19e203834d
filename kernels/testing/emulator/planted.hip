// Kernels with planted bugs, each beside its cure, which show what the emulator catches.
#include "primitives.h"
#include "primitives/fragments.h"

struct planted_arguments {
  u32* words;
  int count;
  int bug;
};

LS_KERNEL(128) void reverse(const planted_arguments args) {
  LS_SHARED u32 staged[128];
  staged[thread_id()] = args.words[thread_id()];
  if (!args.bug) barrier();
  args.words[thread_id()] = staged[127 - thread_id()];
}

LS_KERNEL(128) void swap_neighbours(const planted_arguments args) {
  LS_SHARED u32 staged[128];
  staged[thread_id()] = args.words[thread_id()];
  if (!args.bug) wave_barrier();
  args.words[thread_id()] = staged[thread_id() ^ 1];
}

// The second use of the array may begin while another wave still reads the first.
LS_KERNEL(128) void reverse_twice(const planted_arguments args) {
  LS_SHARED u32 staged[128];
  u32 word = args.words[thread_id()];
  for (int round = 0; round < 2; round++) {
    staged[thread_id()] = word;
    barrier();
    word = staged[127 - thread_id()];
    if (!args.bug) barrier();
  }
  args.words[thread_id()] = word;
}

// Each group writes its number where `count` says.
LS_KERNEL(32) void store(const planted_arguments args) {
  if (thread_id() == 0) args.words[args.count] = group_x();
}

LS_KERNEL(32) void load(const planted_arguments args) {
  if (thread_id() == 0) args.words[0] = args.words[args.count];
}

LS_KERNEL(32) void store_to_lds(const planted_arguments args) {
  LS_SHARED u32 small[30];
  if (thread_id() == 0) small[args.count] = 1;
  barrier();
  args.words[0] = small[0];
}

LS_KERNEL(64) void misuse(const planted_arguments args) {
  u32 word = thread_id();
  if (args.bug == 1 && lane_id() < 16) word = lane_xor<1>(word);
  if (args.bug == 2 && thread_id() == 5) return;
  if (args.bug == 3 && wave_id() == 1) barrier();
  if (args.bug == 4) word = uniform(word);
  if (args.bug == 5) word = lane_read(word, word);
  if (args.bug == 6) word = byte_permute(word, word, 0x08 + args.count);
  if (args.bug == 7) word = load_streaming(reinterpret_cast<Words4*>(args.words + 1))[0];
  if (args.bug == 8) word /= args.count;
  barrier();
  args.words[thread_id()] = word;
}

// mma.sync m16n8k16, as the PTX manual lays it out: with g = lane / 4 and t = lane % 4, word i of A holds row
// g + 8 (i % 2) and word i of B column g, at k = 2t + 8 (i / 2) for A and 2t + 8i for B. Result i is in row
// g + 8 (i / 2) and column 2t + i % 2.
LS_DEVICE Words4 emulated_mma(Words4 a, u32 b0, u32 b1) {
  Words4 results;
  for (int i = 0; i < 4; i++) {
    const int g = lane_id() / 4, column = lane_id() % 4 * 2 + i % 2;
    float sum = 0;
    for (int pair = 0; pair < 8; pair++) {
      const u32 from_a = lane_read(a[i / 2 + pair / 4 * 2], 4 * g + pair % 4);
      const u32 from_b = lane_read(pair < 4 ? b0 : b1, 4 * column + pair % 4);
      sum += low_half(from_a) * low_half(from_b) + high_half(from_a) * high_half(from_b);
    }
    results[i] = __builtin_bit_cast(u32, sum);
  }
  return results;
}

// From [a, b][lane] to [wmma_f16, CUDA's form][lane], in place.
LS_KERNEL(32) void both_products(const planted_arguments args) {
  const Words4* operands = reinterpret_cast<Words4*>(args.words);
  const Words4 a = operands[lane_id()], b = operands[32 + lane_id()];
  const Floats8 c{1, 2, 3, 4, 5, 6, 7, 8};
  Floats8* products = reinterpret_cast<Floats8*>(args.words);
  products[lane_id()] = wmma_f16(a, b, c);
  products[32 + lane_id()] = fragments::multiply_tiles<float>(a, b, c, emulated_mma);
}

// A 16 x 16 product in gfx12's lane layout, made of two of NVIDIA's 16 x 8 ones.
//
// Word t of lane g + 8s in gfx12's layout is word s of lane 4g + t in a fragment of mma.sync, for operands and, if
// the product is taken transposed, for results. So either way is one 4 x 4 exchange of words.
#pragma once

namespace fragments {

// result[i] = words[i ^ mask], by selects: a variable index would put the words in memory.
LS_DEVICE Words4 reorder(Words4 words, int mask) {
  const Words4 pairs = mask & 1 ? Words4{words[1], words[0], words[3], words[2]} : words;
  return mask & 2 ? Words4{pairs[2], pairs[3], pairs[0], pairs[1]} : pairs;
}

// In step r, each lane sends its word `sender ^ r`, and reads from the lane whose `sender` is its own `receiver ^ r`.
LS_DEVICE Words4 exchange(Words4 words, int sender, int receiver, int first_lane, int lane_stride) {
  const Words4 sent = reorder(words, sender);
  Words4 received;
  LS_UNROLL for (int r = 0; r < 4; r++) received[r] = lane_read(sent[r], first_lane + lane_stride * (receiver ^ r));
  return reorder(received, receiver);
}

LS_DEVICE Words4 from_wmma(Words4 words) { return exchange(words, lane_id() / 8, lane_id() % 4, lane_id() / 4, 8); }
LS_DEVICE Words4 to_wmma(Words4 words) { return exchange(words, lane_id() % 4, lane_id() / 8, lane_id() % 8 * 4, 1); }

// mma(a, b0, b1) is one mma.sync onto zeros, and gives the bits of its four results.
template <class Sum, class Sums, class Mma>
LS_DEVICE Sums multiply_tiles(Words4 a, Words4 b, Sums c, Mma mma) {
  const Words4 rows = from_wmma(a), columns = from_wmma(b);
  const Words4 upper = mma(columns, rows[0], rows[2]), lower = mma(columns, rows[1], rows[3]);
  LS_UNROLL for (int odd = 0; odd < 2; odd++) {
    const Words4 sums = to_wmma(Words4{upper[odd], upper[2 + odd], lower[odd], lower[2 + odd]});
    LS_UNROLL for (int t = 0; t < 4; t++) c[2 * t + odd] += __builtin_bit_cast(Sum, sums[t]);
  }
  return c;
}

}  // namespace fragments

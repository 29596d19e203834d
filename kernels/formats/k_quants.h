// Formats with 256 values to a block, and a small integer scale for each group in it.
#pragma once
#include "block.h"

namespace formats {

// These formats subtract their minimum.
inline u16 negated(u16 half) { return half ^ 0x8000; }

struct TwoLevel : Defaults {
  static constexpr int kValues = 256;
  static constexpr Scales kScales = Scales::kTwoLevel;
};

// f16 scale and minimum; eight 6-bit scales and minimums in 12 bytes; 32 bytes of fifth bits, if any; nibbles.
template <int Id, int Bits>
struct KNibbles : TwoLevel {
  static constexpr int kId = Id, kBits = Bits, kBytes = 16 + 32 * Bits;
  static constexpr bool kHasMinimum = true;

  static void decode(const u8* __restrict bytes, Block& block) {
    block.half[0] = read_u16(bytes);
    block.half_min[0] = negated(read_u16(bytes + 2));
    for (int j = 0; j < 4; j++) {
      const u8 scale = bytes[4 + j], minimum = bytes[8 + j], later_groups = bytes[12 + j];
      block.small[j] = scale & 63;
      block.small_min[j] = minimum & 63;
      block.small[j + 4] = (later_groups & 15) | (scale >> 6) << 4;
      block.small_min[j + 4] = later_groups >> 4 | (minimum >> 6) << 4;
    }
    for (int run = 0; run < 4; run++) split_nibbles(bytes + kBytes - 128 + 32 * run, 32, block.codes + 64 * run);
    if constexpr (Bits == 5)
      for (int group = 0; group < 8; group++)
        for (int j = 0; j < 32; j++) block.codes[32 * group + j] |= (bytes[16 + j] >> group & 1) << 4;
  }
};

using Q4_K = KNibbles<12, 4>;
using Q5_K = KNibbles<13, 5>;

// Code i's two bits, where each run of 32 bytes holds 128 codes, 32 at each shift.
inline u8 two_bits(const u8* bytes, int run_of_32, int j) {
  return bytes[run_of_32 / 4 * 32 + j] >> (run_of_32 % 4 * 2) & 3;
}

// 128 bytes of nibbles; 64 bytes of top two bits; 16 signed scales; f16 scale.
struct Q6_K : TwoLevel {
  static constexpr int kId = 14, kBytes = 210, kBits = 6, kGroup = 16, kZero = 32;

  static void decode(const u8* __restrict bytes, Block& block) {
    for (int half = 0; half < 2; half++) split_nibbles(bytes + 64 * half, 64, block.codes + 128 * half);
    for (int run = 0; run < 8; run++)
      for (int j = 0; j < 32; j++) block.codes[32 * run + j] |= two_bits(bytes + 128, run, j) << 4;
    for (int group = 0; group < 16; group++) block.small[group] = i8(bytes[192 + group]);
    block.half[0] = read_u16(bytes + 208);
  }
};

}  // namespace formats

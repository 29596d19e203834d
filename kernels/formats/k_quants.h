// Formats with 256 values to a block, and a small integer scale for each group in it.
#pragma once
#include "block.h"

namespace formats {

template <int Bits, int Group, Codes Kind, int Zero = 0>
using TwoLevel = Quantized<256, Bits, Group, Scales::kTwoLevel, Kind, Zero>;

// These formats subtract their minimum.
LS_ANYWHERE u16 negated(u16 half) { return half ^ 0x8000; }

// Two bits of code j of a run of 32, where 32 bytes hold four runs, one at each shift.
LS_ANYWHERE u8 two_bits(const u8* bytes, int run, int j) { return bytes[run / 4 * 32 + j] >> (run % 4 * 2) & 3; }

// 16 bytes of a 4-bit scale and minimum each; 64 bytes of codes; f16 scale and minimum.
struct Q2_K : TwoLevel<2, 16, Codes::kAboveMinimum> {
  static constexpr int kId = 10, kBytes = 84;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* __restrict bytes, const u8*, Block& block) {
    for (int group : Team::share(16)) {
      block.small[group] = bytes[group] & 15;
      block.small_min[group] = bytes[group] >> 4;
    }
    for (int run = 0; run < 8; run++)
      for (int j : Team::share(32)) block.codes[32 * run + j] = two_bits(bytes + 16, run, j);
    block.half = read_u16(bytes + 80);
    block.half_min = negated(read_u16(bytes + 82));
  }
};

// 32 bytes of third bits; 64 bytes of low two bits; sixteen 6-bit scales in 12 bytes; f16 scale.
struct Q3_K : TwoLevel<3, 16, Codes::kAroundZero, 4> {
  static constexpr int kId = 11, kBytes = 110;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* __restrict bytes, const u8*, Block& block) {
    for (int run = 0; run < 8; run++)
      for (int j : Team::share(32))
        block.codes[32 * run + j] = two_bits(bytes + 32, run, j) | (bytes[j] >> run & 1) << 2;
    for (int group : Team::share(16)) {
      const int low = bytes[96 + group % 8] >> group / 8 * 4 & 15, high = bytes[104 + group % 4] >> group / 4 * 2 & 3;
      block.small[group] = i8((low | high << 4) - 32);
    }
    block.half = read_u16(bytes + 108);
  }
};

// f16 scale and minimum; eight 6-bit scales and minimums in 12 bytes; 32 bytes of fifth bits, if any; nibbles.
template <int Id, int Bits>
struct KNibbles : TwoLevel<Bits, 32, Codes::kAboveMinimum> {
  static constexpr int kId = Id, kBytes = 16 + 32 * Bits;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* __restrict bytes, const u8*, Block& block) {
    block.half = read_u16(bytes);
    block.half_min = negated(read_u16(bytes + 2));
    for (int j : Team::share(4)) {
      const u8 scale = bytes[4 + j], minimum = bytes[8 + j], later_groups = bytes[12 + j];
      block.small[j] = scale & 63;
      block.small_min[j] = minimum & 63;
      block.small[j + 4] = (later_groups & 15) | (scale >> 6) << 4;
      block.small_min[j + 4] = later_groups >> 4 | (minimum >> 6) << 4;
    }
    for (int run = 0; run < 4; run++) split_nibbles<Team>(bytes + kBytes - 128 + 32 * run, 32, block.codes + 64 * run);
    if constexpr (Bits == 5)
      for (int group = 0; group < 8; group++)
        for (int j : Team::share(32)) block.codes[32 * group + j] |= (bytes[16 + j] >> group & 1) << 4;
  }
};

using Q4_K = KNibbles<12, 4>;
using Q5_K = KNibbles<13, 5>;

// 128 bytes of nibbles; 64 bytes of top two bits; 16 signed scales; f16 scale.
struct Q6_K : TwoLevel<6, 16, Codes::kAroundZero, 32> {
  static constexpr int kId = 14, kBytes = 210;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* __restrict bytes, const u8*, Block& block) {
    for (int half = 0; half < 2; half++) split_nibbles<Team>(bytes + 64 * half, 64, block.codes + 128 * half);
    for (int run = 0; run < 8; run++)
      for (int j : Team::share(32)) block.codes[32 * run + j] |= two_bits(bytes + 128, run, j) << 4;
    for (int group : Team::share(16)) block.small[group] = i8(bytes[192 + group]);
    block.half = read_u16(bytes + 208);
  }
};

}  // namespace formats

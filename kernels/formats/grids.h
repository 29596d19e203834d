// Formats that pick whole vectors from a grid. They decode to one code for each value, which loses nothing but is
// wider.
#pragma once
#include "tabled.h"

namespace formats {

// Seven stored signs, and an eighth that makes the number of minuses even.
LS_ANYWHERE u32 with_parity(u32 signs) {
  u32 parity = signs &= 127;
  for (int shift = 4; shift > 0; shift /= 2) parity ^= parity >> shift;
  return signs | (parity & 1) << 7;
}

// A code is the rank of its value in the grid, with the sign as its top bit.
template <int Bits, int Length>
LS_ANYWHERE void read_vector(const u8* grid, u32 entry, u32 signs, u8* codes) {
  for (int j = 0; j < Length; j++) codes[j] = u8(grid[entry * Length + j] | (signs >> j & 1) << (Bits - 1));
}

LS_ANYWHERE i8 odd_scale(u32 stored) { return i8(2 * stored + 1); }

// f16 scale; 64 entries; for each 32 values a word of four 7-bit signs and a scale.
struct IQ3_XXS : TwoLevelTable {
  static constexpr int kId = 18, kBytes = 98;
  static constexpr Levels kLevels{{4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}};
  static constexpr float kUnit = 0.25f;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* bytes, const u8* grid, Block& block) {
    block.half = read_u16(bytes);
    for (int i : Team::share(64)) {
      const u32 word = read_u32(bytes + 66 + i / 8 * 4);
      block.small[i / 8] = odd_scale(word >> 28);
      read_vector<4, 4>(grid, bytes[2 + i], with_parity(word >> i % 8 / 2 * 7) >> i % 2 * 4, block.codes + 4 * i);
    }
  }
};

// f16 scale; the low bytes of 64 entries; their ninth bits; 32 bytes of signs; eight 4-bit scales.
struct IQ3_S : TwoLevelTable {
  static constexpr int kId = 21, kBytes = 110;
  static constexpr Levels kLevels{{1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* bytes, const u8* grid, Block& block) {
    block.half = read_u16(bytes);
    for (int group : Team::share(8)) block.small[group] = odd_scale(nibble_at(bytes + 106, group));
    for (int i : Team::share(64))
      read_vector<4, 4>(grid, bytes[2 + i] | (bytes[66 + i / 8] >> i % 8 & 1) << 8, nibble_at(bytes + 74, i),
                        block.codes + 4 * i);
  }
};

struct TwoBitGrid : TwoLevel<3, 16, Codes::kInTable, 43> {
  static constexpr Levels kLevels{{8, 25, 43, 0, -8, -25, -43, 0}};
  static constexpr float kUnit = 0.125f;
};

// f16 scale; for each 32 values, four entries and a word of four 7-bit signs and a scale.
struct IQ2_XXS : TwoBitGrid {
  static constexpr int kId = 16, kBytes = 66;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* bytes, const u8* grid, Block& block) {
    block.half = read_u16(bytes);
    for (int i : Team::share(32)) {
      const u8* run = bytes + 2 + i / 4 * 8;
      const u32 word = read_u32(run + 4);
      block.small[i / 2] = odd_scale(word >> 28);
      read_vector<3, 8>(grid, run[i % 4], with_parity(word >> i % 4 * 7), block.codes + 8 * i);
    }
  }
};

// f16 scale; 32 times a 9-bit entry and 7 signs; sixteen 4-bit scales.
struct IQ2_XS : TwoBitGrid {
  static constexpr int kId = 17, kBytes = 74;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* bytes, const u8* grid, Block& block) {
    block.half = read_u16(bytes);
    for (int i : Team::share(32)) {
      const u32 both = read_u16(bytes + 2 + 2 * i);
      block.small[i / 2] = odd_scale(nibble_at(bytes + 66, i / 2));
      read_vector<3, 8>(grid, both & 511, with_parity(both >> 9), block.codes + 8 * i);
    }
  }
};

// f16 scale; the low bytes of 32 entries; 32 bytes of signs; the entries' top two bits; sixteen 4-bit scales.
struct IQ2_S : TwoBitGrid {
  static constexpr int kId = 22, kBytes = 82;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* bytes, const u8* grid, Block& block) {
    block.half = read_u16(bytes);
    for (int i : Team::share(32)) {
      block.small[i / 2] = odd_scale(nibble_at(bytes + 74, i / 2));
      read_vector<3, 8>(grid, bytes[2 + i] | (bytes[66 + i / 4] >> i % 4 * 2 & 3) << 8, bytes[34 + i],
                        block.codes + 8 * i);
    }
  }
};

// The grid holds -1, 0 and 1, and a sign adds or takes an eighth.
struct OneBitGrid : TwoBitGrid {
  static constexpr Levels kLevels{{-7, 1, 9, 0, -9, -1, 7, 0}};
};

// f16 scale; the low bytes of 32 entries; for each 32 values, four entries' top three bits, a 3-bit scale and a sign.
struct IQ1_S : OneBitGrid {
  static constexpr int kId = 19, kBytes = 50;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* bytes, const u8* grid, Block& block) {
    block.half = read_u16(bytes);
    for (int i : Team::share(32)) {
      const u32 word = read_u16(bytes + 34 + i / 4 * 2);
      block.small[i / 2] = odd_scale(word >> 12 & 7);
      read_vector<3, 8>(grid, bytes[2 + i] | (word >> i % 4 * 3 & 7) << 8, 255 * (word >> 15), block.codes + 8 * i);
    }
  }
};

// The low bytes of 32 entries; a nibble each of top three bits and a sign; four times four 3-bit scales and a quarter
// of the f16 scale.
struct IQ1_M : OneBitGrid {
  static constexpr int kId = 29, kBytes = 56;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* bytes, const u8* grid, Block& block) {
    u32 half = 0;
    for (int quarter = 0; quarter < 4; quarter++) half |= bytes[49 + 2 * quarter] >> 4 << 4 * quarter;
    block.half = u16(half);
    for (int i : Team::share(32)) {
      const u32 nibble = nibble_at(bytes + 32, i);
      block.small[i / 2] = odd_scale(read_u16(bytes + 48 + i / 8 * 2) >> i / 2 % 4 * 3 & 7);
      read_vector<3, 8>(grid, bytes[i] | (nibble & 7) << 8, 255 * (nibble >> 3), block.codes + 8 * i);
    }
  }
};

}  // namespace formats

// Formats whose nibbles pick from sixteen uneven levels.
#pragma once
#include "k_quants.h"

namespace formats {

constexpr Levels kIq4Levels({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113});
constexpr Levels kDoubledE2m1({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12});

// f16 scale; nibbles.
struct IQ4_NL : Quantized<32, 4, 32, Scales::kHalf, Codes::kInTable, 127> {
  static constexpr int kId = 20, kBytes = 18;
  static constexpr Levels kLevels = kIq4Levels;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* bytes, const u8*, Block& block) {
    block.half = read_u16(bytes);
    split_nibbles<Team>(bytes + 2, 16, block.codes);
  }
};

using TwoLevelTable = TwoLevel<4, 32, Codes::kInTable, 127>;

// f16 scale; the top two bits of eight scales; their low four bits; nibbles.
struct IQ4_XS : TwoLevelTable {
  static constexpr int kId = 23, kBytes = 136;
  static constexpr Levels kLevels = kIq4Levels;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* bytes, const u8*, Block& block) {
    block.half = read_u16(bytes);
    for (int group = 0; group < 8; group++) {
      block.small[group] = i8((nibble_at(bytes + 4, group) | (read_u16(bytes + 2) >> 2 * group & 3) << 4) - 32);
      split_nibbles<Team>(bytes + 8 + 16 * group, 16, block.codes + 32 * group);
    }
  }
};

// An exponent; nibbles.
struct MXFP4 : Quantized<32, 4, 32, Scales::kPowerOfTwo, Codes::kInTable, 12> {
  static constexpr int kId = 39, kBytes = 17;
  static constexpr Levels kLevels = kDoubledE2m1;
  static constexpr float kUnit = 0.5f;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* bytes, const u8*, Block& block) {
    block.small[0] = i8(bytes[0]);
    split_nibbles<Team>(bytes + 1, 16, block.codes);
  }
};

// Four unsigned E4M3 scales; four runs of nibbles. Read as the top of an f16, an E4M3 number is 256 times too small.
struct NVFP4 : Quantized<64, 4, 16, Scales::kByteFloat, Codes::kInTable, 12> {
  static constexpr int kId = 40, kBytes = 36;
  static constexpr Levels kLevels = kDoubledE2m1;
  static constexpr float kUnit = 128;

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* bytes, const u8*, Block& block) {
    for (int group = 0; group < 4; group++) {
      block.small[group] = bytes[group] == 0x7f ? 0 : bytes[group] & 0x7f;
      split_nibbles<Team>(bytes + 4 + 8 * group, 8, block.codes + 16 * group);
    }
  }
};

}  // namespace formats

// Formats with 32 values and one scale to a block.
#pragma once
#include "block.h"

namespace formats {

// f16 scale; f16 minimum, if any; the fifth bit of each code, if any; 16 bytes of nibbles.
template <int Id, int Bits, bool HasMinimum>
struct Nibbles : Defaults {
  static constexpr int kId = Id, kValues = 32, kBits = Bits, kBytes = 2 + 2 * HasMinimum + 4 * Bits;
  static constexpr bool kHasMinimum = HasMinimum;
  static constexpr int kZero = HasMinimum ? 0 : 1 << (Bits - 1);

  static void decode(const u8* bytes, Block& block) {
    block.half[0] = read_u16(bytes);
    if constexpr (HasMinimum) block.half_min[0] = read_u16(bytes + 2);
    split_nibbles(bytes + kBytes - 16, 16, block.codes);
    if constexpr (Bits == 5) {
      const u32 fifth_bits = read_u32(bytes + kBytes - 20);
      for (int j = 0; j < 32; j++) block.codes[j] |= (fifth_bits >> j & 1) << 4;
    }
  }
};

using Q4_0 = Nibbles<2, 4, false>;
using Q4_1 = Nibbles<3, 4, true>;
using Q5_0 = Nibbles<6, 5, false>;
using Q5_1 = Nibbles<7, 5, true>;

// f16 scale; 32 signed bytes.
struct Q8_0 : Defaults {
  static constexpr int kId = 8, kValues = 32, kBytes = 34, kBits = 8, kZero = 128;

  static void decode(const u8* __restrict bytes, Block& block) {
    block.half[0] = read_u16(bytes);
    for (int j = 0; j < 32; j++) block.codes[j] = bytes[2 + j] ^ 0x80;
  }
};

}  // namespace formats

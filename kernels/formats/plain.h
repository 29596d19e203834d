// Formats with 32 values and one scale to a block. The cache uses three of them, so those are encoded too.
#pragma once
#include "block.h"

namespace formats {

// f16 scale; f16 minimum, if any; then signed bytes, or the fifth bit of each code, if any, and 16 bytes of nibbles.
// `stride` is the distance between a block's bytes, which the cache interleaves with those of other blocks.
template <int Id, int Bits, Codes Kind>
struct Plain : Quantized<32, Bits, 32, Scales::kHalf, Kind, Kind == Codes::kAroundZero ? 1 << (Bits - 1) : 0> {
  static constexpr bool kMinimum = Kind == Codes::kAboveMinimum;
  static constexpr int kId = Id, kCodesAt = 2 + 2 * kMinimum, kBytes = kCodesAt + 4 * Bits;

  static LS_ANYWHERE int code(const u8* bytes, int stride, int j) {
    if (Bits == 8) return bytes[(kCodesAt + j) * stride] ^ 0x80;
    const int nibble = bytes[(kBytes - 16 + j % 16) * stride] >> j / 16 * 4 & 15;
    return Bits == 4 ? nibble : nibble | (bytes[(kCodesAt + j / 8) * stride] >> j % 8 & 1) << 4;
  }

  template <class Team = Alone>
  static LS_ANYWHERE void decode(const u8* __restrict bytes, const u8*, Block& block) {
    block.half = read_u16(bytes);
    if (kMinimum) block.half_min = read_u16(bytes + 2);
    if (Bits == 8) {
      for (int j : Team::share(32)) block.codes[j] = u8(code(bytes, 1, j));
      return;
    }
    split_nibbles<Team>(bytes + kBytes - 16, 16, block.codes);
    if (Bits == 5) {
      const u32 fifth_bits = read_u32(bytes + kCodesAt);
      for (int half = 0; half < 32; half += 16)
        for (int j : Team::share(16)) block.codes[half + j] |= (fifth_bits >> (half + j) & 1) << 4;
    }
  }

  // The scale of a block whose values run from `low` to `high`, as llama.cpp chooses it.
  static LS_ANYWHERE float scale_for(float low, float high) {
    const float extreme = -low > high ? low : high;
    if (kMinimum) return (high - low) / float((1 << Bits) - 1);
    return Bits == 8 ? (extreme < 0 ? -extreme : extreme) / 127 : extreme / -float(Plain::kZero);
  }

  static LS_ANYWHERE int code_for(float value, float low, float scale) {
    constexpr float top = (1 << Bits) - 1;
    const float steps = (kMinimum ? value - low : value) * (scale != 0 ? 1 / scale : 0) + (Plain::kZero + 0.5f);
    return int(steps > 0 ? (steps < top ? steps : top) : 0);
  }

  static LS_ANYWHERE void encode(const float* values, u8* bytes, int stride) {
    float low = values[0], high = values[0];
    for (int j = 1; j < 32; j++) {
      low = values[j] < low ? values[j] : low;
      high = values[j] > high ? values[j] : high;
    }
    const float scale = scale_for(low, high);
    const u32 halves = float_to_half(scale) | u32(float_to_half(low)) << 16;
    u8 block[kBytes] = {};
    for (int i = 0; i < kCodesAt; i++) block[i] = u8(halves >> 8 * i);
    for (int j = 0; j < 32; j++) {
      const int chosen = code_for(values[j], low, scale);
      if constexpr (Bits == 8) block[kCodesAt + j] = u8(chosen ^ 0x80);
      if (Bits < 8) block[kBytes - 16 + j % 16] |= (chosen & 15) << j / 16 * 4;
      if (Bits == 5) block[kCodesAt + j / 8] |= chosen >> 4 << j % 8;
    }
    for (int i = 0; i < kBytes; i++) bytes[i * stride] = block[i];
  }
};

using Q4_0 = Plain<2, 4, Codes::kAroundZero>;
using Q4_1 = Plain<3, 4, Codes::kAboveMinimum>;
using Q5_0 = Plain<6, 5, Codes::kAroundZero>;
using Q5_1 = Plain<7, 5, Codes::kAboveMinimum>;
using Q8_0 = Plain<8, 8, Codes::kAroundZero>;

}  // namespace formats

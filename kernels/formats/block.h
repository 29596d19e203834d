// The one form that every quantized format decodes to. Kernels know this form, and no format.
// These headers include nothing else, so that device code can use them too.
#pragma once

namespace formats {

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned int;

enum class Scales {
  kHalf,      // scale = half[group]; minimum = half_min[group]
  kTwoLevel,  // scale = half[0] * small[group]; minimum = half_min[0] * small_min[group]
};

// value = scale * (code - kZero) + minimum
struct Block {
  u8 codes[256];
  u16 half[4];  // f16 bits
  u16 half_min[4];
  i8 small[16];
  i8 small_min[16];
};

// A format also has kId (its GGUF type), kValues and kBytes (of a block), kBits (of a code), and decode().
struct Defaults {
  static constexpr int kGroup = 32;  // values that share a scale: 16 or 32
  static constexpr Scales kScales = Scales::kHalf;
  static constexpr bool kHasMinimum = false;
  static constexpr int kZero = 0;
};

inline u16 read_u16(const u8* bytes) { return u16(bytes[0] | bytes[1] << 8); }
inline u32 read_u32(const u8* bytes) { return read_u16(bytes) | u32(read_u16(bytes + 2)) << 16; }

// Byte j holds code j in its low half and code j + count in its high half.
inline void split_nibbles(const u8* __restrict bytes, int count, u8* __restrict codes) {
  for (int j = 0; j < count; j++) {
    codes[j] = bytes[j] & 15;
    codes[j + count] = bytes[j] >> 4;
  }
}

inline float half_to_float(u16 half) {
  const u32 sign = u32(half & 0x8000) << 16, rest = half & 0x7fff;
  if (rest < 0x400) return (sign ? -0x1p-24f : 0x1p-24f) * float(rest);
  return __builtin_bit_cast(float, sign | ((rest << 13) + (rest >= 0x7c00 ? 0x70000000u : 0x38000000u)));
}

// Rounds to nearest, ties to even.
inline u16 float_to_half(float value) {
  const u32 bits = __builtin_bit_cast(u32, value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
  if (rest >= 0x47800000) return u16(sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00));
  // Adding a half leaves a subnormal's ten bits, rounded, at the bottom of the sum.
  if (rest < 0x38800000) return u16(sign | (__builtin_bit_cast(u32, __builtin_fabsf(value) + 0.5f) & 0x7ff));
  return u16(sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13);
}

// Writes the kValues values of one block.
template <class Format>
inline void dequantize(const u8* bytes, float* __restrict values) {
  Block block;
  Format::decode(bytes, block);
  constexpr bool two_level = Format::kScales == Scales::kTwoLevel;
  for (int group = 0; group < Format::kValues / Format::kGroup; group++) {
    float scale = half_to_float(block.half[two_level ? 0 : group]), minimum = 0;
    if constexpr (two_level) scale *= block.small[group];
    if constexpr (Format::kHasMinimum)
      minimum =
          two_level ? half_to_float(block.half_min[0]) * block.small_min[group] : half_to_float(block.half_min[group]);
    for (int i = group * Format::kGroup; i < (group + 1) * Format::kGroup; i++)
      values[i] = scale * float(block.codes[i] - Format::kZero) + minimum;
  }
}

}  // namespace formats

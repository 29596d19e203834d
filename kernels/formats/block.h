// The one form that every quantized format decodes to. Kernels know this form, and no format.
// These headers include nothing else, so that device code can use them too.
#pragma once

#ifndef LS_ANYWHERE
#define LS_ANYWHERE inline
#endif

namespace formats {

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

enum class Scales {
  kHalf,        // scale = half; minimum = half_min
  kTwoLevel,    // scale = half * small[group]; minimum = half_min * small_min[group]
  kPowerOfTwo,  // scale = 2^(small[group] - 127), the byte being unsigned
  kNone,        // the codes are f16 values
  kByteFloat,   // scale = the f16 whose bits are small[group] << 7
};

enum class Codes {
  kAroundZero,    // value = scale * (code - kZero)
  kAboveMinimum,  // value = scale * code + minimum
  kInTable,       // value = scale * kLevels[code] * kUnit
};

struct Block {
  u8 codes[256];
  u16 half;  // f16 bits
  u16 half_min;
  i8 small[16];
  i8 small_min[16];
};

// first, first + Step... below `last`, for a range-based loop.
template <int Step>
struct Indices {
  int first, last;

  LS_ANYWHERE Indices begin() const { return *this; }
  LS_ANYWHERE int end() const { return last; }
  LS_ANYWHERE int operator*() const { return first; }
  LS_ANYWHERE void operator++() { first += Step; }
  LS_ANYWHERE bool operator!=(int end) const { return first < end; }
};

// A decoder's Team says which iterations of a loop fall to this thread. On a GPU that is by index % 32, so a later loop
// may change a code only in an iteration with the same remainder as the one that wrote it.
struct Alone {
  static LS_ANYWHERE Indices<1> share(int count) { return {0, count}; }
};

// A table of sixteen signed bytes, as numbers, since device code cannot index a host's constant.
struct Levels {
  u64 low = 0, high = 0;

  constexpr Levels() = default;
  constexpr Levels(const int (&levels)[16]) {
    for (int i = 0; i < 16; i++) (i < 8 ? low : high) |= u64(u8(levels[i])) << i % 8 * 8;
  }
  constexpr LS_ANYWHERE int operator[](int code) const { return i8((code < 8 ? low : high) >> code % 8 * 8); }
};

// A format derives from this, and adds kId (its GGUF type), kBytes (of a block) and decode(bytes, grid, block).
// A grid is a format's table of vectors, each element as the rank of its value. The host has it from the gguf package.
template <int Values, int Bits, int Group, Scales ScaleKind, Codes CodeKind, int Zero = 0>
struct Quantized {
  using Layout = Quantized;  // what kernels are compiled for: formats that differ only in unit and table share one
  static constexpr int kValues = Values, kBits = Bits;  // in a block; of a code
  static constexpr int kGroup = Group;                  // values that share a scale: 16 or 32
  static constexpr int kZero = Zero;                    // with a table, a bound on the size of its levels
  static constexpr Scales kScales = ScaleKind;
  static constexpr bool kHasMinimum = CodeKind == Codes::kAboveMinimum, kHasTable = CodeKind == Codes::kInTable;
  static constexpr float kUnit = 1;
  static constexpr Levels kLevels{};
};

LS_ANYWHERE u16 read_u16(const u8* bytes, int stride = 1) { return u16(bytes[0] | bytes[stride] << 8); }
LS_ANYWHERE u32 read_u32(const u8* bytes) { return read_u16(bytes) | u32(read_u16(bytes + 2)) << 16; }

// Byte j holds code j in its low half and code j + count in its high half.
template <class Team>
LS_ANYWHERE void split_nibbles(const u8* __restrict bytes, int count, u8* __restrict codes) {
  for (int j : Team::share(count)) {
    codes[j] = bytes[j] & 15;
    codes[j + count] = bytes[j] >> 4;
  }
}

// Number `index` of a run of 4-bit numbers, two to a byte with the low half first.
LS_ANYWHERE int nibble_at(const u8* bytes, int index) { return bytes[index / 2] >> index % 2 * 4 & 15; }

LS_ANYWHERE float half_to_float(u16 half) {
  const u32 sign = u32(half & 0x8000) << 16, rest = half & 0x7fff;
  if (rest < 0x400) return (sign ? -0x1p-24f : 0x1p-24f) * float(rest);
  return __builtin_bit_cast(float, sign | ((rest << 13) + (rest >= 0x7c00 ? 0x70000000u : 0x38000000u)));
}

// Rounds to nearest, ties to even.
LS_ANYWHERE u16 float_to_half(float value) {
  const u32 bits = __builtin_bit_cast(u32, value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
  if (rest >= 0x47800000) return u16(sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00));
  // Adding a half leaves a subnormal's ten bits, rounded, at the bottom of the sum.
  if (rest < 0x38800000) return u16(sign | (__builtin_bit_cast(u32, __builtin_bit_cast(float, rest) + 0.5f) & 0x7ff));
  return u16(sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13);
}

template <Scales kind>
LS_ANYWHERE float scale_of(u16 half, i8 small) {
  if (kind == Scales::kHalf) return half_to_float(half);
  if (kind == Scales::kTwoLevel) return half_to_float(half) * float(small);
  if (kind == Scales::kPowerOfTwo) return __builtin_bit_cast(float, u32(u8(small)) << 23);
  return half_to_float(u16(small << 7));
}

template <class Format>
LS_ANYWHERE float value_at(const Block& block, int index) {
  constexpr Levels levels = Format::kLevels;
  constexpr bool has_half = Format::kScales <= Scales::kTwoLevel, has_small = Format::kScales != Scales::kHalf;
  const int group = index / Format::kGroup, code = block.codes[index];
  const float scale = scale_of<Format::kScales>(has_half ? block.half : 0, has_small ? block.small[group] : 0);
  const float value = Format::kUnit * scale * float(Format::kHasTable ? levels[code] : code - Format::kZero);
  if (!Format::kHasMinimum) return value;
  return value + scale_of<Format::kScales>(block.half_min, has_small ? block.small_min[group] : 0);
}

// Writes the kValues values of one block.
template <class Format>
LS_ANYWHERE void dequantize(const u8* bytes, const u8* grid, float* __restrict values) {
  Block block;
  Format::decode(bytes, grid, block);
  for (int first = 0; first < Format::kValues; first += Format::kGroup)
    for (int i = 0; i < Format::kGroup; i++) values[first + i] = value_at<Format>(block, first + i);
}

}  // namespace formats

// Unquantized formats.
#pragma once
#include "block.h"

namespace formats {

template <int Id, class Bits>
struct FloatFormat {
  static constexpr int kId = Id, kValues = 1, kBytes = sizeof(Bits);
  using Stored = Bits;
};

struct F32 : FloatFormat<0, float> {
  static float widen(float stored) { return stored; }
  static float narrow(float value) { return value; }
};

struct F16 : FloatFormat<1, u16> {
  static float widen(u16 stored) { return half_to_float(stored); }
  static u16 narrow(float value) { return float_to_half(value); }
};

struct BF16 : FloatFormat<30, u16> {
  static float widen(u16 stored) { return __builtin_bit_cast(float, u32(stored) << 16); }
};

template <class Format>
constexpr bool kIsFloat = Format::kValues == 1;

}  // namespace formats

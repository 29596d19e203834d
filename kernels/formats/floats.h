// Unquantized formats. read() takes bytes of any alignment.
#pragma once
#include "block.h"

namespace formats {

template <int Id, class Bits>
struct FloatFormat {
  static constexpr int kId = Id, kValues = 1, kBytes = sizeof(Bits);
  using Stored = Bits;
};

struct F32 : FloatFormat<0, float> {
  static LS_ANYWHERE float read(const u8* bytes) { return __builtin_bit_cast(float, read_u32(bytes)); }
  static LS_ANYWHERE float narrow(float value) { return value; }
};

struct F16 : FloatFormat<1, u16> {
  static LS_ANYWHERE float read(const u8* bytes) { return half_to_float(read_u16(bytes)); }
  static LS_ANYWHERE u16 narrow(float value) { return float_to_half(value); }
};

struct BF16 : FloatFormat<30, u16> {
  static LS_ANYWHERE float read(const u8* bytes) { return __builtin_bit_cast(float, u32(read_u16(bytes)) << 16); }
};

template <class Format>
constexpr bool kIsFloat = Format::kValues == 1;

}  // namespace formats

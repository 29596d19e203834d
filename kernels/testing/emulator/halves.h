// Conversions between f16 and f32, in hardware where the host has them.
#pragma once
#include <stdint.h>

namespace emulator {

using Quad = float __attribute__((vector_size(16)));  // a pair of halves fills the first two

#ifdef __F16C__
// In assembly, as the header of intrinsics takes longer to compile than most kernels.
using Words = uint32_t __attribute__((vector_size(16)));
inline Quad widen(uint32_t pair) {
  Quad values;
  asm("vcvtph2ps %1, %0" : "=x"(values) : "x"(Words{pair}));
  return values;
}
inline uint32_t narrow(Quad values) {
  Words pairs;
  asm("vcvtps2ph $0, %1, %0" : "=x"(pairs) : "x"(values));
  return pairs[0];
}
#else
#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif
struct HalfPair {
  Half low, high;
};
inline Quad widen(uint32_t pair) {
  const auto halves = __builtin_bit_cast(HalfPair, pair);
  return Quad{float(halves.low), float(halves.high)};
}
inline uint32_t narrow(Quad values) { return __builtin_bit_cast(uint32_t, HalfPair{Half(values[0]), Half(values[1])}); }
#endif

}  // namespace emulator

// Conversions between f16 and f32, in hardware where the host has them.
#pragma once
#include <stdint.h>
#ifdef __F16C__
#include <immintrin.h>
#endif

namespace stand_in {

using Quad = float __attribute__((vector_size(16)));  // a pair of halves fills the first two

#ifdef __F16C__
inline Quad widen(uint32_t pair) { return _mm_cvtph_ps(_mm_cvtsi32_si128(pair)); }
inline uint32_t narrow(Quad values) { return _mm_cvtsi128_si32(_mm_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }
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

}  // namespace stand_in

// The vector primitives: all that differs between instruction sets. The build compiles every kernel once for each set.
// Nothing is contracted or reassociated by the compiler, so a sum has the order that the source gives it.
#pragma once
#include <cstdint>
#include <cstring>

#include "../formats/floats.h"

#if defined(LS_EMULATED_INTRINSICS)
#include "../testing/intrinsics.h"
#define LS_X86(name) emulated::X86<4 * kLanes>::name
#elif defined(LS_AVX512)
#include <immintrin.h>
#define LS_X86(name) _mm512_##name
#elif defined(LS_AVX2)
#include <immintrin.h>
#define LS_X86(name) _mm256_##name
#endif

#define LS_INLINE inline __attribute__((always_inline))
#define LS_UNROLL _Pragma("GCC unroll 16")

#if defined(LS_AVX512)
constexpr int kLanes = 16;
#elif defined(LS_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <class Element, int Bytes>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(Bytes)));
};
using Floats = VectorOf<float, 4 * kLanes>::Type;
using Ints = VectorOf<int32_t, 4 * kLanes>::Type;
using Words = VectorOf<uint32_t, 4 * kLanes>::Type;
using Shorts = VectorOf<int16_t, 4 * kLanes>::Type;

template <class Value>
LS_INLINE Value load(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class Value>
LS_INLINE void store(void* address, Value value) {
  std::memcpy(address, &value, sizeof value);
}

// Subtracting zero keeps every value, the sign of zero included, so it compiles to a bare broadcast.
LS_INLINE Floats splat(float value) { return value - Floats{}; }
LS_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

#ifdef LS_X86

#if defined(LS_AVX512)
using Register = __m512i;
using HalfRegister = __m256i;
#else
using Register = __m256i;
using HalfRegister = __m128i;
#endif

LS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return LS_X86(fmadd_ps)(a, b, c); }
LS_INLINE Floats load_halves(const void* address) { return LS_X86(cvtph_ps)(load<HalfRegister>(address)); }
LS_INLINE Words load_widened_u16(const void* address) {
  return Words(LS_X86(cvtepu16_epi32)(load<HalfRegister>(address)));
}
LS_INLINE Ints load_widened_i8(const void* address) {
  if constexpr (kLanes == 16) return Ints(LS_X86(cvtepi8_epi32)(load<__m128i>(address)));
  return Ints(LS_X86(cvtepi8_epi32)(__m128i{load<long long>(address), 0}));
}

#else

LS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
LS_INLINE Words load_widened_u16(const void* address) {
  return __builtin_convertvector(load<VectorOf<uint16_t, 2 * kLanes>::Type>(address), Words);
}
LS_INLINE Ints load_widened_i8(const void* address) {
  return __builtin_convertvector(load<VectorOf<int8_t, kLanes>::Type>(address), Ints);
}
LS_INLINE Floats load_halves(const void* address) {
  const Words halves = load_widened_u16(address), rest = halves & 0x7fff;
  const Words normal = (rest << 13) + (rest >= 0x7c00 ? Words{} + 0x70000000 : Words{} + 0x38000000);
  const Words subnormal = Words(__builtin_convertvector(Ints(rest), Floats) * 0x1p-24f);
  return Floats((rest < 0x400 ? subnormal : normal) | (halves & 0x8000) << 16);
}

#endif

template <class Format>
LS_INLINE Floats load_floats(const typename Format::Stored* address) {
  if constexpr (Format::kId == formats::F32::kId) return load<Floats>(address);
  if constexpr (Format::kId == formats::F16::kId) return load_halves(address);
  return Floats(load_widened_u16(address) << 16);
}

LS_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// Without VNNI, products are summed in 16 bits for as long as they cannot overflow. That needs activations whose
// neighbours (2i, 2i + 1) add up to at most kPairLimit in size.
#if defined(LS_VNNI)
constexpr bool kSumsInShorts = false;
#else
constexpr bool kSumsInShorts = true;
#endif
constexpr int kPairLimit = 128;

// In each lane: the sum over the steps of four unsigned codes, at most MaxCode, times that step's four activations.
template <int MaxCode, int Steps>
LS_INLINE Ints dot_quads(const Words* codes, const int8_t* activations) {
  const auto quad = [&](int step) { return Ints{} + load<int32_t>(activations + 4 * step); };
  Ints sum{};
#if defined(LS_VNNI)
  LS_UNROLL for (int step = 0; step < Steps; step++) {
#if defined(LS_AVX512)
    sum = Ints(LS_X86(dpbusd_epi32)(Register(sum), Register(codes[step]), Register(quad(step))));
#else
    sum = Ints(LS_X86(dpbusd_avx_epi32)(Register(sum), Register(codes[step]), Register(quad(step))));
#endif
  }
#else
  constexpr int run = INT16_MAX / (MaxCode * kPairLimit);
  LS_UNROLL for (int first = 0; first < Steps; first += run) {
    Shorts pairs{};
    LS_UNROLL for (int step = first; step < (first + run < Steps ? first + run : Steps); step++) {
#ifdef LS_X86
      pairs += Shorts(LS_X86(maddubs_epi16)(Register(codes[step]), Register(quad(step))));
#else
      const Shorts weights = Shorts(codes[step]), inputs = Shorts(quad(step));
      const Shorts low_inputs = Shorts(Words(quad(step)) << 8) >> 8;
      pairs += (weights & 255) * low_inputs + (weights >> 8 & 255) * (inputs >> 8);
#endif
    }
#ifdef LS_X86
    sum += Ints(LS_X86(madd_epi16)(Register(pairs), Register(Shorts{} + 1)));
#else
    sum += (Ints(Words(pairs) << 16) >> 16) + (Ints(pairs) >> 16);
#endif
  }
#endif
  return sum;
}

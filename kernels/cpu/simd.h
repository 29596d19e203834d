// The vector primitives: all that differs between instruction sets. The build compiles every kernel once for each set.
// Nothing is contracted or reassociated by the compiler, so a sum has the order that the source gives it.
#pragma once
#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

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

#define LS_ROLLED _Pragma("GCC unroll 1")
#if defined(LS_EMULATED_INTRINSICS)
// Each intrinsic is a loop here, and many copies of those take minutes to compile.
#define LS_INLINE inline
#define LS_UNROLL
#else
#define LS_INLINE inline __attribute__((always_inline))
#define LS_UNROLL _Pragma("GCC unroll 16")
#endif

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
// Each byte of `indices` picks one of the 16 bytes that the table repeats.
LS_INLINE Words look_up(Words table, Words indices) {
  return Words(LS_X86(shuffle_epi8)(Register(table), Register(indices)));
}

#else

LS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
LS_INLINE Words load_widened_u16(const void* address) {
  return __builtin_convertvector(load<VectorOf<uint16_t, 2 * kLanes>::Type>(address), Words);
}
LS_INLINE Ints load_widened_i8(const void* address) {
  return __builtin_convertvector(load<VectorOf<int8_t, kLanes>::Type>(address), Ints);
}
LS_INLINE Words look_up(Words table, Words indices) {
  using Bytes = VectorOf<uint8_t, 16>::Type;
#if defined(__clang__)
  Bytes picked;
  for (int i = 0; i < 16; i++) picked[i] = Bytes(table)[Bytes(indices)[i]];
  return Words(picked);
#else
  return Words(__builtin_shuffle(Bytes(table), Bytes(indices)));
#endif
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

// Rounds to nearest, ties to even.
template <class Format>
LS_INLINE void store_floats(typename Format::Stored* address, Floats values) {
#ifdef LS_X86
  if constexpr (Format::kId == formats::F16::kId) return store(address, LS_X86(cvtps_ph)(values, 0));
#endif
  for (int i = 0; i < kLanes; i++) address[i] = Format::narrow(values[i]);
}

LS_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// Stops the compiler from regrouping an integer sum, which it does at the price of spilling every product.
template <class Vector>
LS_INLINE void keep_in_register([[maybe_unused]] Vector& value) {
#if defined(__x86_64__) && !defined(LS_EMULATED_INTRINSICS)
  asm("" : "+v"(value));
#endif
}

// Makes the compiler address by constant offsets from this pointer. Otherwise it keeps each offset on the stack.
// What is read through it is also read again each time, and not copied to the stack ahead of a loop.
template <class Element>
LS_INLINE void keep_as_base(Element*& pointer) {
  asm volatile("" : "+r"(pointer));
}

// Without VNNI, products are summed in 16 bits for as long as they cannot overflow. That needs activations whose
// neighbours (2i, 2i + 1) add up to at most kPairLimit in size.
#if defined(LS_VNNI)
constexpr bool kSumsInShorts = false;
#else
constexpr bool kSumsInShorts = true;
#endif
constexpr int kPairLimit = 128;

// x86 widens those sums by a multiplication, which can apply a whole-number factor at no cost.
#if defined(LS_X86) && !defined(LS_VNNI)
constexpr bool kSumsTakeFactors = true;
#else
constexpr bool kSumsTakeFactors = false;
#endif

// Each 32-bit lane's low half, in both its halves.
LS_INLINE Shorts repeat_low_halves(Ints values) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(Shorts(values), Shorts(values), (Lane & ~1)...);
#else
    return __builtin_shuffle(Shorts(values), Shorts{(Lane & ~1)...});
#endif
  }(std::make_integer_sequence<int, 2 * kLanes>{});
}

// In each lane: a running sum of products, four unsigned codes of at most MaxCode by four signed activations a step.
template <int MaxCode, int GroupSteps>
class QuadSum {
 public:
  // The steps that are summed in 16 bits.
  static constexpr int kRun = std::bit_floor(unsigned(std::min(GroupSteps, INT16_MAX / (MaxCode * kPairLimit))));

  // Steps count from 0, and must be known when compiling. The sum is whole after each GroupSteps of them.
  // The group's factor is in both halves of a lane, and must be 1 unless kSumsTakeFactors.
  LS_INLINE void add(int step, Words codes, Ints activations, [[maybe_unused]] Shorts factor) {
#if defined(LS_VNNI) && defined(LS_AVX512)
    sum_ = Ints(LS_X86(dpbusd_epi32)(Register(step ? sum_ : Ints{}), Register(codes), Register(activations)));
#elif defined(LS_VNNI)
    sum_ = Ints(LS_X86(dpbusd_avx_epi32)(Register(step ? sum_ : Ints{}), Register(codes), Register(activations)));
#else
    pairs_ = step % kRun ? pairs_ + multiply_pairs(codes, activations) : multiply_pairs(codes, activations);
    if ((step + 1) % kRun == 0) {
      sum_ = step < kRun ? widen(pairs_, factor) : sum_ + widen(pairs_, factor);
      keep_in_register(sum_);
    } else {
      keep_in_register(pairs_);
    }
#endif
  }

  LS_INLINE Ints total() const { return sum_; }

 private:
#ifdef LS_X86
  static LS_INLINE Shorts multiply_pairs(Words codes, Ints activations) {
    return Shorts(LS_X86(maddubs_epi16)(Register(codes), Register(activations)));
  }
  static LS_INLINE Ints widen(Shorts pairs, Shorts factor) {
    return Ints(LS_X86(madd_epi16)(Register(pairs), Register(factor)));
  }
#else
  static LS_INLINE Shorts multiply_pairs(Words codes, Ints activations) {
    const Shorts low_activations = Shorts(Words(activations) << 8) >> 8;
    return (Shorts(codes) & 255) * low_activations + (Shorts(codes) >> 8 & 255) * (Shorts(activations) >> 8);
  }
  static LS_INLINE Ints widen(Shorts pairs, Shorts) { return (Ints(Words(pairs) << 16) >> 16) + (Ints(pairs) >> 16); }
#endif

  Ints sum_{};
  Shorts pairs_{};
};

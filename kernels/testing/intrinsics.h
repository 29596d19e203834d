// The x86 intrinsics that the kernels use, in plain C++, after the pseudocode of Intel's manual. With these the tests
// run the source of every instruction set on any processor. Never part of an installed build.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "../formats/block.h"

namespace emulated {

template <class Element, int Bytes>
struct Vector {
  typedef Element Type __attribute__((vector_size(Bytes)));
};

template <class Element, class Register>
auto as(Register value) {
  return typename Vector<Element, sizeof(Register)>::Type(value);
}

template <class Element, int Bytes, class Lane>
auto from_lanes(Lane lane) {
  typename Vector<Element, Bytes>::Type result{};
  for (int i = 0; i < int(Bytes / sizeof(Element)); i++) result[i] = Element(lane(i));
  return result;
}

template <int Bytes>
struct X86 {
  using Register = typename Vector<long long, Bytes>::Type;
  using Half = typename Vector<long long, Bytes / 2>::Type;
  using Singles = typename Vector<float, Bytes>::Type;

  static Singles fmadd_ps(Singles a, Singles b, Singles c) {
    return from_lanes<float, Bytes>([&](int i) { return std::fma(a[i], b[i], c[i]); });
  }
  static Singles cvtph_ps(Half a) {
    return from_lanes<float, Bytes>([&](int i) { return formats::half_to_float(as<uint16_t>(a)[i]); });
  }
  static Half cvtps_ph(Singles a, int /* to nearest */) {
    return Half(from_lanes<uint16_t, Bytes / 2>([&](int i) { return formats::float_to_half(a[i]); }));
  }
  static Register cvtepu16_epi32(Half a) {
    return Register(from_lanes<int32_t, Bytes>([&](int i) { return as<uint16_t>(a)[i]; }));
  }
  static Register cvtepi8_epi32(Vector<long long, 16>::Type a) {
    return Register(from_lanes<int32_t, Bytes>([&](int i) { return as<int8_t>(a)[i]; }));
  }
  static Register shuffle_epi8(Register a, Register b) {
    return Register(from_lanes<uint8_t, Bytes>([table = as<uint8_t>(a), indices = as<uint8_t>(b)](int i) {
      return indices[i] & 128 ? 0 : table[i / 16 * 16 + (indices[i] & 15)];
    }));
  }
  static Register maddubs_epi16(Register a, Register b) {
    const auto product = [u = as<uint8_t>(a), s = as<int8_t>(b)](int i) { return u[i] * s[i]; };
    return Register(from_lanes<int16_t, Bytes>(
        [&](int i) { return std::clamp(product(2 * i) + product(2 * i + 1), INT16_MIN, INT16_MAX); }));
  }
  static Register madd_epi16(Register a, Register b) {
    const auto product = [x = as<int16_t>(a), y = as<int16_t>(b)](int i) { return x[i] * y[i]; };
    return Register(from_lanes<int32_t, Bytes>([&](int i) { return product(2 * i) + product(2 * i + 1); }));
  }
  static Register dpbusd_epi32(Register sum, Register a, Register b) {
    const auto product = [u = as<uint8_t>(a), s = as<int8_t>(b)](int i) { return u[i] * s[i]; };
    return Register(from_lanes<int32_t, Bytes>([&](int i) {
      return as<int32_t>(sum)[i] + product(4 * i) + product(4 * i + 1) + product(4 * i + 2) + product(4 * i + 3);
    }));
  }
  static Register dpbusd_avx_epi32(Register sum, Register a, Register b) { return dpbusd_epi32(sum, a, b); }
};

}  // namespace emulated

using __m128i = emulated::Vector<long long, 16>::Type;
using __m256i = emulated::Vector<long long, 32>::Type;
using __m512i = emulated::Vector<long long, 64>::Type;

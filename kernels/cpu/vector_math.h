// Arithmetic on rows of floats that several ops share.
#pragma once
#include <algorithm>
#include <cmath>
#include <utility>

#include "ops.h"
#include "simd.h"

// Lane i gets lane i ^ Distance.
template <int Distance, class Vector>
LS_INLINE Vector swap_lanes(Vector vector) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(vector, vector, (Lane ^ Distance)...);
#else
    return __builtin_shuffle(vector, Ints{(Lane ^ Distance)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

// Halves are folded onto each other, so the order is fixed.
template <int Distance = kLanes / 2, class Vector, class Combine>
LS_INLINE auto fold_lanes(Vector vector, Combine combine) {
  if constexpr (Distance == 0)
    return vector[0];
  else
    return fold_lanes<Distance / 2>(combine(vector, swap_lanes<Distance>(vector)), combine);
}

LS_INLINE float sum_lanes(Floats vector) {
  return fold_lanes(vector, [](Floats a, Floats b) { return a + b; });
}

LS_INLINE float max_lanes(Floats vector) {
  return fold_lanes(vector, [](Floats a, Floats b) { return max(a, b); });
}

// The first `count` floats (all, if there are more than a vector holds), and `filler` in the other lanes.
LS_INLINE Floats load_some(const float* address, int count, float filler = 0) {
  if (count >= kLanes) return load<Floats>(address);
  Floats vector = splat(filler);
  for (int i = 0; i < count; i++) vector[i] = address[i];
  return vector;
}

LS_INLINE void store_some(float* address, int count, Floats vector) {
  if (count >= kLanes) return store(address, vector);
  for (int i = 0; i < count; i++) address[i] = vector[i];
}

// e^x to two units in the last place; exactly 0 below -87, and capped at e^88. NaN stays NaN.
LS_INLINE Floats exp(Floats x) {
  const Floats capped = x > 88.0f ? splat(88.0f) : x;
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
  const Floats shifted = multiply_add(capped, splat(1.44269504f), splat(0x1.8p23f)), whole = shifted - 0x1.8p23f;
  const Floats rest = multiply_add(whole, splat(2.12194440e-4f), multiply_add(whole, splat(-0.693359375f), capped));
  Floats series = splat(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = multiply_add(series, rest, splat(term));
  return x < -87.0f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// 2^x for x up to 0, to a relative error of 2e-7, in half the instructions. It stops at 2^-64, which no sum that
// holds a 1 can tell from 0, and whose products are not subnormal. NaN stays NaN.
LS_INLINE Floats softmax_weight(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the power's exponent field in the low bits
  Floats least = splat(-64.0f);
  keep_in_register(least);  // against a constant, GCC compares and blends
  const Floats bounded = max(least, x), shifted = bounded + kRounder, rest = bounded - (shifted - kRounder);
  Floats series = splat(0.00132647273f);
  for (const float term : {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.0f})
    series = multiply_add(series, rest, splat(term));
  return series * Floats(Words(shifted) << 23);
}

LS_INLINE Floats silu(Floats x) { return x / (1.0f + exp(-x)); }
LS_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
LS_INLINE float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

LS_INLINE float dot(const float* a, const float* b, int width) {
  Floats sums{};
  for (int i = 0; i < width; i += kLanes)
    sums = multiply_add(load_some(a + i, width - i), load_some(b + i, width - i), sums);
  return sum_lanes(sums);
}

inline float sum_of_squares(const float* x, int width) { return dot(x, x, width); }

// RMSNorm, or a copy when the norm is absent. `out` must not overlap `x`.
inline void rms_norm(const float* __restrict x, int width, const ls_rms_norm& norm, float* __restrict out) {
  if (!norm.weight) {
    std::copy_n(x, width, out);
    return;
  }
  const float scale = 1 / std::sqrt(sum_of_squares(x, width) / float(width) + norm.epsilon);
  for (int i = 0; i < width; i++) out[i] = x[i] * scale * norm.weight[i];
}

// Arithmetic on rows of floats that several ops share.
#pragma once
#include <algorithm>
#include <cmath>

#include "ops.h"
#include "simd.h"

// Halves are folded onto each other, so the order is fixed.
template <class Combine>
LS_INLINE float fold_lanes(Floats vector, Combine combine) {
  float lanes[kLanes];
  store(lanes, vector);
  LS_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    LS_UNROLL for (int i = 0; i < half; i++) lanes[i] = combine(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

LS_INLINE float sum_lanes(Floats vector) {
  return fold_lanes(vector, [](float a, float b) { return a + b; });
}

LS_INLINE float max_lanes(Floats vector) {
  return fold_lanes(vector, [](float a, float b) { return a > b ? a : b; });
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

LS_INLINE Floats silu(Floats x) { return x / (1.0f + exp(-x)); }
LS_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
LS_INLINE float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

inline float sum_of_squares(const float* x, int width) {
  Floats sums{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats values = load_some(x + i, width - i);
    sums = multiply_add(values, values, sums);
  }
  return sum_lanes(sums);
}

// RMSNorm, or a copy when the norm is absent. `out` must not overlap `x`.
inline void rms_norm(const float* __restrict x, int width, const ls_rms_norm& norm, float* __restrict out) {
  if (!norm.weight) {
    std::copy_n(x, width, out);
    return;
  }
  const float scale = 1 / std::sqrt(sum_of_squares(x, width) / float(width) + norm.epsilon);
  for (int i = 0; i < width; i++) out[i] = x[i] * scale * norm.weight[i];
}

// Reductions and small functions that many kernels share. Every sum has a fixed order.
#pragma once
#include "arguments.h"
#include "hints.h"

// After the ABI, which arguments.h includes.
#include "../batch.h"

static_assert(LS_TILE_ROWS == 16, "the fragments are those of a 16x16 WMMA");
static_assert(LS_MAX_DECODE_ROWS <= 32, "accept_drafts has a lane for each row");

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;
constexpr u32 kInfinityBits = 0x7f800000;

LS_DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
LS_DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
LS_DEVICE float minus_infinity() { return -float_of(kInfinityBits); }
LS_DEVICE int lesser(int a, int b) { return a < b ? a : b; }
LS_DEVICE int greater(int a, int b) { return a > b ? a : b; }
LS_DEVICE int ceil_div(int value, int step) { return (value + step - 1) / step; }

LS_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }
LS_DEVICE float sigmoid(float x) { return reciprocal(1 + fast_exp(-x)); }
LS_DEVICE float silu(float x) { return x * sigmoid(x); }

// As an unsigned number, a float keeps its order.
LS_DEVICE u32 ordered(float value) {
  const u32 bits = bits_of(value + 0.0f);  // without the sign of a zero
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
LS_DEVICE float from_ordered(u32 key) { return float_of(key >> 31 ? key ^ 1u << 31 : ~key); }

// A butterfly reduction within each `Lanes` consecutive lanes, all of which get the result.
template <int Lanes = 32, class T, class Combine>
LS_DEVICE T fold(T value, Combine combine) {
  if constexpr (Lanes == 1)
    return value;
  else
    return fold<Lanes / 2>(combine(value, lane_xor<Lanes / 2>(value)), combine);
}

template <int Lanes = 32>
LS_DEVICE float wave_sum(float value) {
  return fold<Lanes>(value, [](float a, float b) { return a + b; });
}

template <class Combine>
LS_DEVICE float group_fold(float value, int threads, Combine combine) {
  LS_SHARED float partial[32];
  value = fold(value, combine);
  if (lane_id() == 0) partial[wave_id()] = value;
  barrier();
  value = partial[0];
  for (int wave = 1; wave < threads / 32; wave++) value = combine(value, partial[wave]);
  barrier();
  return value;
}

LS_DEVICE float group_sum(float value, int threads) {
  return group_fold(value, threads, [](float a, float b) { return a + b; });
}

LS_DEVICE float group_maximum(float value, int threads) {
  return group_fold(value, threads, [](float a, float b) { return maximum(a, b); });
}

// RMSNorm's 1 / sqrt(mean square + epsilon).
LS_DEVICE float norm_factor(const ls_rms_norm& norm, float squares, int width) {
  return norm.weight ? fast_rsqrt(squares / float(width) + norm.epsilon) : 1;
}

LS_DEVICE float weighted(const ls_rms_norm& norm, float value, int index) {
  return norm.weight ? value * norm.weight[index] : value;
}

// Calls use(load(i), i) for i = first, first + step... below `end`, with several loads in flight at once.
template <int InFlight = 8, class Load, class Use>
LS_DEVICE void for_each_loaded(int first, int end, int step, Load load, Use use) {
  LS_ROLLED for (; first < end; first += InFlight * step) {
    decltype(load(0)) loaded[InFlight];
    LS_UNROLL for (int i = 0; i < InFlight; i++) loaded[i] = load(lesser(first + i * step, end - 1));
    keep_order();
    LS_UNROLL for (int i = 0; i < InFlight; i++) {
      if (first + i * step < end) use(loaded[i], first + i * step);
    }
  }
}

// The part of a sum of squares that falls to one of `step` threads.
LS_DEVICE float squares_from(const float* x, int width, int first, int step) {
  float squares = 0;
  for_each_loaded(
      first, width, step, [&](int i) { return x[i]; },
      [&](float value, int) { squares = multiply_add(value, value, squares); });
  return squares;
}

// One of `step` threads' part of out = x * factor * the norm's weights, if it has any.
LS_DEVICE void apply_norm(const ls_rms_norm& norm, const float* x, float factor, int width, int first, int step,
                          float* out) {
  struct Loaded {
    float value, weight;
  };
  const float* weights = norm.weight ? norm.weight : x;
  for_each_loaded(
      first, width, step, [&](int i) { return Loaded{x[i], weights[i]}; },
      [&](Loaded each, int i) { out[i] = each.value * factor * (norm.weight ? each.weight : 1); });
}

template <class T>
LS_DEVICE const T* at_byte(const void* address, u64 offset) {
  return reinterpret_cast<const T*>(static_cast<const u8*>(address) + offset);
}

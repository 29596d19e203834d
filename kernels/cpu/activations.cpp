#include "activations.h"

#include "vector_math.h"

namespace {

constexpr int kSliceVectors = kSliceValues / kLanes, kSlicesAtOnce = 16;

// Sizes compare as integers, so that the largest of many is found in any order, and NaN wins and reaches the result.
LS_INLINE float largest_size(const float* x) {
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints largest{};
  LS_UNROLL for (int i = 0; i < kSliceValues; i += kLanes) {
    const Floats values = load<Floats>(x + i);
    largest = larger(largest, Ints(values) & INT32_MAX);
    // Scaled to 127, a pair's sum stays within kPairLimit after both its members are rounded.
    if constexpr (kSumsInShorts) largest = larger(largest, Ints(values + swap_lanes<1>(values)) & INT32_MAX);
  }
  return std::bit_cast<float>(fold_lanes(largest, larger));
}

// Scales every slice before it rounds any, so that no slice waits for its division.
void quantize_slices(const float* __restrict x, int count, ActivationSlice* __restrict slices, size_t stride) {
  float to_steps[kSlicesAtOnce];
  LS_ROLLED for (int i = 0; i < count; i++) {
    const float limit = largest_size(x + i * kSliceValues);
    to_steps[i] = limit > 1e-30f ? 127 / limit : 0;
    slices[i * stride].scale = limit / 127;
  }
  LS_ROLLED for (int i = 0; i < count; i++, x += kSliceValues, slices += stride) {
    int32_t rounded[kSliceValues];
    Ints sums[2] = {};
    LS_UNROLL for (int vector = 0; vector < kSliceVectors; vector++) {
      const Ints steps = Ints(Words(load<Floats>(x + vector * kLanes) * to_steps[i] + 0x1.8p23f) << 24) >> 24;
      store(rounded + vector * kLanes, steps);
      sums[2 * vector / kSliceVectors] += steps;
    }
    LS_ROLLED for (int j = 0; j < kSliceValues; j++) slices->values[j] = int8_t(rounded[j]);
    // Both sums in one fold: each fits in 16 bits.
    const int both = fold_lanes(sums[0] + sums[1] * 65536, [](Ints a, Ints b) { return a + b; });
    const int first = int16_t(both), last = (both - first) >> 16;
    const float unit = slices->scale * kSumUnit;
    slices->sum = float(first + last) * unit;
    slices->half_sums[0] = float(first) * unit;
    slices->half_sums[1] = float(last) * unit;
  }
}

void rotate(const ls_rotation& rotation, float* __restrict x) {
  for (int i = 0; i < LS_ROTATION_GROUP; i++) x[i] *= rotation.scales[i];
  for (int round = 0; round < LS_ROTATION_ROUNDS; round++) {
    for (int i = 0; i < LS_ROTATION_GROUP; i += 2) {
      float &first = x[rotation.pairs[round][i]], &second = x[rotation.pairs[round][i + 1]];
      const float cosine = rotation.turns[round][i], sine = rotation.turns[round][i + 1], a = first, b = second;
      first = a * cosine + b * sine;
      second = b * cosine - a * sine;
    }
  }
}

bool is_quantized(const ls_matrix& matrix) {
  bool quantized = false;
  formats::Weights::with(matrix.type, [&]<class Format>(Format) { quantized = !formats::kIsFloat<Format>; });
  return quantized;
}

size_t float_bytes(int rows, int width) { return whole_lines(sizeof(float) * rows * width); }

}  // namespace

size_t Activations::bytes(int rows, int width, int terms) {
  return float_bytes(rows, width) + whole_lines(sizeof(ActivationSlice) * rows * terms * (width / kSliceValues));
}

Activations::Activations(void* memory, int rows, int width, int terms)
    : rows(rows),
      width(width),
      terms(terms),
      floats(static_cast<float*>(memory)),
      slices(reinterpret_cast<ActivationSlice*>(static_cast<char*>(memory) + float_bytes(rows, width))) {}

void Activations::set_row(int row, const float* x, const ls_rms_norm& norm, std::span<const ls_matrix> readers) const {
  const ls_rotation* rotation = readers[0].rotation;
  if (norm.weight || rotation || !std::all_of(readers.begin(), readers.end(), is_quantized)) {
    float* const own = floats + size_t(row) * width;
    rms_norm(x, width, norm, own);
    for (int first = 0; rotation && first < width; first += LS_ROTATION_GROUP) rotate(*rotation++, own + first);
    x = own;
  }
  if (std::none_of(readers.begin(), readers.end(), is_quantized)) return;
  const size_t stride = size_t(rows) * terms;
  for (int first = 0; first < width / kSliceValues; first += kSlicesAtOnce) {
    const int count = std::min(kSlicesAtOnce, width / kSliceValues - first);
    const float* values = x + first * kSliceValues;
    ActivationSlice* out = slices + first * stride + row * terms;
    quantize_slices(values, count, out, stride);
    if (terms == 1) continue;
    float left_over[kSlicesAtOnce * kSliceValues];
    for (int slice = 0; slice < count; slice++) {
      const ActivationSlice& rounded = out[slice * stride];
      for (int i = 0; i < kSliceValues; i++)
        left_over[slice * kSliceValues + i] = values[slice * kSliceValues + i] - rounded.scale * rounded.values[i];
    }
    quantize_slices(left_over, count, out + 1, stride);
  }
}

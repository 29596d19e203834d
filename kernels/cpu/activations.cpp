#include "activations.h"

#include <utility>

#include "vector_math.h"

namespace {

constexpr int kSliceVectors = kSliceValues / kLanes;

// As integers, so that the largest of many is found in any order, and NaN wins and reaches the result.
LS_INLINE Ints larger_sizes(Ints largest, Floats values) {
  const Ints sizes = Ints(values) & INT32_MAX;
  return largest > sizes ? largest : sizes;
}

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

template <int Distance = kLanes / 2, class Combine>
LS_INLINE int32_t fold_ints(Ints vector, Combine combine) {
  if constexpr (Distance == 0)
    return vector[0];
  else
    return fold_ints<Distance / 2>(combine(vector, swap_lanes<Distance>(vector)), combine);
}

LS_INLINE void quantize_slice(const float* __restrict x, ActivationSlice* __restrict slice) {
  Ints largest{};
  LS_UNROLL for (int i = 0; i < kSliceVectors; i++) {
    const Floats values = load<Floats>(x + i * kLanes);
    largest = larger_sizes(largest, values);
    // Scaled to 127, a pair's sum stays within kPairLimit after both its members are rounded.
    if constexpr (kSumsInShorts) largest = larger_sizes(largest, values + swap_lanes<1>(values));
  }
  const float limit = std::bit_cast<float>(fold_ints(largest, [](Ints a, Ints b) { return a > b ? a : b; }));
  const float to_steps = limit > 1e-30f ? 127 / limit : 0;
  int32_t rounded[kSliceValues];
  Ints sums[2] = {};
  LS_UNROLL for (int i = 0; i < kSliceVectors; i++) {
    const Ints steps = Ints(Words(load<Floats>(x + i * kLanes) * to_steps + 0x1.8p23f) << 24) >> 24;
    store(rounded + i * kLanes, steps);
    sums[2 * i / kSliceVectors] += steps;
  }
  LS_ROLLED for (int i = 0; i < kSliceValues; i++) slice->values[i] = int8_t(rounded[i]);
  LS_UNROLL for (int half = 0; half < 2; half++) {
    slice->half_sums[half] = float(fold_ints(sums[half], [](Ints a, Ints b) { return a + b; }));
  }
  slice->sum = slice->half_sums[0] + slice->half_sums[1];
  slice->scale = limit / 127;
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
  const float* normalised = x;
  if (norm.weight || !std::all_of(readers.begin(), readers.end(), is_quantized)) {
    rms_norm(x, width, norm, floats + size_t(row) * width);
    normalised = floats + size_t(row) * width;
  }
  if (std::none_of(readers.begin(), readers.end(), is_quantized)) return;
  for (int slice = 0; slice < width / kSliceValues; slice++) {
    const float* values = normalised + slice * kSliceValues;
    ActivationSlice* out = slices + (size_t(slice) * rows + row) * terms;
    quantize_slice(values, out);
    if (terms == 1) continue;
    float left_over[kSliceValues];
    for (int i = 0; i < kSliceValues; i++) left_over[i] = values[i] - out->scale * out->values[i];
    quantize_slice(left_over, out + 1);
  }
}

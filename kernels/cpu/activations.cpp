#include "activations.h"

#include "vector_math.h"

namespace {

// As an integer, so that the largest of many is found in any order, and NaN wins and reaches the result.
LS_INLINE int32_t size_bits(float value) { return std::bit_cast<int32_t>(value) & INT32_MAX; }

LS_INLINE void quantize_slice(const float* __restrict x, ActivationSlice* __restrict slice) {
  int32_t largest = 0;
  for (int i = 0; i < kSliceValues; i++) largest = std::max(largest, size_bits(x[i]));
  // Scaled to 127, a pair's sum stays within kPairLimit after both its members are rounded.
  if constexpr (kSumsInShorts)
    for (int i = 0; i < kSliceValues; i += 2) largest = std::max(largest, size_bits(x[i] + x[i + 1]));
  const float limit = std::bit_cast<float>(largest), to_steps = limit > 1e-30f ? 127 / limit : 0;
  int32_t rounded[kSliceValues];
  for (int i = 0; i < kSliceValues; i++) rounded[i] = std::bit_cast<int32_t>(x[i] * to_steps + 0x1.8p23f) << 24 >> 24;
  for (int i = 0; i < kSliceValues; i++) slice->values[i] = int8_t(rounded[i]);
  for (int half = 0; half < 2; half++) {
    int32_t sum = 0;
    for (int i = 0; i < kSliceValues / 2; i++) sum += rounded[half * kSliceValues / 2 + i];
    slice->half_sums[half] = float(sum);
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
  float* normalised = floats + size_t(row) * width;
  rms_norm(x, width, norm, normalised);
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

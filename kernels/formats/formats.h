// Every weight format, by GGUF type id.
#pragma once
#include "floats.h"
#include "k_quants.h"
#include "plain.h"

namespace formats {

template <class... Formats>
struct List {
  // Calls visit(Format{}) for the format with this id. False when there is none.
  template <class Visit>
  static bool with(int id, Visit&& visit) {
    return ((id == Formats::kId && (visit(Formats{}), true)) || ...);
  }
};

using Weights = List<F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K>;

template <class Format>
constexpr unsigned long row_bytes(int width) {
  return (unsigned long)(width / Format::kValues) * Format::kBytes;
}

template <class Format>
inline void dequantize_row(const u8* bytes, int width, float* values) {
  for (int i = 0; i < width; i += Format::kValues, bytes += Format::kBytes) {
    if constexpr (kIsFloat<Format>) {
      typename Format::Stored stored;
      __builtin_memcpy(&stored, bytes, sizeof stored);
      values[i] = Format::widen(stored);
    } else {
      dequantize<Format>(bytes, values + i);
    }
  }
}

}  // namespace formats

// Every format, by GGUF type id.
#pragma once
#include "floats.h"
#include "grids.h"
#include "plain.h"

namespace formats {

template <class... Formats>
struct List {
  // Calls visit(Format{}) for the format with this id. False when there is none.
  template <class Visit>
  static LS_ANYWHERE bool with(int id, Visit&& visit) {
    return ((id == Formats::kId && (visit(Formats{}), true)) || ...);
  }
};

using Weights = List<F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, IQ3_S,
                     IQ3_XXS, IQ2_XXS, IQ2_XS, IQ2_S, IQ1_S, IQ1_M, MXFP4, NVFP4>;
using Cached = List<F32, F16, Q8_0, Q5_1, Q4_0>;

template <class Format>
LS_ANYWHERE u64 row_bytes(int width) {
  return u64(width / Format::kValues) * Format::kBytes;
}

template <class Format>
LS_ANYWHERE void dequantize_row(const u8* bytes, const u8* grid, int width, float* values) {
  for (int i = 0; i < width; i += Format::kValues, bytes += Format::kBytes) {
    if constexpr (kIsFloat<Format>)
      values[i] = Format::read(bytes);
    else
      dequantize<Format>(bytes, grid, values + i);
  }
}

}  // namespace formats

// The input of a matmul, prepared once for all the matrices that read it.
#pragma once
#include <span>

#include "packing.h"

// What a byte code's zero point adds to a product, so Q8_0 takes a slice's sum as it is.
constexpr int kSumUnit = -128;

// 32 activations of one row in 8 bits. Rows never share a scale.
struct ActivationSlice {
  int8_t values[kSliceValues];
  float scale;
  float sum;           // of the values, times scale * kSumUnit
  float half_sums[2];  // of the first and the last 16
};

struct Activations {
  int rows;
  int width;
  int terms;                // 2 also quantizes the rounding error, as if it were another row
  float* floats;            // [rows][width], normalised; filled at least if a matrix is not quantized
  ActivationSlice* slices;  // [width / 32][rows][terms], filled only if a matrix is quantized

  static size_t bytes(int rows, int width, int terms);
  Activations(void* memory, int rows, int width, int terms);

  // Fills one row, for these matrices, which have the same rotation if any.
  void set_row(int row, const float* x, const ls_rms_norm& norm, std::span<const ls_matrix> readers) const;
};

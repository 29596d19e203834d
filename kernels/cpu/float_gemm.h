// C += A B, for fp32 A and C and a B of any float format. Every element adds its products in the order of k, whatever
// the shape, which is what makes float matmuls and attention row-invariant.
#pragma once
#include <cstddef>

#include "simd.h"

template <class Element>
struct Strided {
  Element* data;
  size_t stride;

  Element* row(size_t index) const { return data + index * stride; }
  Strided from(size_t row_index, size_t column) const { return {row(row_index) + column, stride}; }
};

template <class Format, int Rows, int Vectors>
LS_INLINE void gemm_registers(Strided<const float> a, Strided<const typename Format::Stored> b, Strided<float> c,
                              int depth) {
  constexpr int kPrefetchBytes = 4096;
  Floats sums[Rows][Vectors];
  LS_UNROLL for (int i = 0; i < Rows * Vectors; i++) {
    sums[i / Vectors][i % Vectors] = load<Floats>(c.row(i / Vectors) + i % Vectors * kLanes);
  }
  for (int k = 0; k < depth; k++) {
    LS_UNROLL for (int byte = 0; byte < Vectors * kLanes * Format::kBytes; byte += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(b.row(k)) + kPrefetchBytes + byte);
    }
    LS_UNROLL for (int vector = 0; vector < Vectors; vector++) {
      const Floats right = load_floats<Format>(b.row(k) + vector * kLanes);
      LS_UNROLL for (int row = 0; row < Rows; row++) {
        sums[row][vector] = multiply_add(splat(a.row(row)[k]), right, sums[row][vector]);
      }
    }
  }
  LS_UNROLL for (int i = 0; i < Rows * Vectors; i++) {
    store(c.row(i / Vectors) + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
  }
}

template <class Format, int Rows>
LS_INLINE void gemm_rows(Strided<const float> a, Strided<const typename Format::Stored> b, Strided<float> c,
                         int columns, int depth) {
  constexpr int kWide = Rows == 1 && kLanes < 16 ? 8 : 4;
  int column = 0;
  for (; column + kWide * kLanes <= columns; column += kWide * kLanes)
    gemm_registers<Format, Rows, kWide>(a, b.from(0, column), c.from(0, column), depth);
  for (; column < columns; column += kLanes)
    gemm_registers<Format, Rows, 1>(a, b.from(0, column), c.from(0, column), depth);
}

// A is [rows][depth], B [depth][columns] and C [rows][columns]; columns is a multiple of 16.
template <class Format>
void float_gemm(Strided<const float> a, Strided<const typename Format::Stored> b, Strided<float> c, int rows,
                int columns, int depth) {
  int row = 0;
  for (; row + 3 <= rows; row += 3) gemm_rows<Format, 3>(a.from(row, 0), b, c.from(row, 0), columns, depth);
  if (rows - row == 2) gemm_rows<Format, 2>(a.from(row, 0), b, c.from(row, 0), columns, depth);
  if (rows - row == 1) gemm_rows<Format, 1>(a.from(row, 0), b, c.from(row, 0), columns, depth);
}

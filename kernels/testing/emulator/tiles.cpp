// The matrix instructions, a whole wave at a time.
#ifdef __F16C__
#include <immintrin.h>
#endif

#include "halves.h"
#include "internal.h"

namespace emulator {
namespace {

using Eight = float __attribute__((vector_size(32)));

Eight widen_eight(const uint32_t* pairs) {
#ifdef __F16C__
  return _mm256_cvtph_ps(_mm_load_si128(reinterpret_cast<const __m128i*>(pairs)));
#else
  Eight values;
  for (int e = 0; e < 8; e++) values[e] = widen(pairs[e / 2])[e % 2];
  return values;
#endif
}

// columns[k][row] = rows[row][k], for eight of each.
void widen_transposed(const uint32_t (*rows)[4], Eight* columns) {
#ifdef __F16C__
  __m128i lines[8], mixed[8];
  for (int i = 0; i < 8; i++) lines[i] = _mm_load_si128(reinterpret_cast<const __m128i*>(rows[i]));
  for (int shuffle = 0; shuffle < 3; shuffle++) {
    for (int i = 0; i < 4; i++) {
      mixed[2 * i] = _mm_unpacklo_epi16(lines[i], lines[i + 4]);
      mixed[2 * i + 1] = _mm_unpackhi_epi16(lines[i], lines[i + 4]);
    }
    for (int i = 0; i < 8; i++) lines[i] = mixed[i];
  }
  for (int k = 0; k < 8; k++) columns[k] = _mm256_cvtph_ps(lines[k]);
#else
  for (int row = 0; row < 8; row++) {
    const Eight values = widen_eight(rows[row]);
    for (int k = 0; k < 8; k++) columns[k][row] = values[k];
  }
#endif
}

}  // namespace

void multiply_halves() {
  Eight a[2][16];  // [half of the rows][k]
  Eight b[16][2];  // [column][half of k]
  for (int block = 0; block < 4; block++) widen_transposed(machine.posted_a + 8 * block, &a[block % 2][block / 2 * 8]);
  for (int lane = 0; lane < kLanes; lane++) b[lane % 16][lane / 16] = widen_eight(machine.posted_b[lane]);
  Eight* products = reinterpret_cast<Eight*>(machine.float_products);
  for (int first = 0; first < 16; first += 4) {
    Eight sums[4][2] = {};
#pragma GCC unroll 1
    for (int k = 0; k < 16; k++) {
      for (int i = 0; i < 4; i++) {
        const float factor = reinterpret_cast<const float*>(b[first + i])[k];
        sums[i][0] += a[0][k] * factor;
        sums[i][1] += a[1][k] * factor;
      }
    }
    for (int i = 0; i < 4; i++) products[first + i] = sums[i][0], products[16 + first + i] = sums[i][1];
  }
}

void gemm_int8() {
  int16_t a[16][16], b[16][16];  // [row or column][k]
  for (int lane = 0; lane < kLanes; lane++) {
    for (int e = 0; e < 8; e++) {
      a[lane % 16][lane / 16 * 8 + e] = reinterpret_cast<const int8_t*>(machine.posted_a[lane])[e];
      b[lane % 16][lane / 16 * 8 + e] = reinterpret_cast<const int8_t*>(machine.posted_b[lane])[e];
    }
  }
  for (int lane = 0; lane < kLanes; lane++) {
    for (int e = 0; e < 8; e++) {
      int32_t sum = 0;
#pragma GCC unroll 1
      for (int k = 0; k < 16; k++) sum += a[lane / 16 * 8 + e][k] * b[lane % 16][k];
      machine.int_products[lane][e] = sum;
    }
  }
}

}  // namespace emulator

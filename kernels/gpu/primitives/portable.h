// Plain forms of the primitives that rest on special instructions. They need only a read from another lane.
#pragma once

namespace portable {

template <int Mask, class T>
LS_DEVICE T lane_xor(T value) {
  return lane_read(value, lane_id() ^ Mask);
}

LS_DEVICE u32 byte_permute(u32 high, u32 low, u32 selector) {
  u32 result = 0;
  LS_UNROLL for (int shift = 0; shift < 32; shift += 8) {
    const u32 pick = selector >> shift & 0xff;
    const u32 source = pick < 4 ? low : pick < 8 ? high : 0;
    result |= (source >> (pick & 3) * 8 & 0xff) << shift;
  }
  return result;
}

LS_DEVICE float add_products(float sum, u32 a, u32 b) {
  return multiply_add(high_half(a), high_half(b), multiply_add(low_half(a), low_half(b), sum));
}

LS_DEVICE i32 add_products(i32 sum, u32 a, u32 b) {
  LS_UNROLL for (int shift = 0; shift < 32; shift += 8) sum += i8(a >> shift) * i8(b >> shift);
  return sum;
}

// The loop over rows stays rolled, to keep the code small. Turning c by one element a step keeps it in registers.
template <int Words, class Sum, class Sums>
LS_DEVICE Sums multiply_tiles(Words4 a, Words4 b, Sums c) {
  const int column = lane_id() % 16, first_row = lane_id() / 16 * 8;
  const primitives::Published columns(b);
  u32 own[2 * Words];
  LS_UNROLL for (int k = 0; k < 2 * Words; k++) own[k] = columns.read(column + k / Words * 16, k % Words);
  const primitives::Published rows(a);
  LS_ROLLED for (int e = 0; e < 8; e++) {
    Sum sum = c[0];
    LS_UNROLL for (int k = 0; k < 2 * Words; k++) {
      sum = add_products(sum, rows.read(first_row + e + k / Words * 16, k % Words), own[k]);
    }
    c = Sums{c[1], c[2], c[3], c[4], c[5], c[6], c[7], sum};
  }
  return c;
}

LS_DEVICE Ints8 multiply_byte_tiles(Words2 a, Words2 b, Ints8 c) {
  return multiply_tiles<2, i32>(Words4{a[0], a[1], 0, 0}, Words4{b[0], b[1], 0, 0}, c);
}

// Outlined, which halves the time that the safe kernels take to compile.
LS_OUTLINED Floats8 wmma_f16(Words4 a, Words4 b, Floats8 c) { return multiply_tiles<4, float>(a, b, c); }

LS_OUTLINED Ints8 wmma_i8(Words2 a, Words2 b, Ints8 c) { return multiply_byte_tiles(a, b, c); }

}  // namespace portable

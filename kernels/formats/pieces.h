// How codes of any width fill lines of machine words with no bit to spare. A line's words are cut into fields of 8 or
// 16 bits, and a step is one code in each field: `field_bits` steps of n-bit codes take n lines.
#pragma once
#include "block.h"

namespace formats {

// Bits [code_bit, code_bit + bits) of a step's codes lie at line_bit in the fields of one line.
struct Piece {
  int step, line, line_bit, code_bit, bits;
};

struct Pieces {
  Piece list[24] = {};
  int count = 0;
};

// Whole codes first, as they take one mask to read; the other steps fill the bits that are left over.
constexpr Pieces pieces_of(int bits, int field_bits) {
  Pieces pieces;
  const int whole = field_bits / bits;
  int step = 0;
  for (; step < whole * bits; step++) pieces.list[pieces.count++] = {step, step / whole, step % whole * bits, 0, bits};
  for (int line = 0, code_bit = 0; line < bits; line++) {
    for (int line_bit = whole * bits; line_bit < field_bits;) {
      const int taken = bits - code_bit < field_bits - line_bit ? bits - code_bit : field_bits - line_bit;
      pieces.list[pieces.count++] = {step, line, line_bit, code_bit, taken};
      line_bit += taken;
      code_bit = (code_bit + taken) % bits;
      step += code_bit == 0;
    }
  }
  return pieces;
}

template <int Bits, int FieldBits>
constexpr Pieces kPiecesOf = pieces_of(Bits, FieldBits);

// Calls visit(piece) with each as a constant, so that no table exists when the code runs.
template <int Bits, int FieldBits, int Index = 0, class Visit>
LS_ANYWHERE void for_each_piece(Visit&& visit) {
  if constexpr (Index < kPiecesOf<Bits, FieldBits>.count) {
    constexpr Piece piece = kPiecesOf<Bits, FieldBits>.list[Index];
    visit(piece);
    for_each_piece<Bits, FieldBits, Index + 1>(visit);
  }
}

}  // namespace formats

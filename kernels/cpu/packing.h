// How a matrix lies in memory for the matmul: the same bits as in the file, in the order that the lanes read them.
//
// A panel is 64 rows of the matrix, the unit of work. A float panel is [width][64].
// A quantized panel is four tiles of 16 rows, one row to a 32-bit lane. Tile t of every panel lies in quarter t of the
// matrix, so a thread reads four long streams at once, which draws more from memory than one stream does.
// A tile is a run of blocks, each with its scales and then its codes, 32 columns (a slice) at a time.
#pragma once
#include <array>
#include <bit>

#include "../formats/formats.h"
#include "ops.h"

constexpr int kPanelRows = 64, kTileRows = 16, kPanelTiles = kPanelRows / kTileRows;
constexpr int kSliceValues = 32, kSliceSteps = 8;  // a step is four columns, a byte each, in every lane
constexpr int kLineBytes = 4 * kTileRows;

// Bits [code_bit, code_bit + bits) of a step's codes lie at line_bit in the bytes of one of the slice's lines.
struct Piece {
  int step, line, line_bit, code_bit, bits;
};

struct Pieces {
  std::array<Piece, 16> list{};
  int count = 0;
};

// Whole codes first, as they take one mask to read; the other steps fill the bits that are left over.
constexpr Pieces pieces_of(int bits) {
  Pieces pieces;
  const int whole = 8 / bits;
  int step = 0;
  for (; step < whole * bits; step++) pieces.list[pieces.count++] = {step, step / whole, step % whole * bits, 0, bits};
  for (int line = 0, code_bit = 0; line < bits; line++) {
    for (int line_bit = whole * bits; line_bit < 8;) {
      const int taken = bits - code_bit < 8 - line_bit ? bits - code_bit : 8 - line_bit;
      pieces.list[pieces.count++] = {step, line, line_bit, code_bit, taken};
      line_bit += taken;
      code_bit = (code_bit + taken) % bits;
      step += code_bit == 0;
    }
  }
  return pieces;
}

constexpr uint32_t mask_in_each_byte(int first_bit, int bits) {
  return (((1u << bits) - 1) << first_bit) * 0x01010101u;
}

// Offsets in one block of a tile. Each scale is stored for the 16 rows side by side.
template <class Format>
struct TileBlock {
  static constexpr bool kTwoLevel = Format::kScales == formats::Scales::kTwoLevel;
  static constexpr int kGroups = Format::kValues / Format::kGroup, kSlices = Format::kValues / kSliceValues;
  static constexpr int kHalves = kTwoLevel ? 1 : kGroups, kSmalls = kTwoLevel ? kGroups : 0;
  static constexpr int kHalfMinAt = kHalves * 2 * kTileRows;
  static constexpr int kSmallAt = kHalfMinAt * (1 + Format::kHasMinimum);
  static constexpr int kSmallMinAt = kSmallAt + kSmalls * kTileRows;
  static constexpr int kCodesAt = kSmallMinAt + Format::kHasMinimum * kSmalls * kTileRows;
  static constexpr int kSliceBytes = Format::kBits * kLineBytes;
  static constexpr int kBytes = kCodesAt + kSlices * kSliceBytes;
  static constexpr Pieces kPieces = pieces_of(Format::kBits);
};

struct PanelPlaces {
  size_t tile_bytes, quarter_bytes;

  size_t offset(int panel, int tile) const { return tile * quarter_bytes + panel * tile_bytes; }
};

template <class Format>
PanelPlaces panel_places(int outputs, int width) {
  const size_t tile_bytes = size_t(width / Format::kValues) * TileBlock<Format>::kBytes;
  return {tile_bytes, tile_bytes * ceil_div(outputs, kPanelRows)};
}

// The matmul's weight layout: the same bits as in the file, in the order that the lanes read them.
//
// A panel is 64 rows of the matrix, the unit of work. A float panel is [width][64].
// A quantized panel is four tiles of 16 rows, one row to a 32-bit lane. Tile t of every panel lies in quarter t of the
// matrix, so a thread can read up to four long streams at once, which draws more from memory than one stream does.
// A tile is a run of blocks, each with its scales and then its codes, 32 columns (a slice) at a time.
#pragma once
#include <array>
#include <bit>

#include "../formats/formats.h"
#include "../formats/pieces.h"
#include "ops.h"

constexpr int kPanelRows = 64, kTileRows = 16, kPanelTiles = kPanelRows / kTileRows;
constexpr int kSliceValues = 32, kSliceSteps = 8;  // a step is four columns, a byte each, in every lane
constexpr int kLineBytes = 4 * kTileRows;

constexpr uint32_t mask_in_each_byte(int first_bit, int bits) {
  return (((1u << bits) - 1) << first_bit) * 0x01010101u;
}

// Offsets in one block of a tile. Each scale is stored for the 16 rows side by side.
template <class Format>
struct TileBlock {
  static constexpr int kGroups = Format::kValues / Format::kGroup, kSlices = Format::kValues / kSliceValues;
  static constexpr int kHalves = Format::kScales <= formats::Scales::kTwoLevel;
  static constexpr int kSmalls = Format::kScales == formats::Scales::kHalf ? 0 : kGroups;
  static constexpr int kHalfMinAt = kHalves * 2 * kTileRows;
  static constexpr int kSmallAt = kHalfMinAt * (1 + Format::kHasMinimum);
  static constexpr int kSmallMinAt = kSmallAt + kSmalls * kTileRows;
  static constexpr int kCodesAt = kSmallMinAt + Format::kHasMinimum * kSmalls * kTileRows;
  static constexpr int kSliceBytes = Format::kBits * kLineBytes;
  static constexpr int kBytes = kCodesAt + kSlices * kSliceBytes;
  static constexpr formats::Pieces kPieces = formats::pieces_of(Format::kBits, 8);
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

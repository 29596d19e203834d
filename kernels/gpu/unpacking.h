// From packed codes to the f16 operands of the matrix instruction, in registers.
#pragma once
#include "../formats/lanes.h"
#include "waves.h"

using formats::Scales;

constexpr u32 kBothHalves = 0x10001;

// Of a whole number from 1 to 65504 with at most eleven significant bits.
LS_DEVICE constexpr u32 twice_as_half(u32 number) {
  int exponent = 0;
  while (number >> (exponent + 1)) exponent++;
  return (u32(exponent + 15) << 10 | ((number << 10 >> exponent) & 1023)) * kBothHalves;
}

LS_DEVICE constexpr u32 twice_negated(u32 number) { return twice_as_half(number) | 0x8000 * kBothHalves; }

LS_DEVICE u32 spread_half(u32 word, int half) { return byte_permute(0, word, half ? 0x03020302 : 0x01000100); }

// Codes 2 * pair and the next, less Zero, as halves. `pair` must be known when compiling.
// Under the exponent at which its lowest bit counts one, a code reads as itself plus a power of two.
template <int Bits, int Zero, class WordAt>
LS_DEVICE u32 unpack_pair(WordAt word_at, int pair) {
  constexpr int kInMantissa = 10 / Bits * Bits;
  u32 codes = 0;
  int place = 0;
  formats::for_each_piece<Bits, 16>([&](formats::Piece piece) {
    if (piece.step != pair) return;
    if (piece.bits == Bits) place = piece.line_bit % kInMantissa;
    const int shift = piece.line_bit - piece.code_bit - place;
    const u32 word = word_at(piece.line), mask = ((1u << piece.bits) - 1) << (piece.code_bit + place);
    codes |= (shift >= 0 ? word >> shift : word << -shift) & mask * kBothHalves;
  });
  u32 halves = 0;
  LS_UNROLL for (int known = 0; known < kInMantissa; known += Bits) {
    if (place == known)
      halves = halves_add(codes | twice_as_half(1024 >> known), twice_negated((1024 >> known) + Zero));
  }
  return halves;
}

template <bool Streaming, class T>
LS_DEVICE T load(const T* address) {
  if constexpr (Streaming) return load_streaming(address);
  return *address;
}

// A lane's Count words, of an array of such.
template <int Count, bool Streaming>
LS_DEVICE Words4 load_words(const u8* array, int lane) {
  if constexpr (Count == 4) return load<Streaming>(at_byte<Words4>(array, 16 * lane));
  if constexpr (Count == 1) return Words4{load<Streaming>(at_byte<u32>(array, 4 * lane)), 0, 0, 0};
  if constexpr (Count == 2) {
    const Words2 words = load<Streaming>(at_byte<Words2>(array, 8 * lane));
    return Words4{words[0], words[1], 0, 0};
  }
  return Words4{};
}

// What a lane holds of one unit of a panel.
template <class Format>
class LaneWeights {
 public:
  using Unit = formats::LaneUnit<Format>;

  template <bool Streaming>
  LS_DEVICE void read(const u8* panel, int units, int unit) {
    const u8* start = panel + u32(unit * Unit::kBytes);
    LS_UNROLL for (int plane = 0; plane < Unit::kPlanes; plane++) {
      codes_[plane] = load_words<4, Streaming>(start + plane * formats::kPlaneBytes, lane_id());
    }
    scales_ = load_words<Unit::kScaleWords, Streaming>(start + Unit::kScalesAt, lane_id());
    const u8* halves = panel + u32(units * Unit::kBytes + unit / 4 * Unit::kHalvesBytes);
    halves_ = load_words<Unit::kHalfWords, false>(halves, lane_id() % 16);
  }

  // Columns 8 * step onwards of the lane's slice. `table` is in LDS, and has the two levels of each byte.
  LS_DEVICE Words4 fragment(int tile, int step, const u32* table) const {
    const int group = step * Unit::kGroups / 4;
    Words4 weights;
    LS_UNROLL for (int i = 0; i < 4; i++) {
      if constexpr (Unit::kScales == Scales::kNone)
        weights[i] = codes_[4 * step + i][tile];
      else if constexpr (Unit::kHasTable)
        weights[i] = halves_mul(table[codes_[step][tile] >> 8 * i & 255], factor(tile, 0, group));
      else if constexpr (Unit::kHasMinimum)
        weights[i] = halves_fma(levels(tile, 4 * step + i), factor(tile, 0, group), factor(tile, 1, group));
      else
        weights[i] = halves_mul(levels(tile, 4 * step + i), factor(tile, 0, group));
    }
    return weights;
  }

 private:
  LS_DEVICE u32 levels(int tile, int pair) const {
    return unpack_pair<Unit::kBits, Unit::kZero>([&](int plane) { return codes_[plane][tile]; }, pair);
  }

  // The scale (kind 0) or the minimum (kind 1), in both halves.
  LS_DEVICE u32 factor(int tile, int kind, int group) const {
    if constexpr (Unit::kScales == Scales::kHalf) return spread_half(scales_[2 * kind + tile / 2], tile % 2);
    const u32 bytes = scales_[kind * Unit::kGroups + group], pick = tile * kBothHalves;
    if constexpr (Unit::kScales == Scales::kPowerOfTwo) return byte_permute(0, bytes, pick << 8 | 0x000c000c);
    if constexpr (Unit::kScales == Scales::kByteFloat) return byte_permute(0, bytes, pick | 0x0c000c00) << 7;
    constexpr u32 kBoost = 1 << formats::kBoostBits;
    const u32 small_plus_1152 = byte_permute(twice_as_half(1024), bytes, pick | 0x05000500);
    const u32 small = halves_fma(small_plus_1152, twice_as_half(kBoost), twice_negated(1152 * kBoost));
    return halves_mul(small, spread_half(halves_[2 * kind + tile / 2], tile % 2));
  }

  Words4 codes_[Unit::kPlanes], scales_, halves_;
};

constexpr int kTableWords = 256;

// What a wave must know of a matrix to multiply by it.
struct Decoding {
  int layout;
  float scale;  // of the sums
};

// Also fills the wave's table, if the format has one.
LS_DEVICE Decoding prepare_decoding(const ls_matrix& matrix, int expert, u32* table) {
  Decoding decoding{};
  formats::Levels levels;
  formats::Weights::with(matrix.type, [&]<class Format>(Format) {
    decoding = {formats::kLaneLayoutId<Format>, 1};
    if constexpr (!formats::kIsFloat<Format>) {
      constexpr formats::Levels kLevels = Format::kLevels;
      levels = kLevels;
      decoding.scale = Format::kUnit / (formats::LaneUnit<Format>::kBoosted ? 1 << formats::kBoostBits : 1);
    }
  });
  if (matrix.scales) decoding.scale *= matrix.scales[expert];
  if (levels.low) {
    wave_barrier();
    const float low = float(levels[lane_id() % 16]);
    LS_UNROLL for (int first = 0; first < kTableWords; first += 32) {
      table[first + lane_id()] = pack_halves(low, float(levels[first / 16 + lane_id() / 16]));
    }
    wave_barrier();
  }
  return decoding;
}

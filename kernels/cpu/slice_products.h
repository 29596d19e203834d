// The inner loop of a quantized matmul: one slice of a strip (its outputs by 32 columns) times a few activation rows.
//
// It is bound by the number of vector instructions. Without VNNI, 32 products take a multiply and an add, so a slice of
// 4-bit codes takes 15 for each row and vector. Scaling it takes four more, and unpacking is shared between the rows.
#pragma once
#include "matmul.h"
#include "simd.h"

// A strip is the tiles that are multiplied together. It is at least two vectors wide, so that each load of activations
// serves two products: with one, the loads take as long as the multiplies.
constexpr int kStripRows = std::max(kTileRows, 2 * kLanes), kStripTiles = kStripRows / kTileRows;
constexpr int kStripVectors = kStripRows / kLanes;

// The same place in each tile of a strip.
struct StripPointer {
  const uint8_t* tiles[kStripTiles];

  LS_INLINE StripPointer(const uint8_t* first, size_t stride) {
    LS_UNROLL for (int i = 0; i < kStripTiles; i++) tiles[i] = first + i * stride;
  }

  // Of the vector's first row, where each row has `row_bytes`.
  LS_INLINE const uint8_t* at(int vector, int row_bytes) const {
    return tiles[vector * kLanes / kTileRows] + vector * kLanes % kTileRows * row_bytes;
  }
};

LS_INLINE void keep_as_base(StripPointer& pointer) {
  LS_UNROLL for (const uint8_t*& tile : pointer.tiles) keep_as_base(tile);
}

// A weight is scale * code + offset. This says how a format's scales and offsets reach a slice's integer dot product.
template <class Format>
struct Scaling {
  static constexpr int kGroups = kSliceValues / Format::kGroup, kGroupSteps = kSliceSteps / kGroups;
  using Dot = QuadSum<Format::kHasTable ? 2 * Format::kZero : (1 << Format::kBits) - 1, kGroupSteps>;

  // The groups' whole-number scales are the dot product's factors, and sums are kept in units of the block's scale.
  static constexpr bool kInBlockUnits = kSumsTakeFactors && Format::kScales == formats::Scales::kTwoLevel;

  // A constant factor turns the zero point into kSumUnit, so adding the activations' sum takes it away.
  static constexpr bool kCentred = !kInBlockUnits && std::has_single_bit(unsigned(Format::kZero)) &&
                                   (kSumsTakeFactors || Format::kZero == -kSumUnit);
  static constexpr int16_t kFactor = -kSumUnit / (kCentred ? Format::kZero : -kSumUnit);
};

// One slice of a strip, as it lies in memory.
template <class Format>
struct PackedSlice {
  using Tile = TileBlock<Format>;
  using Way = Scaling<Format>;

  StripPointer halves, smalls, lines;  // its block, and its own part of the block's scales and of its codes
  const float* minimums;               // with kInBlockUnits: the block's, over kSumUnit and in those units
  Words table;                         // of level + kZero

  LS_INLINE PackedSlice(const uint8_t* block, size_t tile_stride, int slice, const float* minimums, Words table)
      : halves(block, tile_stride),
        smalls(block + slice * Way::kGroups * kTileRows, tile_stride),
        lines(block + Tile::kCodesAt + slice * Tile::kSliceBytes, tile_stride),
        minimums(minimums),
        table(table) {
    keep_as_base(halves);
    if constexpr (Tile::kSmalls > 0) keep_as_base(smalls);
    keep_as_base(lines);
  }

  LS_INLINE Words codes(int step, int vector) const {
    Words codes{};
    StripPointer lines = this->lines;
    // These steps gather the bits that the others left over. Reading the lines again is cheaper than spilling them.
    if (step >= 8 / Format::kBits * Format::kBits) keep_as_base(lines);
    LS_UNROLL for (int i = 0; i < Tile::kPieces.count; i++) {
      const formats::Piece piece = Tile::kPieces.list[i];
      if (piece.step != step) continue;
      const Words line = load<Words>(lines.at(vector, 4) + piece.line * kLineBytes);
      const int shift = piece.line_bit - piece.code_bit;
      codes |= (shift >= 0 ? line >> shift : line << -shift) & mask_in_each_byte(piece.code_bit, piece.bits);
    }
    if constexpr (Format::kHasTable) return look_up(table, codes);
    return codes;
  }

  // Only with kInBlockUnits.
  LS_INLINE Shorts factor(int group, int vector) const {
    return repeat_low_halves(small(Tile::kSmallAt, group, vector));
  }

  LS_INLINE Floats scale(int group, int vector) const {
    if constexpr (Way::kInBlockUnits) return to_floats(small(Tile::kSmallAt, group, vector));
    return stored(0, Tile::kSmallAt, group, vector) * (1.0f / Way::kFactor);
  }

  // Over kSumUnit.
  LS_INLINE Floats offset(int group, int vector) const {
    static_assert(!Format::kHasMinimum || Format::kZero == 0);
    if constexpr (!Format::kHasMinimum) return scale(group, vector) * (float(-Format::kZero) / kSumUnit);
    if constexpr (Way::kInBlockUnits)
      return to_floats(small(Tile::kSmallMinAt, group, vector)) * load<Floats>(minimums + vector * kLanes);
    return stored(Tile::kHalfMinAt, Tile::kSmallMinAt, group, vector) * (1.0f / kSumUnit);
  }

 private:
  LS_INLINE Ints small(int smalls_at, int group, int vector) const {
    return load_widened_i8(smalls.at(vector, 1) + smalls_at + group * kTileRows);
  }

  LS_INLINE Floats stored(int halves_at, int smalls_at, int group, int vector) const {
    using enum formats::Scales;
    if constexpr (Format::kScales == kHalf) return load_halves(halves.at(vector, 2) + halves_at);
    const Ints bytes = small(smalls_at, group, vector);
    if constexpr (Format::kScales == kPowerOfTwo) return Floats((Words(bytes) & 255) << 23);
    // An f16 has its exponent 112 lower than an fp32, and its subnormals lack the leading one.
    if constexpr (Format::kScales == kByteFloat)
      return bytes < 8 ? to_floats(bytes) * 0x1p-17f : Floats((bytes << 20) + (112 << 23));
    return load_halves(halves.at(vector, 2) + halves_at) * to_floats(bytes);
  }
};

// The same, unpacked once for many rows.
template <class Format>
class UnpackedSlice {
 public:
  // Reads a packed slice, and leaves here whatever was asked of it.
  struct Filler {
    const PackedSlice<Format>& packed;
    UnpackedSlice& kept;

    LS_INLINE Words codes(int step, int at) const { return kept.codes_[step][at] = packed.codes(step, at); }
    LS_INLINE Shorts factor(int group, int at) const { return kept.factors_[group][at] = packed.factor(group, at); }
    LS_INLINE Floats scale(int group, int at) const { return kept.scales_[group][at] = packed.scale(group, at); }
    LS_INLINE Floats offset(int group, int at) const { return kept.offsets_[group][at] = packed.offset(group, at); }
  };

  LS_INLINE Words codes(int step, int vector) const { return codes_[step][vector]; }
  LS_INLINE Shorts factor(int group, int vector) const { return factors_[group][vector]; }
  LS_INLINE Floats scale(int group, int vector) const { return scales_[group][vector]; }
  LS_INLINE Floats offset(int group, int vector) const { return offsets_[group][vector]; }

 private:
  static constexpr int kGroups = Scaling<Format>::kGroups;

  Words codes_[kSliceSteps][kStripVectors];
  Shorts factors_[kGroups][kStripVectors];
  Floats scales_[kGroups][kStripVectors], offsets_[kGroups][kStripVectors];
};

// Adds a slice's products to the sums of some rows. A row's arithmetic is the same for every Rows and every Slice.
template <class Format, int Rows, class Slice>
LS_INLINE void add_products(const Slice& weights, const ActivationSlice* inputs, float* sums) {
  using Way = Scaling<Format>;
  constexpr int groups = Way::kInBlockUnits ? Way::kGroups : 1;  // that one dot product spans
  LS_UNROLL for (int first = 0; first < Way::kGroups; first += groups) {
    typename Way::Dot dots[Rows][kStripVectors];
    Shorts factors[kStripVectors];
    LS_UNROLL for (int vector = 0; vector < kStripVectors; vector++) factors[vector] = Shorts{} + Way::kFactor;
    LS_UNROLL for (int step = 0; step < groups * Way::kGroupSteps; step++) {
      const int at = first * Way::kGroupSteps + step;
      Words codes[kStripVectors];
      LS_UNROLL for (int vector = 0; vector < kStripVectors; vector++) {
        codes[vector] = weights.codes(at, vector);
        keep_in_register(codes[vector]);
        if constexpr (Way::kInBlockUnits)
          if (at % Way::kGroupSteps == Way::Dot::kRun - 1)
            factors[vector] = weights.factor(at / Way::kGroupSteps, vector);
      }
      LS_UNROLL for (int row = 0; row < Rows; row++) {
        const Ints quad = Ints{} + load<int32_t>(inputs[row].values + 4 * at);
        LS_UNROLL for (int vector = 0; vector < kStripVectors; vector++) {
          dots[row][vector].add(step, codes[vector], quad, factors[vector]);
        }
      }
    }
    Floats scales[kStripVectors], offsets[groups][kStripVectors];
    LS_UNROLL for (int vector = 0; vector < kStripVectors; vector++) {
      if constexpr (!Way::kInBlockUnits) scales[vector] = weights.scale(first, vector);
      if constexpr (!Way::kCentred) {
        LS_UNROLL for (int i = 0; i < groups; i++) offsets[i][vector] = weights.offset(first + i, vector);
      }
    }
    LS_UNROLL for (int row = 0; row < Rows; row++) {
      const Floats input_scale = splat(inputs[row].scale);
      Floats input_sums[groups];
      LS_UNROLL for (int i = 0; i < groups; i++) {
        input_sums[i] = splat(Way::kGroups == 1 ? inputs[row].sum : inputs[row].half_sums[first + i]);
      }
      LS_UNROLL for (int vector = 0; vector < kStripVectors; vector++) {
        float* const place = sums + row * kPanelRows + vector * kLanes;
        Floats dot = to_floats(dots[row][vector].total()), sum = load<Floats>(place);
        if constexpr (Way::kCentred) {
          store(place, multiply_add(multiply_add(dot, input_scale, input_sums[0]), scales[vector], sum));
        } else {
          if constexpr (!Way::kInBlockUnits) dot *= scales[vector];
          LS_UNROLL for (int i = 0; i < groups; i++) sum = multiply_add(offsets[i][vector], input_sums[i], sum);
          store(place, multiply_add(dot, input_scale, sum));
        }
      }
    }
  }
}

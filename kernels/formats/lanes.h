// The weight layout on a GPU: in the order that a wave's lanes read it. The host packs it so.
//
// A panel is 64 rows, as four tiles of 16. A unit is 64 columns of a panel. Lane i holds row i % 16 of every tile, and
// the first or the second 32 columns (a slice) as i / 16 is 0 or 1. A unit is planes of [lane][tile] words of codes,
// and then [lane] words of scales, so every load is contiguous across the wave. The f16 halves of two-level scales
// follow the panel's units, as [256 columns][row of a tile].
//
// Scales of six bits take no more than that: [lane] of their low nibbles, and then [lane] of their top two bits.
#pragma once
#include "formats.h"
#include "pieces.h"

namespace formats {

constexpr int kLanePanelRows = 64, kUnitValues = 64, kPlaneBytes = 512;

// The scales that a GPU forms in f16 are this much too large, which keeps those of small weights from being subnormal.
constexpr int kBoostBits = 5;

// Every float format is packed as f16.
using Unscaled = Quantized<32, 16, 32, Scales::kNone, Codes::kAroundZero>;

template <class Format>
struct LayoutFor {
  using Type = typename Format::Layout;
};
template <class Format>
  requires kIsFloat<Format>
struct LayoutFor<Format> {
  using Type = Unscaled;
};

template <class Format>
struct LaneUnit : LayoutFor<Format>::Type {
  using Layout = typename LayoutFor<Format>::Type;
  // A word of codes holds neighbours in its two halves. A table's are a byte of two nibbles, looked up as one.
  static constexpr int kPlanes = Layout::kHasTable ? 4 : Layout::kBits;
  static constexpr int kGroups = 32 / Layout::kGroup, kKinds = 1 + Layout::kHasMinimum;
  // [scale or minimum][two tiles] of f16, or [scale or minimum][group] with a byte for each tile
  static constexpr int kScaleWords =
      Layout::kScales == Scales::kNone ? 0 : kKinds * (Layout::kScales == Scales::kHalf ? 2 : kGroups);
  static constexpr int kHalfWords = Layout::kScales == Scales::kTwoLevel ? 2 * kKinds : 0;
  // Q6_K's scales have eight bits. Q2_K's have four, but its loop has no time to spread them.
  static constexpr bool kSixBits = Layout::kScales == Scales::kTwoLevel && Layout::kBits >= 3 && Layout::kBits <= 5;
  static constexpr int kScaleBias = !kSixBits ? 128 : Layout::kHasMinimum ? 0 : 32;  // of a two-level scale as stored
  static constexpr int kScalesAt = kPlanes * kPlaneBytes, kTopsAt = kScalesAt + 32 * 2 * kScaleWords;
  static constexpr int kBytes = kScalesAt + 32 * (kSixBits ? 3 : 4) * kScaleWords;
  static constexpr int kHalvesBytes = 16 * 4 * kHalfWords;
  static constexpr bool kBoosted = Layout::kScales == Scales::kTwoLevel || Layout::kScales == Scales::kPowerOfTwo;

  // Where a six-bit scale's parts lie in its lane's nibbles and tops. A few shifts move those of all four tiles.
  static constexpr LS_ANYWHERE int nibble_bit(int word, int tile) {
    return kScaleWords == 2 ? 8 * tile + 4 * word : tile % 2 * 8 + tile / 2 * 4;
  }
  static constexpr LS_ANYWHERE int top_bit(int word, int tile) {
    return kScaleWords == 2 ? tile % 2 * 8 + tile / 2 * 4 + 2 * word : 2 * tile;
  }

  static LS_ANYWHERE int units(int width) { return (width + kUnitValues - 1) / kUnitValues; }
  static LS_ANYWHERE u64 panel_bytes(int width) { return u64(units(width)) * kBytes + width / 256 * kHalvesBytes; }
};

// One format for each layout.
using LaneLayouts =
    List<F16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, IQ2_XS, MXFP4, NVFP4>;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class Format, class Listed>
constexpr int kIdIn = 0;
template <class Format, class... Others>
constexpr int kIdIn<Format, List<Others...>> =
    (... + (kSame<typename LayoutFor<Format>::Type, typename LayoutFor<Others>::Type> ? Others::kId : 0));

// The id of the format that stands for this one's layout.
template <class Format>
constexpr int kLaneLayoutId = kIdIn<Format, LaneLayouts>;

// Spreads a slice's 32 codes over Bits words.
template <int Bits, class Code>
LS_ANYWHERE void pack_slice(const Code* codes, u32 (&words)[Bits]) {
  for (int i = 0; i < Bits; i++) words[i] = 0;
  for_each_piece<Bits, 16>([&](Piece piece) {
    const u32 pair = u32(codes[2 * piece.step]) | u32(codes[2 * piece.step + 1]) << 16;
    words[piece.line] |= (pair >> piece.code_bit & ((1u << piece.bits) - 1) * 0x10001u) << piece.line_bit;
  });
}

}  // namespace formats

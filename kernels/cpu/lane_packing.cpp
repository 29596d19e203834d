// Repacks weight matrices into the layout of formats/lanes.h, for upload to a GPU.
#include <algorithm>
#include <cmath>
#include <type_traits>

#include "../formats/lanes.h"
#include "ops.h"
#include "simd.h"

namespace {

using formats::kLanePanelRows;
using formats::Scales;

constexpr int kInfiniteHalf = 0x7c00, kLargestHalf = 65504;

// The f16 exponent field of a power-of-two scale.
int exponent_field(int8_t small) { return uint8_t(small) - 127 + 15 + formats::kBoostBits; }

// Eight codes in one word, the first lowest.
LS_INLINE uint32_t nibbles_of(const uint8_t* codes) {
  uint64_t word;
  std::memcpy(&word, codes, sizeof word);
  word = (word | word >> 4) & 0x00ff00ff00ff00ff;
  word = (word | word >> 8) & 0x0000ffff0000ffff;
  return uint32_t(word | word >> 16);
}

// Of one row. Magnitudes compare as integers, among which infinities and NaNs are the largest.
template <class Format>
__attribute__((noinline)) void fit_floats(const uint8_t* source, int width, ls_f16_fit& fit) {
  using Bits = std::conditional_t<Format::kBytes == 2, uint16_t, uint32_t>;
  const auto bits_at = [&](int i) {
    Bits bits;
    std::memcpy(&bits, source + i * sizeof bits, sizeof bits);
    return bits;
  };
  Bits top = 0;
  for (int i = 0; i < width; i++) top = std::max(top, Bits(Bits(bits_at(i) << 1) >> 1));
  const float largest = Format::read(reinterpret_cast<const uint8_t*>(&top));
  fit.not_finite |= !std::isfinite(largest);
  fit.too_large |= formats::float_to_half(largest) >= kInfiniteHalf;
  if (formats::kSame<Format, formats::F16> || top == 0) return;
  float squares[32] = {};  // side by side, so that the loop is vectorised
  for (int first = 0; first < width; first += 32) {
    const int count = std::min(32, width - first);
    LS_ROLLED for (int i = 0; i < count; i++) {
      const float value = __builtin_bit_cast(float, uint32_t(bits_at(first + i)) << (32 - 8 * sizeof(Bits)));
      squares[i] += value * value;
    }
  }
  for (float sum : squares) fit.squares += sum;
  fit.lost_squares += width * 0x1p-48 / 12;  // the mean squared error of rounding to f16's least step, 2^-24
}

// Follows one row's blocks, to say whether kernels/gpu/unpacking.h can form their weights in f16.
// An f16 scale times a whole number is a multiple of f16's least step, so such a type loses nothing at the small end.
template <class Format>
class BlockRange {
 public:
  using Unit = formats::LaneUnit<Format>;

  LS_INLINE void take(const formats::Block& block) {
    if constexpr (Unit::kScales == Scales::kPowerOfTwo) {
      // A block counts by its largest weight. The top bit of a code is its sign.
      uint8_t code = 0;
      for (int i = 0; i < 32; i++) code = std::max(code, uint8_t(block.codes[i] & 7));
      const double peak = double(formats::scale_of<Unit::kScales>(0, block.small[0])) * Format::kLevels[code];
      const int exponent = exponent_field(block.small[0]);
      half_ = std::max(half_, std::min(exponent, 31) << 10);
      squares_ += peak * peak;
      if (exponent <= 0) lost_squares_ += peak * peak;
    } else if constexpr (Unit::kScales != Scales::kByteFloat) {  // whose whole range fits
      half_ = std::max(half_, block.half & 0x7fff);
      if constexpr (Unit::kHasMinimum) half_min_ = std::max(half_min_, block.half_min & 0x7fff);
    }
  }

  void add_to(ls_f16_fit& fit) const {
    constexpr float kRoundings = 1 + 0x1p-9f;  // of a scale and a minimum, on their way to a weight
    const bool infinite = std::max(half_, half_min_) >= kInfiniteHalf;
    const float largest = formats::half_to_float(half_) * largest_level() + formats::half_to_float(half_min_);
    fit.not_finite |= infinite && Unit::kScales != Scales::kPowerOfTwo;
    fit.too_large |= infinite || largest * largest_factor() * kRoundings > kLargestHalf;
    fit.squares += squares_, fit.lost_squares += lost_squares_;
  }

 private:
  // From a block's f16 scale to a group's.
  static constexpr int largest_factor() {
    if (Unit::kScales != Scales::kTwoLevel) return 1;
    return (Unit::kHasMinimum ? (Unit::kSixBits ? 63 : 15) : Unit::kScaleBias) << formats::kBoostBits;
  }

  // With a minimum it is one more than the top code, which is what Q2_K's loop takes from its minimum.
  static constexpr int largest_level() {
    int level = Unit::kHasTable ? 0 : Unit::kHasMinimum ? 1 << Unit::kBits : Unit::kZero;
    for (int code = 0; code < 16; code++) level = std::max({level, Format::kLevels[code], -Format::kLevels[code]});
    return level;
  }

  int half_ = 0, half_min_ = 0;  // the largest magnitudes, as bits
  double squares_ = 0, lost_squares_ = 0;
};

// One row of a panel.
template <class Format>
class RowPacker {
 public:
  using Unit = formats::LaneUnit<Format>;

  RowPacker(uint8_t* panel, int width, int row) : panel_(panel), width_(width), tile_(row / 16), lane_(row % 16) {}

  void pack(const uint8_t* source, const uint8_t* grid, ls_f16_fit& fit) {
    if constexpr (formats::kIsFloat<Format>) {
      fit_floats<Format>(source, width_, fit);
      for (int first = 0; first < width_; first += 32) {
        uint16_t halves[32] = {};  // a float matrix may end within a slice
        for (int i = 0; i < std::min(32, width_ - first); i++, source += Format::kBytes) {
          halves[i] = formats::kSame<Format, formats::F16> ? load<uint16_t>(source)
                                                           : formats::float_to_half(Format::read(source));
        }
        store_codes(first / 32, halves);
      }
    } else {
      BlockRange<Format> range;
      for (int first = 0; first < width_; first += Format::kValues, source += Format::kBytes) {
        formats::Block block;
        Format::decode(source, grid, block);
        range.take(block);
        for (int i = 0; i < Format::kValues / 32; i++) {
          store_codes(first / 32 + i, block.codes + 32 * i);
          store_scales(first / 32 + i, block, i * Unit::kGroups);
        }
        if constexpr (Unit::kHalfWords > 0)
          store_halves(
              unit_of(2 * Unit::units(width_)) + first / 256 * Unit::kHalvesBytes + lane_ * 4 * Unit::kHalfWords,
              block);
      }
      range.add_to(fit);
    }
  }

 private:
  uint8_t* unit_of(int slice) const { return panel_ + size_t(slice / 2) * Unit::kBytes; }
  int lane_of(int slice) const { return lane_ + slice % 2 * 16; }

  template <class Code>
  LS_INLINE void store_codes(int slice, const Code* codes) const {
    uint32_t words[Unit::kPlanes] = {};
    if constexpr (Unit::kHasTable)
      for (int plane = 0; plane < Unit::kPlanes; plane++) words[plane] = nibbles_of(codes + 8 * plane);
    else
      formats::pack_slice(codes, words);
    for (int plane = 0; plane < Unit::kPlanes; plane++)
      store(unit_of(slice) + plane * formats::kPlaneBytes + 16 * lane_of(slice) + 4 * tile_, words[plane]);
  }

  void store_halves(uint8_t* words, const formats::Block& block) const {
    store(words + 2 * tile_, block.half);
    if constexpr (Unit::kHasMinimum) store(words + 8 + 2 * tile_, block.half_min);
  }

  static uint8_t scale_byte(int8_t small) {
    if (Unit::kScales == Scales::kTwoLevel) return uint8_t(small + Unit::kScaleBias);
    if (Unit::kScales == Scales::kByteFloat) return uint8_t(small);
    return uint8_t(std::clamp(exponent_field(small), 0, 31) << 2);  // the top of an f16
  }

  LS_INLINE void store_scale(int slice, int word, uint8_t byte) const {
    uint8_t* const unit = unit_of(slice);
    const int before = lane_of(slice) * Unit::kScaleWords;
    if constexpr (Unit::kSixBits) {
      const int nibble = Unit::nibble_bit(word, tile_), top = Unit::top_bit(word, tile_);
      unit[Unit::kScalesAt + 2 * before + nibble / 8] |= (byte & 15) << nibble % 8;
      unit[Unit::kTopsAt + before + top / 8] |= byte >> 4 << top % 8;
    } else {
      unit[Unit::kScalesAt + 4 * (before + word) + tile_] = byte;
    }
  }

  LS_INLINE void store_scales(int slice, const formats::Block& block, int first_group) const {
    if constexpr (Unit::kScales == Scales::kHalf)
      return store_halves(unit_of(slice) + Unit::kScalesAt + lane_of(slice) * 4 * Unit::kScaleWords, block);
    for (int group = 0; group < Unit::kGroups; group++) {
      store_scale(slice, group, scale_byte(block.small[first_group + group]));
      if (Unit::kHasMinimum)
        store_scale(slice, Unit::kGroups + group, scale_byte(block.small_min[first_group + group]));
    }
  }

  uint8_t* const panel_;
  const int width_, tile_, lane_;
};

}  // namespace

size_t ls_lane_panel_bytes(int32_t type, int32_t width) {
  size_t bytes = 0;
  formats::Weights::with(type, [&]<class Format>(Format) { bytes = formats::LaneUnit<Format>::panel_bytes(width); });
  return bytes;
}

int32_t ls_lane_layout(int32_t type) {
  int32_t layout = -1;
  formats::Weights::with(type, [&]<class Format>(Format) { layout = formats::kLaneLayoutId<Format>; });
  return layout;
}

void ls_pack_lanes(ls_pool* pool, int32_t type, int32_t width, const uint8_t* source, const uint8_t* grid,
                   int32_t count, uint8_t* packed, ls_f16_fit* fits) {
  const size_t panel_bytes = ls_lane_panel_bytes(type, width);
  pool->for_each(ceil_div(count, kLanePanelRows), [&](int panel) {
    uint8_t* out = packed + panel * panel_bytes;
    std::memset(out, 0, panel_bytes);  // rows and columns past the matrix's end get a scale of zero
    fits[panel] = {};
    formats::Weights::with(type, [&]<class Format>(Format) {
      for (int row = panel * kLanePanelRows; row < std::min(count, (panel + 1) * kLanePanelRows); row++)
        RowPacker<Format>(out, width, row % kLanePanelRows)
            .pack(source + row * formats::row_bytes<Format>(width), grid, fits[panel]);
    });
  });
}

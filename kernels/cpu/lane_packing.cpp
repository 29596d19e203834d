// Packs matrices for a GPU, on their way there.
#include <algorithm>

#include "../formats/lanes.h"
#include "ops.h"
#include "simd.h"

namespace {

using formats::kLanePanelRows;
using formats::Scales;

// One row of a panel.
template <class Format>
class RowPacker {
 public:
  using Unit = formats::LaneUnit<Format>;

  RowPacker(uint8_t* panel, int width, int row) : panel_(panel), width_(width), tile_(row / 16), lane_(row % 16) {}

  void pack(const uint8_t* source, const uint8_t* grid) {
    if constexpr (formats::kIsFloat<Format>) {
      for (int slice = 0; slice < width_ / 32; slice++) {
        uint16_t halves[32];
        for (uint16_t& half : halves) half = formats::float_to_half(Format::read(source)), source += Format::kBytes;
        store_codes(slice, halves);
      }
    } else {
      for (int first = 0; first < width_; first += Format::kValues, source += Format::kBytes) {
        formats::Block block;
        Format::decode(source, grid, block);
        for (int i = 0; i < Format::kValues / 32; i++) {
          store_codes(first / 32 + i, block.codes + 32 * i);
          store_scales(first / 32 + i, block, i * Unit::kGroups);
        }
        if constexpr (Unit::kHalfWords > 0)
          store_halves(
              unit_of(2 * Unit::units(width_)) + first / 256 * Unit::kHalvesBytes + lane_ * 4 * Unit::kHalfWords,
              block);
      }
    }
  }

 private:
  uint8_t* unit_of(int slice) const { return panel_ + size_t(slice / 2) * Unit::kBytes; }
  int lane_of(int slice) const { return lane_ + slice % 2 * 16; }

  template <class Code>
  LS_INLINE void store_codes(int slice, const Code* codes) const {
    uint32_t words[Unit::kPlanes] = {};
    if constexpr (Unit::kHasTable)
      for (int i = 0; i < 32; i++) words[i / 8] |= uint32_t(codes[i]) << i % 8 * 4;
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
    return uint8_t(std::clamp(uint8_t(small) - 127 + 15 + formats::kBoostBits, 0, 31) << 2);  // the top of an f16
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
                   int32_t count, uint8_t* packed) {
  const size_t panel_bytes = ls_lane_panel_bytes(type, width);
  pool->for_each(ceil_div(count, kLanePanelRows), [&](int panel) {
    uint8_t* out = packed + panel * panel_bytes;
    std::memset(out, 0, panel_bytes);  // rows and columns past the matrix's end get a scale of zero
    formats::Weights::with(type, [&]<class Format>(Format) {
      for (int row = panel * kLanePanelRows; row < std::min(count, (panel + 1) * kLanePanelRows); row++)
        RowPacker<Format>(out, width, row % kLanePanelRows)
            .pack(source + row * formats::row_bytes<Format>(width), grid);
    });
  });
}

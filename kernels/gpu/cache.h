// Keys and values in a cache page: [head][chunk of 32 positions][slice of 32 values][plane][position]. A lane reads
// one position's slice, and each plane is contiguous across the wave. The planes are of 16 bytes, then of what words
// of codes are left over, then of the scale with any minimum.
#pragma once
#include "unpacking.h"

using CacheFormats = formats::List<formats::F16, formats::Q8_0, formats::Q5_1, formats::Q4_0>;

// One position's slice. A quantized one has its codes first, and its scale last.
struct CachedSlice {
  u32 words[16];
};

template <class Format>
class SlicePlace {
 public:
  LS_DEVICE SlicePlace(const ls_cache& cache, bool keys, int head, int position, int slice)
      : slot_(position % LS_CHUNK_TOKENS), values_(lesser(32, cache.head_size - 32 * slice)) {
    const int index = position / LS_PAGE_TOKENS;
    const u64 page = cache.page_table ? cache.page_table[index] : index % cache.pages;
    const u64 chunk_start = (page * cache.heads + head) * LS_PAGE_TOKENS + position % LS_PAGE_TOKENS - slot_;
    start_ = (keys ? cache.keys : cache.values) + chunk_start * formats::row_bytes<Format>(cache.head_size) +
             LS_CHUNK_TOKENS * formats::row_bytes<Format>(32 * slice);
  }

  // Zeros for values past the end of the head.
  LS_DEVICE CachedSlice read() const {
    CachedSlice slice{};
    LS_UNROLL for (int i = 0; i < kWords / 4; i++) {
      if (8 * i >= values_) continue;
      const Words4 words = load_streaming(plane<Words4>(16 * i));
      LS_UNROLL for (int j = 0; j < 4; j++) slice.words[4 * i + j] = words[j];
    }
    if constexpr (!formats::kIsFloat<Format>) {
      if (values_ <= 0) return slice;
      if (kWords % 4) slice.words[kWords - 1] = load_streaming(plane<u32>(4 * (kWords - 1)));
      slice.words[15] =
          Format::kHasMinimum ? load_streaming(plane<u32>(4 * kWords)) : load_streaming(plane<u16>(4 * kWords));
    }
    return slice;
  }

  LS_DEVICE void write(const float* values) const {
    u32 words[kWords];
    if constexpr (formats::kIsFloat<Format>) {
      LS_UNROLL for (int i = 0; i < 16; i++) words[i] =
          2 * i < values_ ? pack_halves(values[2 * i], values[2 * i + 1]) : 0;
    } else {
      float low = values[0], high = low;
      LS_UNROLL for (int i = 1; i < 32; i++) low = minimum(low, values[i]), high = maximum(high, values[i]);
      const float scale = Format::scale_for(low, high);
      int codes[32];
      LS_UNROLL for (int i = 0; i < 32; i++) codes[i] = Format::code_for(values[i], low, scale);
      formats::pack_slice(codes, words);
      if (kWords % 4) *plane<u32>(4 * (kWords - 1)) = words[kWords - 1];
      if (Format::kHasMinimum)
        *plane<u32>(4 * kWords) = pack_halves(scale, low);
      else
        *plane<u16>(4 * kWords) = u16(pack_halves(scale, 0));
    }
    LS_UNROLL for (int i = 0; i < kWords / 4; i++) {
      if (8 * i < values_)
        *plane<Words4>(16 * i) = Words4{words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    }
  }

 private:
  static constexpr int kWords = formats::LaneUnit<Format>::kPlanes;

  template <class T>
  LS_DEVICE T* plane(int offset_in_slice) const {
    return reinterpret_cast<T*>(start_ + offset_in_slice * LS_CHUNK_TOKENS) + slot_;
  }

  u8* start_;
  const int slot_, values_;
};

// As 16 pairs of halves.
template <class Format>
LS_DEVICE CachedSlice expand(const CachedSlice& stored) {
  if constexpr (formats::kIsFloat<Format>) {
    return stored;
  } else {
    const u32 scale = spread_half(stored.words[15], 0), least = spread_half(stored.words[15], 1);
    CachedSlice halves;
    LS_UNROLL for (int pair = 0; pair < 16; pair++) {
      const u32 levels = unpack_pair<Format::kBits, Format::kZero>([&](int word) { return stored.words[word]; }, pair);
      halves.words[pair] = Format::kHasMinimum ? halves_fma(levels, scale, least) : halves_mul(levels, scale);
    }
    return halves;
  }
}

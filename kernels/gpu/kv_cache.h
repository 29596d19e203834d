// The layout of a KV cache page: [KV head][chunk of 32 positions][slice of 32 values][plane][position]. A lane reads
// one position's slice, and each plane is contiguous across the wave. The planes are of 16 bytes, then of what words
// of codes are left over, then of the scale with any minimum.
//
// Each half of a word of codes belongs to one dimension's parity. WMMA wants keys paired by dimension, but values by
// position. So two neighbouring positions' values trade halves: the first lane has the even dimensions of both, and
// the second the odd ones.
#pragma once
#include "unpacking.h"

using CacheFormats = formats::List<formats::F16, formats::Q8_0, formats::Q5_1, formats::Q4_0>;

constexpr u32 kPageChunks = u32(LS_PAGE_TOKENS) / LS_CHUNK_TOKENS;

// From a sequence's chunks to the cache's.
class BlockTable {
 public:
  static constexpr bool kByLane = false;

  LS_DEVICE BlockTable(const ls_kv_layer& cache, const ls_batch& batch, const ls_sequence& sequence)
      : cache_(cache), pages_(block_table(batch, sequence)), slot_(sequence.slot) {}

  LS_DEVICE u32 physical(u32 chunk) const {
    const u32 block = chunk / kPageChunks;
    const u32 page = cache_.paged ? load_uniform(pages_ + block) : ring_page(cache_, slot_, block);
    return page * kPageChunks + chunk % kPageChunks;
  }

  // A lane to each position.
  static LS_DEVICE u32 chunk_of(u32 physical) { return physical; }
  static LS_DEVICE u32 position_in(u32) { return fresh_lane(); }

 private:
  const ls_kv_layer& cache_;
  const int32_t* const pages_;
  const int slot_;
};

// Likewise for sparse attention, whose chunks are made of a row's selected blocks. A block starts at an even position,
// so neighbouring lanes still have neighbouring positions. Lanes past the end repeat the last block.
class SelectedBlocks {
 public:
  static constexpr bool kByLane = true;

  LS_DEVICE SelectedBlocks(const ls_selection& selection, int row, int positions)
      : blocks_(selection.blocks + u64(row) * (selection.budget + 1)),
        shift_(31 - leading_zeros(selection.block_size)),
        last_(positions - 1) {}

  // The lane's cache slot.
  LS_DEVICE u32 physical(u32 chunk) const {
    const u32 lane = fresh_lane(), block = u32(blocks_[lesser(chunk * LS_CHUNK_TOKENS + lane, last_) >> shift_]);
    return block << shift_ | (lane & ((1 << shift_) - 1));
  }

  static LS_DEVICE u32 chunk_of(u32 physical) { return physical / LS_CHUNK_TOKENS; }
  static LS_DEVICE u32 position_in(u32 physical) { return physical % LS_CHUNK_TOKENS; }

 private:
  const float* const blocks_;
  const int shift_, last_;
};

// One position's slice, as it is stored.
struct CachedSlice {
  Words4 planes[4];
  u32 rest, scale;

  // One wait for all of it, on every path. After waits that lie in each format's branch, the compiler would have to
  // take the loads for still pending, and would wait again before each load of the next slice.
  LS_DEVICE void arrive() {
    LS_UNROLL for (int i = 0; i < 4; i++) planes[i] = here(planes[i]);
    rest = here(rest), scale = here(scale);
  }

  template <int Words>
  LS_DEVICE u32 word(int index) const {
    return index < Words / 4 * 4 ? planes[index / 4][index % 4] : rest;
  }
};

// Where one slice of one head's keys, or of its values, lies in each chunk. It is the same for a whole wave when it
// reads. The format is data here and not code, so that loads can stay in flight while a wave does something else.
class SlicePlace {
 public:
  LS_DEVICE SlicePlace(const ls_kv_layer& cache, bool keys, int head, int slice)
      : cache_(cache), head_(head), keys_(keys), type_(keys ? cache.key_type : cache.value_type) {
    const int values = lesser(32, cache.head_size - 32 * slice);
    CacheFormats::with(type_, [&]<class Format>(Format) {
      constexpr int kWords = formats::LaneUnit<Format>::kPlanes;
      position_bytes_ = u32(formats::row_bytes<Format>(cache.head_size));
      start_ = (keys ? cache.keys : cache.values) + LS_CHUNK_TOKENS * formats::row_bytes<Format>(32 * slice);
      if (values <= 0) return;
      words_ = formats::kIsFloat<Format> ? ceil_div(values, 8) * 4 : kWords;
      scale_bytes_ = int(formats::row_bytes<Format>(32)) - 4 * kWords;
    });
  }

  LS_DEVICE int type() const { return type_; }

  // Of either part of a wide head. Planes past the end of a head stay as they were.
  template <bool Streaming, class Source>
  LS_DEVICE void read(u32 physical, int part, CachedSlice& slice) const {
    const u8* start = chunk_start(Source::chunk_of(physical)) + part * (LS_CHUNK_TOKENS / 2 * position_bytes_);
    const u8* scales = start + 4 * words_ * LS_CHUNK_TOKENS;
    const u32 slot = Source::position_in(physical);
    LS_UNROLL for (int i = 0; i < 4; i++) {
      if (i < words_ / 4) slice.planes[i] = load<Streaming>(at_byte<Words4>(start, 16 * slot) + i * LS_CHUNK_TOKENS);
    }
    if (words_ % 4) slice.rest = load<Streaming>(at_byte<u32>(scales, 4 * slot) - LS_CHUNK_TOKENS);
    // A scale with no minimum comes in a word with its neighbour's.
    if (scale_bytes_) slice.scale = load<Streaming>(at_byte<u32>(scales, scale_bytes_ * slot & ~3u));
  }

  template <class Format>
  LS_DEVICE void write(u32 cache_slot, const float* values) const {
    constexpr int kWords = formats::LaneUnit<Format>::kPlanes;
    u8* const start = chunk_start(cache_slot / LS_CHUNK_TOKENS);
    const u32 position = cache_slot % LS_CHUNK_TOKENS;
    const auto put = [&]<class T>(int offset_in_slice, T value) {
      reinterpret_cast<T*>(start + offset_in_slice * LS_CHUNK_TOKENS)[position] = value;
    };
    u32 words[kWords];
    if constexpr (formats::kIsFloat<Format>) {
      LS_UNROLL for (int i = 0; i < 16; i++) words[i] = i < words_ ? pack_halves(values[2 * i], values[2 * i + 1]) : 0;
    } else {
      float low = values[0], high = low;
      LS_UNROLL for (int i = 1; i < 32; i++) low = minimum(low, values[i]), high = maximum(high, values[i]);
      const float scale = Format::scale_for(low, high);
      int codes[32];
      LS_UNROLL for (int i = 0; i < 32; i++) codes[i] = Format::code_for(values[i], low, scale);
      formats::pack_slice(codes, words);
      if (Format::kHasMinimum)
        put(4 * kWords, pack_halves(scale, low));
      else
        put(4 * kWords, u16(pack_halves(scale, 0)));
    }
    if (keys_) {
      if (kWords % 4) put(4 * (kWords - 1), words[kWords - 1]);
      LS_UNROLL for (int i = 0; i < kWords / 4; i++) {
        if (4 * i < words_) put(16 * i, Words4{words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]});
      }
      return;
    }
    LS_UNROLL for (int i = 0; i < kWords; i++) {
      if (i / 4 * 4 >= words_) break;
      const int lane_halves = i < kWords / 4 * 4 ? 8 : 2;
      u16* plane = reinterpret_cast<u16*>(start + i / 4 * 16 * LS_CHUNK_TOKENS);
      u16* even = plane + (position & ~1u) * lane_halves + i % 4 * 2 + position % 2;
      even[0] = u16(words[i]), even[lane_halves] = u16(words[i] >> 16);
    }
  }

 private:
  LS_DEVICE u8* chunk_start(u32 chunk) const {
    const u32 chunks_before = (chunk / kPageChunks * cache_.heads + head_) * kPageChunks + chunk % kPageChunks;
    return start_ + u64(chunks_before) * (LS_CHUNK_TOKENS * position_bytes_);
  }

  const ls_kv_layer& cache_;
  const int head_;
  const bool keys_;
  const int type_;
  u8* start_ = nullptr;
  u32 position_bytes_ = 0;
  int words_ = 0, scale_bytes_ = 0;
};

// As 16 pairs of halves, for the lane that read it. `scales` and `minimums` are those of a pair's two halves.
template <class Format>
LS_DEVICE void expand(const CachedSlice& stored, u32 scales, u32 minimums, Words4 (&halves)[4]) {
  if constexpr (formats::kIsFloat<Format>) {
    LS_UNROLL for (int i = 0; i < 4; i++) halves[i] = stored.planes[i];
  } else {
    const auto word_at = [&](int index) { return stored.word<Format::kBits>(index); };
    LS_UNROLL for (int pair = 0; pair < 16; pair++) {
      const u32 levels = unpack_pair<Format::kBits, Format::kZero>(word_at, pair);
      halves[pair / 4][pair % 4] =
          Format::kHasMinimum ? halves_fma(levels, scales, minimums) : halves_mul(levels, scales);
    }
  }
}

template <class Format>
constexpr bool kCachesMinimum = formats::LaneUnit<Format>::kHasMinimum;

// Pair i is dimensions 2i and 2i + 1 of the lane's position.
template <class Format>
LS_DEVICE void expand_keys(const CachedSlice& stored, Words4 (&halves)[4]) {
  const u32 own = kCachesMinimum<Format> ? stored.scale : stored.scale >> lane_id() % 2 * 16;
  expand<Format>(stored, spread_half(own, 0), spread_half(own, 1), halves);
}

// Pair i is dimension 2i + lane % 2 of positions lane & ~1 and lane | 1.
template <class Format>
LS_DEVICE void expand_values(const CachedSlice& stored, Words4 (&halves)[4]) {
  if constexpr (kCachesMinimum<Format>) {
    const u32 other = lane_xor<1>(stored.scale);
    const u32 first = lane_id() % 2 ? other : stored.scale, second = lane_id() % 2 ? stored.scale : other;
    expand<Format>(stored, byte_permute(second, first, 0x05040100), byte_permute(second, first, 0x07060302), halves);
  } else {
    expand<Format>(stored, stored.scale, 0, halves);
  }
}

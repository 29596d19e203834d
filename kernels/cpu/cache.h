// How keys and values lie in a cache page: [head][chunk of 64 positions]. A chunk of values is [position][head size];
// a chunk of keys is the transpose, so that scores come out one position to a lane.
#pragma once
#include "../formats/formats.h"
#include "float_gemm.h"
#include "ops.h"

constexpr int kChunkTokens = 64;

using CacheFormats = formats::List<formats::F32, formats::F16>;

// The chunk that holds `position`, in the keys or the values of one head.
template <class Format>
uint8_t* chunk_at(const ls_cache& cache, uint8_t* pages, int head, int position) {
  const size_t page = cache.page_table[position / LS_PAGE_TOKENS];
  const size_t first_slot = position % LS_PAGE_TOKENS / kChunkTokens * kChunkTokens;
  return pages +
         ((page * cache.heads + head) * LS_PAGE_TOKENS + first_slot) * formats::row_bytes<Format>(cache.head_size);
}

enum class Side { kKeys, kValues };

template <Side side>
void write_cached(const ls_cache& cache, int head, int position, const float* vector) {
  constexpr bool keys = side == Side::kKeys;
  CacheFormats::with(keys ? cache.key_type : cache.value_type, [&]<class Format>(Format) {
    uint8_t* chunk = chunk_at<Format>(cache, keys ? cache.keys : cache.values, head, position);
    const int slot = position % kChunkTokens;
    auto* stored = reinterpret_cast<typename Format::Stored*>(chunk);
    for (int i = 0; i < cache.head_size; i++)
      stored[keys ? i * kChunkTokens + slot : slot * cache.head_size + i] = Format::narrow(vector[i]);
  });
}

// Calls use(float format, matrix) on the chunk that starts at `position`. Slots not yet written hold anything.
template <Side side, class Use>
void read_cached(const ls_cache& cache, int head, int position, Use use) {
  constexpr bool keys = side == Side::kKeys;
  const size_t stride = keys ? kChunkTokens : cache.head_size;
  CacheFormats::with(keys ? cache.key_type : cache.value_type, [&]<class Format>(Format) {
    using Stored = const typename Format::Stored;
    const uint8_t* chunk = chunk_at<Format>(cache, keys ? cache.keys : cache.values, head, position);
    use(Format{}, Strided<Stored>{reinterpret_cast<Stored*>(chunk), stride});
  });
}

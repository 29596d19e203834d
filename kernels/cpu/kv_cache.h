// The layout of a KV cache page: [head][chunk of 64 positions]. A chunk of values is [position][head size];
// a chunk of keys is the transpose, so that scores come out one position to a lane. Quantized keys are transposed byte
// by byte.
#pragma once
#include "../formats/formats.h"
#include "float_gemm.h"
#include "ops.h"

constexpr int kChunkTokens = 64;

// The chunk that holds a cache slot, in the keys or the values of one KV head.
template <class Format>
uint8_t* chunk_at(const ls_kv_layer& cache, uint8_t* pages, int head, int cache_slot) {
  const size_t page = cache_slot / LS_PAGE_TOKENS, offset = cache_slot % LS_PAGE_TOKENS / kChunkTokens * kChunkTokens;
  return pages + ((page * cache.heads + head) * LS_PAGE_TOKENS + offset) * formats::row_bytes<Format>(cache.head_size);
}

enum class Side { kKeys, kValues };

// The first tokens of the chunk that starts at `cache_slot`. Keys are transposed, so they take the whole chunk.
template <Side side>
Upcoming upcoming_chunk(const ls_kv_layer& cache, int head, int cache_slot, int tokens) {
  constexpr bool keys = side == Side::kKeys;
  Upcoming chunk;
  formats::Cached::with(keys ? cache.key_type : cache.value_type, [&]<class Format>(Format) {
    chunk = {chunk_at<Format>(cache, keys ? cache.keys : cache.values, head, cache_slot),
             tokens * formats::row_bytes<Format>(cache.head_size)};
  });
  return chunk;
}

template <Side side>
void write_cached(const ls_kv_layer& cache, int head, int cache_slot, const float* vector) {
  constexpr bool keys = side == Side::kKeys;
  constexpr int stride = keys ? kChunkTokens : 1;
  formats::Cached::with(keys ? cache.key_type : cache.value_type, [&]<class Format>(Format) {
    uint8_t* chunk = chunk_at<Format>(cache, keys ? cache.keys : cache.values, head, cache_slot);
    const int slot = cache_slot % kChunkTokens;
    if constexpr (formats::kIsFloat<Format>) {
      auto* stored = reinterpret_cast<typename Format::Stored*>(chunk) + (keys ? slot : slot * cache.head_size);
      for (int first = 0; first < cache.head_size; first += kLanes) {
        typename Format::Stored narrowed[kLanes];
        store_floats<Format>(narrowed, load<Floats>(vector + first));
        LS_UNROLL for (int i = 0; i < kLanes; i++) stored[(first + i) * stride] = narrowed[i];
      }
    } else {
      uint8_t* stored = chunk + (keys ? slot : slot * formats::row_bytes<Format>(cache.head_size));
      for (int i = 0; i < cache.head_size; i += Format::kValues)
        Format::encode(vector + i, stored + formats::row_bytes<Format>(i) * stride, stride);
    }
  });
}

template <class Format>
void dequantize_keys(const uint8_t* __restrict chunk, int head_size, float* __restrict keys) {
  for (int first = 0; first < head_size; first += Format::kValues, chunk += Format::kBytes * kChunkTokens) {
    uint16_t halves[2][kChunkTokens] = {};
    for (int kind = 0; kind <= Format::kHasMinimum; kind++)
      for (int slot = 0; slot < kChunkTokens; slot++)
        halves[kind][slot] = formats::read_u16(chunk + 2 * kind * kChunkTokens + slot, kChunkTokens);
    float scales[kChunkTokens], minimums[kChunkTokens];
    for (int slot = 0; slot < kChunkTokens; slot += kLanes) {
      store(scales + slot, load_halves(halves[0] + slot));
      store(minimums + slot, load_halves(halves[1] + slot));
    }
    for (int j = 0; j < Format::kValues; j++, keys += kChunkTokens)
      for (int slot = 0; slot < kChunkTokens; slot++)
        keys[slot] = scales[slot] * float(Format::code(chunk + slot, kChunkTokens, j) - Format::kZero) + minimums[slot];
  }
}

// Calls use(float format, matrix) on the chunk that starts at `cache_slot`. Slots not yet written hold anything.
template <Side side, class Use>
void read_cached(const ls_kv_layer& cache, int head, int cache_slot, Use use) {
  constexpr bool keys = side == Side::kKeys;
  const size_t stride = keys ? kChunkTokens : cache.head_size;
  formats::Cached::with(keys ? cache.key_type : cache.value_type, [&]<class Format>(Format) {
    const uint8_t* chunk = chunk_at<Format>(cache, keys ? cache.keys : cache.values, head, cache_slot);
    if constexpr (formats::kIsFloat<Format>) {
      using Stored = const typename Format::Stored;
      use(Format{}, Strided<Stored>{reinterpret_cast<Stored*>(chunk), stride});
    } else {
      alignas(64) float decoded[kChunkTokens * LS_MAX_HEAD_SIZE];
      if constexpr (keys)
        dequantize_keys<Format>(chunk, cache.head_size, decoded);
      else
        formats::dequantize_row<Format>(chunk, nullptr, kChunkTokens * cache.head_size, decoded);
      use(formats::F32{}, Strided<const float>{decoded, stride});
    }
  });
}

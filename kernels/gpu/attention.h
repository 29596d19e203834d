// Flash attention over the paged KV cache, split along the context. With GQA, a sequence's queries of every row and
// head that share a KV head are the columns of a WMMA, so the cache is read once for up to 128 of them. Chunk c always
// belongs to split c % splits, whatever the rows and the context, which fixes the order of each query's sums. The host
// chooses the number of splits by the kind of pass, decode or prefill, and never by its size.
#pragma once
#include "heads.h"

// A chunk in LDS, as halves. The strides avoid bank conflicts.
class StagedChunk {
 public:
  static constexpr int kKeyStride = LS_MAX_HEAD_SIZE / 8 + 1, kValueStride = LS_CHUNK_TOKENS / 8 + 1;

  Words4* keys;    // [position][8 dimensions]
  Words4* values;  // [dimension][8 positions]

  // Half of the waves load keys and half values, a wave to a slice and a lane to a position.
  static LS_DEVICE SlicePlace own_place(const ls_kv_layer& cache, int head) {
    return SlicePlace(cache, loads_keys(), head, slice());
  }

  LS_DEVICE void put(const ls_kv_layer& cache, int type, const CachedSlice& stored) const {
    if (32 * slice() >= padded_size(cache)) return;
    CacheFormats::with(type, [&]<class Format>(Format) {
      LS_MARK("expand", Format::kId);
      Words4 halves[4];
      expand<Format>(stored, halves);
      if (loads_keys()) {
        LS_UNROLL for (int i = 0; i < 4; i++) keys[fresh_lane() * kKeyStride + 4 * slice() + i] = halves[i];
        LS_MARK("keys", Format::kId);
      } else {
        u16* column = reinterpret_cast<u16*>(values + 32 * slice() * kValueStride) + fresh_lane();
        LS_UNROLL for (int i = 0; i < 32; i++) column[i * 8 * kValueStride] =
            u16(halves[i / 8][i / 2 % 4] >> i % 2 * 16);
        LS_MARK("values", Format::kId);
      }
    });
  }

 private:
  static LS_DEVICE bool loads_keys() { return wave_id() < LS_ATTEND_WAVES / 2; }
  static LS_DEVICE int slice() { return wave_id() % (LS_ATTEND_WAVES / 2); }
};

// The positions that a query attends to: causal, and within any sliding window.
struct AttentionMask {
  int start, end;

  LS_DEVICE AttentionMask(const ls_attend& op, const ls_sequence& sequence, int query) {
    const int next = sequence.context + query / (op.heads / op.cache.heads) + 1;
    start = op.window ? greater(0, next - op.window) : 0;
    end = op.causal ? next : sequence.context + sequence.rows;
  }
};

// A lane's share of one query's online softmax, for up to 128 dimensions of the result.
class RunningQuery {
 public:
  LS_DEVICE RunningQuery(const attend_arguments& args, u32 index, int first_dimension)
      : args_(args), index_(index), first_dimension_(first_dimension), padded_(padded_size(args.op.cache)) {
    const Words4* query = reinterpret_cast<const Words4*>(args.queries) + u64(index) * (padded_ / 8) + lane_id() / 16;
    LS_UNROLL for (int step = 0; step < kSteps; step++) query_[step] = 16 * step < padded_ ? query[2 * step] : Words4{};
    // Wait for them here: in the loop, the wait would also cover the next chunk's prefetch.
    LS_UNROLL for (int step = 0; step < kSteps; step++) query_[step] = here(query_[step]);
  }

  LS_DEVICE void take(const StagedChunk& chunk, int first_position, const AttentionMask& mask) {
    Floats8 scores[2] = {};
    LS_UNROLL for (int run = 0; run < kSteps; run += 4) {
      if (16 * run >= padded_) continue;
      LS_MARK("score", 0);
      LS_UNROLL for (int i = 0; i < 8; i++) {
        const int step = run + i / 2, position = 16 * (i % 2) + lane_id() % 16;
        const Words4 keys = chunk.keys[position * StagedChunk::kKeyStride + 2 * step + lane_id() / 16];
        scores[i % 2] = inlined_wmma(keys, query_[step], scores[i % 2]);
      }
    }
    Words4 weights[2];
    weigh(scores, first_position + lane_id() / 16 * 8, mask, weights);
    LS_UNROLL for (int run = 0; run < kTiles; run += 4) {
      if (first_dimension_ + 16 * run >= padded_) continue;
      LS_MARK("gather", 0);
      LS_UNROLL for (int i = 0; i < 8; i++) {
        const int tile = run + i % 4, dimension = first_dimension_ + 16 * tile + lane_id() % 16;
        const Words4 values = chunk.values[dimension * StagedChunk::kValueStride + 2 * (i / 4) + lane_id() / 16];
        sums_[tile] = inlined_wmma(values, weights[i / 4], sums_[tile]);
      }
    }
  }

  // As a mean of cached values, the result fits f16.
  LS_DEVICE void store(int split, bool live) const {
    const float total = total_ + lane_xor<16>(total_);
    const u64 at = u64(index_) * args_.splits + split;
    const int size = args_.op.cache.head_size;
    if (!live) return;
    if (first_dimension_ == 0 && lane_id() < 16) args_.weights[2 * at] = peak_, args_.weights[2 * at + 1] = total;
    if (total == 0) return;
    const float share = reciprocal(total);
    Words4* const means = reinterpret_cast<Words4*>(args_.means) + at * (size / 8) + lane_id() / 16;
    LS_UNROLL for (int tile = 0; tile < kTiles; tile++) {
      const int dimension = first_dimension_ + 16 * tile;
      Words4 mean;
      LS_UNROLL for (int i = 0; i < 4; i++) mean[i] =
          pack_halves(sums_[tile][2 * i] * share, sums_[tile][2 * i + 1] * share);
      if (dimension < size) means[dimension / 8] = mean;
    }
  }

 private:
  static constexpr int kSteps = LS_MAX_HEAD_SIZE / 16, kTiles = LS_WAVE_DIMENSIONS / 16;
  static constexpr float kBoost = 10;  // weights are 2^10 too large, which keeps small ones within f16

  LS_DEVICE void weigh(Floats8 (&scores)[2], int first_position, const AttentionMask& mask, Words4 (&weights)[2]) {
    if (first_position < mask.start || first_position + 24 > mask.end) {
      LS_MARK("rare", 0);  // only at the ends of what a query sees
      LS_UNROLL for (int i = 0; i < 16; i++) {
        const int position = first_position + i / 8 * 16 + i % 8;
        if (u32(position - mask.start) >= u32(mask.end - mask.start)) scores[i / 8][i % 8] = minus_infinity();
      }
    }
    LS_MARK("weigh", 0);
    float peak = peak_;
    LS_UNROLL for (int i = 0; i < 16; i++) peak = maximum(peak, scores[i / 8][i % 8]);
    peak = maximum(peak, lane_xor<16>(peak));
    if (peak > peak_) {
      LS_MARK("rare", 0);
      const float shrink = fast_exp2(peak_ - peak);
      LS_UNROLL for (int i = 0; i < 8 * kTiles; i++) sums_[i / 8][i % 8] *= shrink;
      total_ *= shrink;
      peak_ = peak;
    }
    LS_MARK("weigh", 0);
    LS_UNROLL for (int i = 0; i < 16; i += 2) {
      const float even = fast_exp2(scores[i / 8][i % 8] - (peak - kBoost));
      const float odd = fast_exp2(scores[i / 8][i % 8 + 1] - (peak - kBoost));
      total_ += even + odd;
      weights[i / 8][i % 8 / 2] = pack_halves(even, odd);
    }
  }

  const attend_arguments& args_;
  const u32 index_;
  const int first_dimension_, padded_;
  Words4 query_[kSteps];
  Floats8 sums_[kTiles] = {};
  float peak_ = -1e30f, total_ = 0;
};

// Grid: splits, KV heads, blocks of queries. A head of more than 128 dimensions takes two waves for each 16 queries.
LS_KERNEL(32 * LS_ATTEND_WAVES) LS_ROOM_FOR(8) void attend(const attend_arguments args) {
  LS_SHARED Words4 keys[LS_CHUNK_TOKENS * StagedChunk::kKeyStride];
  LS_SHARED Words4 values[LS_MAX_HEAD_SIZE * StagedChunk::kValueStride];
  const StagedChunk staged{keys, values};
  const ls_attend& op = args.op;
  const int split = group_x(), head = group_y(), parts = ceil_div(op.cache.head_size, LS_WAVE_DIMENSIONS);
  const int per_group = 16 * LS_ATTEND_WAVES / parts, group = op.heads / op.cache.heads;
  // Each sequence takes whole workgroups, in order. `first` and `end` count its own queries.
  int index = 0, first = group_z() * per_group;
  LS_ROLLED for (; index + 1 < args.batch->sequence_count; index++) {
    const int taken = ceil_div(args.batch->sequences[index].rows * group, per_group) * per_group;
    if (first < taken) break;
    first -= taken;
  }
  const ls_sequence sequence = args.batch->sequences[index];
  const int end = lesser(first + per_group, sequence.rows * group);
  if (first >= end) return;

  const int wave_first = first + wave_id() / parts * 16, query = lesser(wave_first + lane_id() % 16, end - 1);
  const AttentionMask mask(op, sequence, query);
  RunningQuery running(args, head * args.capacity + sequence.first_row * group + query,
                       wave_id() % parts * LS_WAVE_DIMENSIONS);
  const int first_chunk = AttentionMask(op, sequence, first).start / LS_CHUNK_TOKENS;
  const int chunks = ceil_div(AttentionMask(op, sequence, end - 1).end, LS_CHUNK_TOKENS);
  int chunk = first_chunk + (split + args.splits - first_chunk % args.splits) % args.splits;
  const SlicePlace place = StagedChunk::own_place(op.cache, head);
  const BlockTable blocks(op.cache, *args.batch, sequence);
  CachedSlice next{};
  if (chunk < chunks) place.read(blocks.physical(chunk), next);
  LS_ROLLED for (; chunk < chunks; chunk += args.splits) {
    next.arrive();
    staged.put(op.cache, place.type(), next);
    if (chunk + args.splits < chunks) place.read(blocks.physical(chunk + args.splits), next);
    lds_barrier();
    if (wave_first < end) running.take(staged, chunk * LS_CHUNK_TOKENS, mask);
    lds_barrier();
  }
  running.store(split, wave_first + lane_id() % 16 < end);
}

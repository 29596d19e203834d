// Flash attention over the paged KV cache, split along the context. With GQA, a sequence's queries of every row and
// head that share a KV head are the columns of a WMMA, so a chunk of the cache is read once for up to 128 of them.
//
// Each tile of 16 queries has two waves, which form a pipeline. The scorer holds the queries, and turns a chunk's keys
// into softmax weights. The gatherer holds the sums, and adds that chunk's weighted values a step later. So nothing is
// computed twice, and no wave needs registers for both. Scorers also stage the keys in LDS, and gatherers the values.
//
// A wide head takes two steps a chunk, one for each part. Its tiles are half as many, and have a gatherer for each
// part.
#pragma once
#include "heads.h"

constexpr int kRoleWaves = LS_ATTEND_QUERIES / 16;  // scorers, and as many gatherers
static_assert(32 * kRoleWaves == LS_HEAD_PART, "a wave stages one slice of a chunk");

// The chunks of one split. Chunk c belongs to split c / stripe % splits, whatever the rows and the context, which fixes
// the order of each query's sums. The host chooses both numbers by the kind of pass, and never by its size.
struct SplitChunks {
  int first, end, stripe, others;

  LS_DEVICE SplitChunks(const attend_arguments& args, u32 split, u32 first_position, u32 end_position)
      : end(ceil_div(end_position, LS_CHUNK_TOKENS)), stripe(args.stripe), others((args.splits - 1) * stripe) {
    const u32 lowest = first_position / LS_CHUNK_TOKENS, round = others + stripe;
    const u32 start = lowest - lowest % round + split * stripe;
    first = start + stripe <= lowest ? start + round : greater(start, lowest);
  }

  LS_DEVICE int after(int chunk) const { return chunk + 1 + ((chunk + 1) & (stripe - 1) ? 0 : others); }
};

// What a scorer hands to its gatherer, lane to lane.
struct alignas(16) Handover {
  Words4 weights[2][32];  // of a chunk's two runs of 16 positions
  float shrinks[32];      // the factor that the sums take before that chunk
  float totals[32];       // of all the weights, after the last chunk
};

// Calls use(load(i), i) for a chunk's fragments, of which each 64 dimensions have eight. Loads run ahead of uses, as
// far as `loaded` has room. It is a recursion because the safe build would not unroll so long a loop.
template <int First = 0, int Room, class Load, class Use>
LS_DEVICE void for_each_fragment(int padded, Words4 (&loaded)[Room], Load load, Use use) {
  constexpr int kFragments = LS_HEAD_PART / 8, kAhead = Room - 1;
  if constexpr (First == 0) {
    LS_UNROLL for (int i = 0; i < kAhead; i++) loaded[i] = load(i);
  }
  LS_UNROLL for (int i = First; i < First + 8; i++) {
    keep_order();
    if (i + kAhead < kFragments) loaded[(i + kAhead) % Room] = load(i + kAhead);
    use(loaded[i % Room], i);
  }
  if constexpr (First + 8 < kFragments) {
    if (8 * (First + 8) < padded) for_each_fragment<First + 8>(padded, loaded, load, use);
  }
}

// The online softmax of a tile's queries. Two lanes share a query, and take alternate runs of eight positions.
template <int Parts>
class Scorer {
 public:
  static constexpr int kParts = Parts;
  static constexpr bool kKeys = true;
  static constexpr int kStagedWords = LS_HEAD_PART / 8 * LS_CHUNK_TOKENS;  // [8 dimensions][position]

  LS_DEVICE Scorer(Words4* keys, Handover& handover, const Attended& mask, int padded)
      : keys_(keys), handover_(handover), mask_(mask), padded_(padded) {}

  // Steps past the end of a small head repeat its last, and are not used.
  LS_DEVICE void load_query(const u32* halves) {
    const Words4* own = reinterpret_cast<const Words4*>(halves) + lane_id() / 16;
    LS_UNROLL for (int step = 0; step < kSteps; step++) {
      query_[step] = (own + 8 * lesser(step / 4, padded_ / 64 - 1))[step % 4 * 2];
    }
    keep_order();
    // Wait for them here: in the loop, the wait would also cover the next chunk's prefetch.
    LS_UNROLL for (int step = 0; step < kSteps; step++) query_[step] = here(query_[step]);
  }

  template <class Format>
  LS_DEVICE void stage(int slice, const CachedSlice& stored) const {
    LS_MARK("keys", Format::kId);
    Words4 halves[4];
    expand_keys<Format>(stored, halves);
    LS_UNROLL for (int i = 0; i < 4; i++) keys_[(4 * slice + i) * LS_CHUNK_TOKENS + lane_id()] = halves[i];
  }

  template <int Part>
  LS_DEVICE void take(int chunk) {
    const Words4* own = keys_ + lane_id() / 16 * LS_CHUNK_TOKENS + lane_id() % 16;
    Floats8 scores[2] = {Part ? partial_[0] : less_level_, Part ? partial_[1] : less_level_};
    Words4 loaded[8 / Parts];
    for_each_fragment(
        padded_, loaded, [&](int i) { return own[i / 2 * 2 * LS_CHUNK_TOKENS + i % 2 * 16]; },
        [&](const Words4& keys, int i) {
          if (i % 8 == 0) LS_MARK("score", 0);
          scores[i % 2] = inlined_wmma(keys, query_[Part * kSteps / Parts + i / 2], scores[i % 2]);
        });
    if constexpr (Part + 1 < Parts)
      partial_[0] = scores[0], partial_[1] = scores[1];
    else
      weigh(scores, chunk * LS_CHUNK_TOKENS + lane_id() / 16 * 8);
  }

  LS_DEVICE void hand_over() const {
    LS_MARK("weigh", 0);
    LS_UNROLL for (int i = 0; i < 2; i++) handover_.weights[i][lane_id()] = weights_[i];
    handover_.shrinks[lane_id()] = shrink_;
  }

  LS_DEVICE void finish(float* level_and_total, bool live) const {
    const float total = total_ + lane_xor<16>(total_);
    handover_.totals[lane_id()] = total;
    if (live && lane_id() < 16)
      level_and_total[0] = total == 0 ? kNoLevel : -less_level_[0], level_and_total[1] = total;
  }

 private:
  static constexpr int kSteps = Parts * LS_HEAD_PART / 16;
  // A weight is 2^(score - level). The largest is between these powers of two, which keeps small ones within f16, and
  // lets most new peaks pass without rescaling the sums. The level is whole, so rescaling is exact.
  static constexpr float kBoost = 10, kMostBoost = 15;

  LS_DEVICE void weigh(Floats8 (&scores)[2], int first_position) {
    if (first_position < mask_.start || first_position + 24 > mask_.end) {
      LS_MARK("rare", 0);  // only at the ends of what a query sees
      LS_UNROLL for (int i = 0; i < 16; i++) {
        const int position = first_position + i / 8 * 16 + i % 8;
        if (u32(position - mask_.start) >= u32(mask_.end - mask_.start)) scores[i / 8][i % 8] = minus_infinity();
      }
    }
    LS_MARK("weigh", 0);
    float peak = ceiling_;
    LS_UNROLL for (int i = 0; i < 16; i++) peak = maximum(peak, scores[i / 8][i % 8]);
    shrink_ = 1;
    if (ballot(peak > ceiling_)) {
      LS_MARK("rare", 0);
      peak = maximum(peak, lane_xor<16>(peak));
      const bool moves = peak > ceiling_;  // else nothing changes, so other queries have no part in this one's bits
      const float rise = moves ? round_even(peak) - kBoost : 0;
      if (ceiling_ != kNoLevel) shrink_ = fast_exp2(-rise);
      if (moves) ceiling_ = kMostBoost;
      total_ *= shrink_;
      LS_UNROLL for (int i = 0; i < 16; i++) scores[i / 8][i % 8] -= rise;
      LS_UNROLL for (int i = 0; i < 8; i++) less_level_[i] -= rise;
    }
    LS_MARK("weigh", 0);
    float sums[2];
    LS_UNROLL for (int i = 0; i < 16; i += 2) {
      const float even = fast_exp2(scores[i / 8][i % 8]), odd = fast_exp2(scores[i / 8][i % 8 + 1]);
      sums[0] = i ? sums[0] + even : even, sums[1] = i ? sums[1] + odd : odd;
      weights_[i / 8][i % 8 / 2] = pack_halves(even, odd);
    }
    total_ += sums[0] + sums[1];
  }

  Words4* const keys_;
  Handover& handover_;
  const Attended mask_;
  const int padded_;
  Words4 query_[kSteps], weights_[2] = {};
  Floats8 partial_[2] = {};   // the scores after the first part of a wide head
  Floats8 less_level_ = {};   // the scores start from minus the level, which saves subtracting it
  float ceiling_ = kNoLevel;  // of a score less the level. Until there is a level, every score passes it
  float total_ = 0, shrink_ = 1;
};

// The weighted sums of values for a tile's queries. Two lanes share a query, and take alternate runs of 8 dimensions.
template <int Parts>
class Gatherer {
 public:
  static constexpr int kParts = Parts;
  static constexpr bool kKeys = false;
  static constexpr int kStride = LS_HEAD_PART + 2;                    // which avoids bank conflicts in staging
  static constexpr int kStagedWords = LS_CHUNK_TOKENS / 8 * kStride;  // [8 positions][dimension]

  LS_DEVICE Gatherer(Words4* values, const Handover& handover, int padded, int part)
      : values_(values), handover_(handover), padded_(padded), part_(part) {}

  template <class Format>
  LS_DEVICE void stage(int slice, const CachedSlice& stored) const {
    LS_MARK("values", Format::kId);
    Words4 halves[4];
    expand_values<Format>(stored, halves);
    const int lane = lane_id();
    u32* own = reinterpret_cast<u32*>(values_ + lane / 8 * kStride + 32 * slice + lane % 2) + lane / 2 % 4;
    LS_UNROLL for (int i = 0; i < 16; i++) own[8 * i] = halves[i / 4][i % 4];
  }

  template <int Part>
  LS_DEVICE void take(int) {
    if (Part != part_) return;
    LS_MARK("weights", 0);
    const float shrink = handover_.shrinks[lane_id()];
    const Words4 weights[2] = {handover_.weights[0][lane_id()], handover_.weights[1][lane_id()]};
    const Words4* own = values_ + lane_id() / 16 * kStride + lane_id() % 16;
    const auto tile_of = [](int i) { return i / 8 * 4 + i % 4; };
    Words4 loaded[4];
    for_each_fragment(
        padded_, loaded, [&](int i) { return own[i / 4 % 2 * 2 * kStride + 16 * tile_of(i)]; },
        [&](const Words4& values, int i) {
          if (i == 0 && shrink != 1) {  // here, so that one wait serves this and the first fragments
            LS_MARK("rare", 0);
            LS_UNROLL for (int j = 0; j < 8 * kTiles; j++) sums_[j / 8][j % 8] *= shrink;
          }
          if (i % 8 == 0) LS_MARK("gather", 0);
          sums_[tile_of(i)] = inlined_wmma(values, weights[i / 4 % 2], sums_[tile_of(i)]);
        });
  }

  LS_DEVICE void hand_over() const {}

  // As a mean of cached values, the result fits f16.
  LS_DEVICE void store(Words4* means, int size) const {
    const float total = handover_.totals[lane_id()], share = reciprocal(total);
    if (total == 0) return;
    LS_UNROLL for (int tile = 0; tile < kTiles; tile++) {
      Words4 mean;
      LS_UNROLL for (int i = 0; i < 4; i++) mean[i] =
          pack_halves(sums_[tile][2 * i] * share, sums_[tile][2 * i + 1] * share);
      if (16 * tile < size) means[2 * (part_ * kTiles + tile) + lane_id() / 16] = mean;
    }
  }

 private:
  static constexpr int kTiles = LS_HEAD_PART / 16;

  Words4* const values_;
  const Handover& handover_;
  const int padded_, part_;
  Floats8 sums_[kTiles] = {};
};

// Scorers and gatherers meet here from different loops, twice in each step: once LDS is written, and once it is read.
LS_DEVICE void meet_all_waves() { lds_barrier(); }

// One wave's slice of the keys, or of the values, of a split's chunks. The next step's is always on its way.
template <bool Streaming, class Role, class Source>
class SliceStream {
 public:
  LS_DEVICE SliceStream(const ls_kv_layer& cache, const Source& blocks, const SplitChunks& chunks, int head)
      : blocks_(blocks),
        chunks_(chunks),
        slice_(wave_id() % kRoleWaves),
        stages_(32 * slice_ < padded_size(cache)),
        place_(cache, Role::kKeys, head, slice_) {
    place_.read<Streaming, Source>(blocks.physical(chunks.first), 0, next_);
  }

  // A wave whose tile has no queries only stages.
  LS_DEVICE void run(Role& role, bool has_queries) {
    int chunk = chunks_.first;
    LS_ROLLED do {
      const int following = chunks_.after(chunk);
      if constexpr (Role::kParts == 2) step<0>(role, has_queries, chunk, chunk);
      step<Role::kParts - 1>(role, has_queries, chunk, following);
      if (has_queries) role.hand_over();
      chunk = following;
    }
    while (chunk < chunks_.end);
  }

 private:
  // `following` is the next step's chunk.
  template <int Part>
  LS_DEVICE void step(Role& role, bool has_queries, int chunk, int following) {
    u32 physical = blocks_.physical(lesser(following, chunks_.end - 1));
    next_.arrive();
    if (stages_)
      CacheFormats::with(place_.type(), [&]<class Format>(Format) { role.template stage<Format>(slice_, next_); });
    // On every path, or a later wait for this load would cover the prefetch too.
    if constexpr (Source::kByLane) physical = here(physical);
    if (following < chunks_.end) place_.read<Streaming, Source>(physical, (Part + 1) % Role::kParts, next_);
    meet_all_waves();
    if (has_queries) role.template take<Part>(chunk);
    meet_all_waves();
  }

  const Source& blocks_;
  const SplitChunks& chunks_;
  const int slice_;
  const bool stages_;
  const SlicePlace place_;
  CachedSlice next_{};
};

// A workgroup takes a sequence's queries [first, end), of the KV head and the split that the grid's y gives.
// range_of(query) is the positions that one attends to, among those of `blocks`.
template <bool Streaming, int Parts, class Source, class RangeOf>
LS_DEVICE void attend_to_split(const attend_arguments& args, const ls_sequence& sequence, int first, int end,
                               const Source& blocks, RangeOf range_of) {
  constexpr int kTiles = kRoleWaves / Parts;
  LS_SHARED Words4 keys[Scorer<Parts>::kStagedWords];
  LS_SHARED Words4 values[Gatherer<Parts>::kStagedWords];
  LS_SHARED Handover handovers[kRoleWaves];
  const ls_attend& op = args.op;
  const u32 head = u32(group_y()) % op.cache.heads, split = u32(group_y()) / op.cache.heads;
  const int group = op.heads / op.cache.heads, size = op.cache.head_size, padded = padded_size(op.cache);

  // Gatherers take the tiles backwards, which spreads a few tiles' waves evenly over the four SIMDs.
  const bool scores = wave_id() < kRoleWaves;
  const u32 backwards = 2 * kRoleWaves - 1 - wave_id();
  const int tile = scores ? wave_id() : Parts == 1 ? backwards : backwards % kTiles, tile_first = first + 16 * tile;
  const u32 first_index = head * args.capacity + sequence.first_row * group;
  const auto own_query = [&] { return tile_first + fresh_lane() % 16; };
  const auto own_result = [&] { return u64(first_index + own_query()) * args.splits + split; };
  const auto lag_by_a_chunk = [] { LS_UNROLL for (int i = 0; i < 2 * Parts; i++) meet_all_waves(); };
  const SplitChunks chunks(args, split, range_of(first).start, range_of(end - 1).end);
  if (chunks.first >= chunks.end) {
    if (scores && own_query() < end) args.weights[2 * own_result() + lane_id() / 16] = lane_id() < 16 ? kNoLevel : 0;
  } else if (scores) {
    SliceStream<Streaming, Scorer<Parts>, Source> stream(op.cache, blocks, chunks, head);
    const int query = lesser(own_query(), end - 1);
    Scorer<Parts> scorer(keys, handovers[tile], range_of(query), padded);
    scorer.load_query(args.queries + u64(first_index + query) * (padded / 2));
    stream.run(scorer, tile_first < end);
    scorer.finish(args.weights + 2 * own_result(), own_query() < end);
    lag_by_a_chunk();
  } else {
    SliceStream<Streaming, Gatherer<Parts>, Source> stream(op.cache, blocks, chunks, head);
    Gatherer<Parts> gatherer(values, handovers[tile], padded, Parts == 1 ? 0 : backwards / kTiles);
    lag_by_a_chunk();
    stream.run(gatherer, tile_first < end);
    if (own_query() < end) gatherer.store(reinterpret_cast<Words4*>(args.means) + own_result() * (size / 8), size);
  }
}

// Grid: blocks of queries that are to run together, the KV heads of each split, further such sets of blocks. So the
// splits that a short context does not reach come last, and delay none that has work.
template <bool Streaming, int Parts>
LS_DEVICE void attend_densely(const attend_arguments& args) {
  constexpr int kQueries = LS_ATTEND_QUERIES / Parts;
  const ls_attend& op = args.op;
  const int group = op.heads / op.cache.heads;
  // Each sequence takes whole workgroups, in order. `first` and `end` count its own queries.
  int index = 0, first = (group_z() * groups_x() + group_x()) * kQueries;
  LS_ROLLED for (; index + 1 < args.batch->sequence_count; index++) {
    const int taken = ceil_div(args.batch->sequences[index].rows * group, kQueries) * kQueries;
    if (first < taken) break;
    first -= taken;
  }
  const ls_sequence sequence = args.batch->sequences[index];
  const int end = lesser(first + kQueries, sequence.rows * group);
  if (first >= end) return;
  attend_to_split<Streaming, Parts>(args, sequence, first, end, BlockTable(op.cache, *args.batch, sequence),
                                    [&](int query) { return attended_range(op, sequence, query / group); });
}

LS_KERNEL(4 * LS_ATTEND_QUERIES) LS_ROOM_FOR(8) void attend(const attend_arguments args) {
  attend_densely<false, 1>(args);
}

// With non-temporal loads, for a pass that reads each part of the KV cache once.
LS_KERNEL(4 * LS_ATTEND_QUERIES) LS_ROOM_FOR(8) void attend_streaming(const attend_streaming_arguments args) {
  attend_densely<true, 1>(args);
}

// For heads of two parts. A scorer holds a whole query, so it needs more registers.
LS_KERNEL(4 * LS_ATTEND_QUERIES) LS_ROOM_FOR(4) void attend_wide(const attend_wide_arguments args) {
  attend_densely<false, 2>(args);
}

// Grid: rows, the KV heads of each split, blocks of a row's queries. Each row has positions of its own.
LS_KERNEL(4 * LS_ATTEND_QUERIES) LS_ROOM_FOR(8) void attend_sparse(const attend_sparse_arguments args) {
  const ls_attend& op = args.op;
  const int row = group_x(), group = op.heads / op.cache.heads;
  if (row >= args.batch->rows) return;
  const ls_sequence sequence = sequence_of(*args.batch, row);
  const int positions = selected_positions(op.selection, position_of(sequence, row));
  const int row_first = (row - sequence.first_row) * group, first = row_first + group_z() * LS_ATTEND_QUERIES;
  attend_to_split<false, 1>(args, sequence, first, lesser(first + LS_ATTEND_QUERIES, row_first + group),
                            SelectedBlocks(op.selection, row, positions), [&](int) { return Attended{0, positions}; });
}

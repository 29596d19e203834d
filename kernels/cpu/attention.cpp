// RoPE, KV cache writes, and attention over the paged KV cache.
#include <numbers>
#include <utility>

#include "heads.h"
#include "kv_cache.h"

namespace {

constexpr float kLog2E = std::numbers::log2e_v<float>;

// Queries that share one read of a chunk of the KV cache.
constexpr int kBlockQueries = 16 * kGemmRows;

// The orthonormal Hadamard transform of each `run` consecutive values, which is its own inverse. 1 changes nothing.
void hadamard(float* x, int size, int run) {
  if (run == 1) return;
  for (int half = 1; half < run; half *= 2) {
    for (int first = 0; first < size; first += 2 * half) {
      for (int i = first; i < first + half; i++) {
        const float a = x[i], b = x[i + half];
        x[i] = a + b;
        x[i + half] = a - b;
      }
    }
  }
  const float scale = 1 / std::sqrt(float(run));
  for (int i = 0; i < size; i++) x[i] *= scale;
}

// Some queries of one KV head, taken through the KV cache a chunk at a time with an online softmax. Chunks start at
// fixed positions, and a query never touches a masked position, so its neighbours do not affect its bits.
class QueryBlock {
 public:
  // GQA: query i of a KV head is head i % group of the sequence's row i / group.
  QueryBlock(const ls_attend& op, const ls_batch& batch, const ls_sequence& sequence, int kv_head, int first, int count)
      : op_(op),
        blocks_(block_table(batch, sequence)),
        slot_(sequence.slot),
        kv_head_(kv_head),
        count_(count),
        size_(op.cache.head_size) {
    const int group = op.heads / op.cache.heads;
    const float base_scale = op.gain * kLog2E / std::sqrt(float(size_));  // scores are powers of 2
    for (int i = 0; i < count; i++) {
      const int row = sequence.first_row + (first + i) / group, head = kv_head * group + (first + i) % group;
      const float periods = float(row_at(batch, row).rope_position / op.temperature_length);
      const float scale =
          op.temperature_scale ? base_scale * (1 + op.temperature_scale * std::log1p(periods)) : base_scale;
      float* query = queries_ + i * size_;
      const float* x = op.x + size_t(row) * op.width + head * size_ * (op.gated ? 2 : 1);
      prepare_head(x, size_, op.norm, op.rope, row, query);
      hadamard(query, size_, op.cache.key_rotation);
      for (int j = 0; j < size_; j++) query[j] *= scale;
      const auto [start, end] = attended_range(op, sequence, row - sequence.first_row);
      states_[i] = {start, end, x + size_, op.out + (size_t(row) * op.heads + head) * size_};
      if (op.sinks) states_[i].peak = op.sinks[head] * kLog2E, states_[i].total[0] = 1;
    }
    std::fill_n(sums_, count * size_, 0.0f);
  }

  void attend() {
    const int first_chunk = states_[0].start / kChunkTokens * kChunkTokens;
    const int end = states_[count_ - 1].end;
    for (int chunk = first_chunk; chunk < end; chunk += kChunkTokens) {
      // After its last chunk a thread mostly goes on to the next head.
      const bool last = chunk + kChunkTokens >= end;
      const int next_head = last ? (kv_head_ + 1) % op_.cache.heads : kv_head_;
      const int next_slot = cache_slot(last ? first_chunk : chunk + kChunkTokens);
      score(cache_slot(chunk),
            upcoming_chunk<Side::kValues>(op_.cache, kv_head_, cache_slot(chunk), std::min(kChunkTokens, end - chunk)));
      // In two loops, so that one query's exponentials need not wait for its maximum.
      for (int i = 0; i < count_; i++)
        if (visible(i, chunk).count() > 0) raise_peak(i, visible(i, chunk));
      for (int i = 0; i < count_; i++)
        if (visible(i, chunk).count() > 0) weigh(i);
      add_values(chunk, upcoming_chunk<Side::kKeys>(op_.cache, next_head, next_slot, kChunkTokens));
    }
    for (int i = 0; i < count_; i++) finish(states_[i], sums_ + i * size_);
  }

  // For queries of one row. A chunk is scored whole if any of its blocks is listed, and the others are masked.
  void attend_to_blocks(const float* blocks, int positions) {
    const int block_size = op_.selection.block_size;
    const auto slot_of = [&](int entry) { return int(blocks[entry]) * block_size; };
    for (int entry = 0; entry * block_size < positions;) {
      const int chunk = slot_of(entry) / kChunkTokens * kChunkTokens;
      Slots slots{slot_of(entry) - chunk, slot_of(entry) - chunk};
      score(chunk, {});
      for (; entry * block_size < positions && slot_of(entry) / kChunkTokens * kChunkTokens == chunk; entry++) {
        const int start = slot_of(entry) - chunk;
        for (int i = 0; i < count_; i++) std::fill(scores_[i] + slots.end, scores_[i] + start, -INFINITY);
        slots.end = start + std::min(block_size, positions - entry * block_size);
      }
      for (int i = 0; i < count_; i++) raise_peak(i, slots), weigh(i);
      read_cached<Side::kValues>(op_.cache, kv_head_, chunk, [&]<class Format>(Format, auto values) {
        float_gemm<Format>({scores_[0] + slots.start, kChunkTokens}, values.from(slots.start, 0),
                           {sums_, size_t(size_)}, count_, size_, slots.count(), {});
      });
    }
    for (int i = 0; i < count_; i++) finish(states_[i], sums_ + i * size_);
  }

 private:
  struct State {
    int start, end;  // of the positions seen; neither is less than that of the query before
    const float* gates;
    float* out;
    float peak = -INFINITY;
    Floats total{};
  };

  struct Slots {
    int start, end;

    int count() const { return end - start; }
    Slots within(Slots bounds) const { return {std::max(start, bounds.start), std::min(end, bounds.end)}; }
    bool operator==(const Slots&) const = default;
  };

  int cache_slot(int position) const {
    const int block = position / LS_PAGE_TOKENS;
    const int page = op_.cache.paged ? blocks_[block] : ring_page(op_.cache, slot_, block);
    return page * LS_PAGE_TOKENS + position % LS_PAGE_TOKENS;
  }

  Slots visible(int query, int chunk) const {
    return {std::max(0, states_[query].start - chunk), std::min(kChunkTokens, states_[query].end - chunk)};
  }

  void finish(const State& state, const float* sums) const {
    const float scale = 1 / sum_lanes(state.total);
    for (int j = 0; j < size_; j++) state.out[j] = sums[j] * scale;
    hadamard(state.out, size_, op_.cache.value_rotation);
    if (op_.gated)
      for (int j = 0; j < size_; j += kLanes)
        store(state.out + j, load<Floats>(state.out + j) * sigmoid(load<Floats>(state.gates + j)));
  }

  void score(int first_slot, Upcoming upcoming) {
    read_cached<Side::kKeys>(op_.cache, kv_head_, first_slot, [&]<class Format>(Format, auto keys) {
      float_gemm<Format, false>({queries_, size_t(size_)}, keys, {scores_[0], kChunkTokens}, count_, kChunkTokens,
                                size_, upcoming);
    });
  }

  // The online softmax: masks a query's scores, and rescales its sums if the maximum has risen.
  void raise_peak(int query, Slots slots) {
    State& state = states_[query];
    float* scores = scores_[query];
    if (slots.count() < kChunkTokens) {
      std::fill(scores, scores + slots.start, -INFINITY);
      std::fill(scores + slots.end, scores + kChunkTokens, -INFINITY);
    }
    Floats peaks = splat(state.peak);
    for (int i = 0; i < kChunkTokens; i += kLanes) peaks = max(peaks, load<Floats>(scores + i));
    if (const float peak = max_lanes(peaks); peak > state.peak) {
      const Floats shrink = softmax_weight(splat(state.peak - peak));
      for (float* sum = sums_ + query * size_; sum < sums_ + (query + 1) * size_; sum += kLanes)
        store(sum, load<Floats>(sum) * shrink);
      state.total *= shrink;
      state.peak = peak;
    }
  }

  // Scores become weights.
  void weigh(int query) {
    State& state = states_[query];
    float* scores = scores_[query];
    const Floats peak = splat(state.peak);
    Floats total = state.total;
    LS_UNROLL for (int i = 0; i < kChunkTokens; i += kLanes) {
      const Floats weights = softmax_weight(load<Floats>(scores + i) - peak);
      store(scores + i, weights);
      total += weights;
    }
    state.total = total;
  }

  // The slots that all queries see are taken together. Each query's others come before and after, in their order.
  void add_values(int chunk, Upcoming upcoming) {
    read_cached<Side::kValues>(op_.cache, kv_head_, cache_slot(chunk), [&]<class Format>(Format, auto values) {
      const auto add_within = [&](Slots bounds, Upcoming upcoming) {
        if (bounds.count() <= 0) return;
        const auto part = [&](int query) { return visible(query, chunk).within(bounds); };
        for (int first = 0, last; first < count_; first = last) {
          const Slots slots = part(first);
          for (last = first + 1; last < count_ && part(last) == slots;) last++;
          if (slots.count() > 0)
            float_gemm<Format>({scores_[first] + slots.start, kChunkTokens}, values.from(slots.start, 0),
                               {sums_ + first * size_, size_t(size_)}, last - first, size_, slots.count(),
                               std::exchange(upcoming, {}));
        }
      };
      const Slots first = visible(0, chunk), last = visible(count_ - 1, chunk);
      const Slots shared{last.start, std::max(last.start, first.end)};
      add_within({first.start, shared.start}, {});
      add_within(shared, upcoming);
      add_within({shared.end, last.end}, {});
    });
  }

  const ls_attend& op_;
  const int32_t* const blocks_;
  const int slot_, kv_head_, count_, size_;
  State states_[kBlockQueries];
  alignas(64) float queries_[kBlockQueries * LS_MAX_HEAD_SIZE];
  alignas(64) float sums_[kBlockQueries * LS_MAX_HEAD_SIZE];
  alignas(64) float scores_[kBlockQueries][kChunkTokens];
};

void attend_sparsely(const ls_attend& op, const Pass& pass) {
  const int group = op.heads / op.cache.heads, blocks = ceil_div(group, kBlockQueries);
  pass.pool.for_each(op.cache.heads * blocks * pass.rows, [&](int task) {
    const int row = task % pass.rows, first = task / pass.rows % blocks * kBlockQueries;
    const ls_sequence& sequence = sequence_of(pass.batch, row);
    QueryBlock(op, pass.batch, sequence, task / pass.rows / blocks, (row - sequence.first_row) * group + first,
               std::min(kBlockQueries, group - first))
        .attend_to_blocks(op.selection.blocks + size_t(row) * (op.selection.budget + 1),
                          selected_positions(op.selection, position_of(sequence, row)));
  });
}

}  // namespace

void run(const ls_rope_angles& op, const Pass& pass) {
  pass.pool.for_each(pass.rows, [&](int row) {
    float* out = op.out + size_t(row) * 2 * op.pairs;
    for (int pair = 0; pair < op.pairs; pair++) {
      const double angle = double(rope_position_of(op, row_at(pass.batch, row), pair)) * op.frequencies[pair];
      out[pair] = float(op.magnitude * std::cos(angle));
      out[op.pairs + pair] = float(op.magnitude * std::sin(angle));
    }
  });
}

void run(const ls_write_kv& op, const Pass& pass) {
  const int heads = op.cache.heads, size = op.cache.head_size;
  pass.pool.for_each(heads, [&](int head) {
    for (int row = 0; row < pass.rows; row++) {
      const int cache_slot = cache_slot_of(op.cache, pass.batch, row);
      const float* x = op.x + size_t(row + 1) * op.width - (heads - head) * size;
      float key[LS_MAX_HEAD_SIZE], value[LS_MAX_HEAD_SIZE];
      prepare_head(op.keys_as_values ? x : x - heads * size, size, op.norm, op.rope, row, key);
      rms_norm(x, size, op.value_norm, value);
      hadamard(key, size, op.cache.key_rotation);
      hadamard(value, size, op.cache.value_rotation);
      write_cached<Side::kKeys>(op.cache, head, cache_slot, key);
      write_cached<Side::kValues>(op.cache, head, cache_slot, value);
    }
  });
}

// One loop for all the sequences, so that the threads wait for each other once.
void run(const ls_attend& op, const Pass& pass) {
  if (op.selection.blocks) return attend_sparsely(op, pass);
  struct Split {
    int queries, block_size, blocks;  // of one KV head
  };
  Split splits[LS_MAX_SEQUENCES];
  const std::span sequences = pass.sequences();
  const int heads = op.cache.heads;
  int tasks = 0;
  for (size_t i = 0; i < sequences.size(); i++) {
    const int queries = sequences[i].rows * (op.heads / heads);
    const int wanted = std::max(ceil_div(queries, kBlockQueries), ceil_div(pass.pool.threads(), heads));
    int block_size = std::max(1, ceil_div(queries, wanted));
    if (block_size > kGemmRows) block_size = ceil_div(block_size, kGemmRows) * kGemmRows;
    splits[i] = {queries, block_size, ceil_div(queries, block_size)};
    tasks += heads * splits[i].blocks;
  }
  pass.pool.for_each(tasks, [&](int task) {
    int i = 0;
    for (; task >= heads * splits[i].blocks; i++) task -= heads * splits[i].blocks;
    const auto [queries, block_size, blocks] = splits[i];
    const int first = task % blocks * block_size;
    QueryBlock(op, pass.batch, sequences[i], task / blocks, first, std::min(block_size, queries - first)).attend();
  });
}

// The indexer of sparse attention: a pooled key for each block of positions, and each row's best blocks.
#pragma once
#include "heads.h"

// The angles with which a row ends.
LS_DEVICE ls_rope rope_in(const float* row, int width, const ls_index_layer& index) {
  return {row + width - 2 * index.pairs, index.pairs, false};
}

// Grid: rows.
LS_KERNEL(32) void write_index(const write_index_arguments args) {
  LS_SHARED float lds[LS_HEAD_PART];
  const ls_write_index& op = args.op;
  const ls_index_layer& index = op.index;
  const int row = group_x();
  if (row >= args.batch->rows) return;
  const ls_sequence& sequence = sequence_of(*args.batch, row);
  if ((position_of(sequence, row) + 1) & (index.block_size - 1)) return;
  const auto row_before = [&](int lag) { return earlier_row(op.x, index.recent, sequence, row, lag); };
  Head<1> key{};
  LS_ROLLED for (int lag = index.block_size - 1; lag >= 0; lag--) {
    const Floats8 raw = read_head(row_before(lag) + index.heads * index.size, index.size);
    LS_UNROLL for (int i = 0; i < 8; i++) key.parts[0][i] =
        multiply_add(raw[i], reciprocal(float(index.block_size)), key.parts[0][i]);
  }
  norm_and_rotate(key, index.size, op.norm, rope_in(row_before(index.block_size - 1), op.width, index), 0, lds);
  if (8 * lane_id() >= index.size) return;
  float* const stored = index_key(index, row_at(*args.batch, row).cache_slot);
  LS_UNROLL for (int i = 0; i < 8; i++) stored[(8 * lane_id() + i) * (LS_PAGE_TOKENS / u32(index.block_size))] =
      key.parts[0][i];
}

// The whole blocks up to a row.
LS_DEVICE int blocks_up_to(const ls_sequence& sequence, int row, const ls_index_layer& index) {
  return u32(position_of(sequence, row) + 1) / u32(index.block_size);
}

// One block's scores for the rows whose queries are in LDS, which share each load of its key. A NaN scores 0.
LS_DEVICE void score_block(const ls_index_layer& index, const float* key, const float* queries,
                           float (&totals)[LS_SCORE_ROWS]) {
  const u32 stride = LS_PAGE_TOKENS / u32(index.block_size);
  LS_ROLLED for (int head = 0; head < index.heads; head++) {
    float sums[LS_SCORE_ROWS] = {};
    LS_ROLLED for (int first = 0; first < index.size; first += 16) {
      float loaded[16];
      LS_UNROLL for (int i = 0; i < 16; i++) loaded[i] = key[(first + i) * stride];
      keep_order();
      LS_UNROLL for (int i = 0; i < 4 * LS_SCORE_ROWS; i++) {
        const int row = i % LS_SCORE_ROWS, at = i / LS_SCORE_ROWS * 4;
        const Floats4 four =
            *reinterpret_cast<const Floats4*>(queries + row * LS_MAX_INDEX_QUERY + head * index.size + first + at);
        LS_UNROLL for (int j = 0; j < 4; j++) sums[row] = multiply_add(four[j], loaded[at + j], sums[row]);
      }
    }
    LS_UNROLL for (int row = 0; row < LS_SCORE_ROWS; row++) totals[row] += sums[row] > 0 ? sums[row] : 0;
  }
}

// Grid: workgroups that share the blocks, a thread to each; tiles of rows. A wave prepares one row's queries.
LS_KERNEL(LS_SCORE_THREADS) void score_blocks(const score_blocks_arguments args) {
  static_assert(LS_SCORE_THREADS == 32 * LS_SCORE_ROWS);
  LS_SHARED float queries[int{LS_SCORE_ROWS} * LS_MAX_INDEX_QUERY];
  LS_SHARED float lds[int{LS_SCORE_ROWS} * LS_HEAD_PART];
  const ls_select_blocks& op = args.op;
  const ls_index_layer& index = op.index;
  const int tile = args.first_row + group_y() * LS_SCORE_ROWS, end = lesser(tile + LS_SCORE_ROWS, args.batch->rows);
  bool prepared = false;
  // The rows of each sequence in the tile, in turn.
  LS_ROLLED for (int first = tile, last; first < end; first = last + 1) {
    const ls_sequence& sequence = sequence_of(*args.batch, first);
    last = lesser(last_row_of(sequence), end - 1);
    const int blocks = blocks_up_to(sequence, last, index);
    if (blocks <= op.budget || group_x() * LS_SCORE_THREADS >= blocks) continue;
    if (!prepared) {
      const float* x = op.x + u64(lesser(tile + wave_id(), end - 1)) * op.width;
      LS_ROLLED for (int at = 0; at < index.heads * index.size; at += index.size) {
        Head<1> query = Head<1>::read(x + at, index.size);
        norm_and_rotate(query, index.size, op.norm, rope_in(x, op.width, index), 0, lds + wave_id() * LS_HEAD_PART);
        float* const own = queries + wave_id() * LS_MAX_INDEX_QUERY + at + 8 * lane_id();
        if (8 * lane_id() < index.size) {
          LS_UNROLL for (int i = 0; i < 8; i++) own[i] = query.parts[0][i];
        }
        wave_barrier();
      }
      barrier();
      prepared = true;
    }
    const int step = groups_x() * LS_SCORE_THREADS;
    LS_ROLLED for (int block = group_x() * LS_SCORE_THREADS + thread_id(); block < blocks; block += step) {
      float totals[LS_SCORE_ROWS] = {};
      score_block(index, index_key(index, cache_slot_at(*args.batch, sequence, block * index.block_size)), queries,
                  totals);
      LS_UNROLL for (int i = 0; i < LS_SCORE_ROWS; i++) {
        const int row = here(tile) + i;
        if (first <= row && row <= last) args.scores[u64(row - args.first_row) * args.blocks + block] = totals[i];
      }
    }
  }
}

// The least score that is picked, and how many blocks with just that score are. No score is negative, so their bits
// are in their order.
struct Threshold {
  u32 least, ties;
};

// A radix select, a byte at a time from the top.
LS_DEVICE Threshold find_threshold(const u32* scores, int blocks, u32 budget) {
  LS_SHARED u32 counts[256];
  LS_SHARED Threshold found[1];
  Threshold known{0, budget};
  LS_ROLLED for (int shift = 24; shift >= 0; shift -= 8) {
    if (thread_id() < 256) counts[thread_id()] = 0;
    barrier();
    for_each_loaded(
        thread_id(), blocks, LS_SELECT_THREADS, [&](int block) { return scores[block]; },
        [&](u32 score, int) {
          if ((score ^ known.least) >> shift < 256) atomic_add(&counts[score >> shift & 255], 1u);
        });
    barrier();
    if (thread_id() < 256) {
      u32 above = 0;
      for (int digit = 0; digit < 256; digit++) above += digit > thread_id() ? counts[digit] : 0;
      if (above < known.ties && known.ties <= above + counts[thread_id()])
        found[0] = {known.least | u32(thread_id()) << shift, known.ties - above};
    }
    barrier();
    known = found[0];
  }
  return known;
}

// Grid: rows. Each wave takes a run of the blocks: it counts its picks, and then lists them after the earlier waves'.
LS_KERNEL(LS_SELECT_THREADS) void select_blocks(const select_blocks_arguments args) {
  constexpr int kWaves = LS_SELECT_THREADS / 32;
  LS_SHARED u32 counts[2 * kWaves];  // of each wave's blocks above the threshold, and then of those on it
  const ls_select_blocks& op = args.op;
  const int row = args.first_row + group_x(), block_size = op.index.block_size;
  if (row >= args.batch->rows) return;
  const ls_sequence& sequence = sequence_of(*args.batch, row);
  const int blocks = blocks_up_to(sequence, row, op.index), next = position_of(sequence, row) + 1;
  float* const out = op.out + u64(row) * (op.budget + 1);
  const auto name_of = [&](int block) {
    return block * block_size < next
               ? float(u32(cache_slot_at(*args.batch, sequence, block * block_size)) / u32(block_size))
               : 0;
  };
  if (blocks <= op.budget) {
    LS_ROLLED for (int block = thread_id(); block <= op.budget; block += LS_SELECT_THREADS) out[block] = name_of(block);
    return;
  }
  if (thread_id() == 0) out[op.budget] = name_of(blocks);

  const u32* scores = reinterpret_cast<const u32*>(args.scores) + u64(group_x()) * args.blocks;
  const Threshold threshold = find_threshold(scores, blocks, op.budget);
  const int run = ceil_div(blocks, LS_SELECT_THREADS) * 32, first = wave_id() * run, end = lesser(first + run, blocks);
  u32 above = 0, tied = 0;  // the blocks before this turn's
  const auto take_run = [&](auto use) {
    for_each_loaded(
        first, end, 32, [&](int start) { return scores[lesser(start + lane_id(), end - 1)]; },
        [&](u32 score, int start) {
          const bool inside = start + lane_id() < end;
          const u32 higher = ballot(inside && score > threshold.least),
                    equal = ballot(inside && score == threshold.least);
          use(start + lane_id(), higher, equal);
          above += count_bits(higher), tied += count_bits(equal);
        });
  };
  take_run([](int, u32, u32) {});
  if (lane_id() == 0) counts[wave_id()] = above, counts[kWaves + wave_id()] = tied;
  barrier();
  const auto before_wave = [&](const u32* of_waves) {
    return fold(lane_id() < wave_id() ? of_waves[lane_id()] : 0, [](u32 a, u32 b) { return a + b; });
  };
  above = before_wave(counts), tied = before_wave(counts + kWaves);
  take_run([&](int block, u32 higher, u32 equal) {
    const u32 own = 1u << lane_id(), ties = tied + count_bits(equal & (own - 1));
    if (higher & own || (equal & own && ties < threshold.ties))
      out[above + count_bits(higher & (own - 1)) + lesser(ties, threshold.ties)] = name_of(block);
  });
}

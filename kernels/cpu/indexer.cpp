// The indexer of sparse attention: a pooled key for each block of positions, and each row's best blocks.
#include <functional>

#include "heads.h"

namespace {

constexpr int kRowsAtOnce = 32;  // whose scores are in the workspace

// The angles with which a row ends.
ls_rope rope_in(const float* row, int width, const ls_index_layer& index) {
  return {row + width - 2 * index.pairs, index.pairs, false};
}

size_t most_blocks(const ls_select_blocks& op) { return size_t(op.pages) * LS_PAGE_TOKENS / op.index.block_size; }

// A page at a time, past the last block if need be. A NaN scores 0.
void score_blocks(const ls_select_blocks& op, const ls_batch& batch, int row, int blocks, float* scores) {
  const ls_index_layer& index = op.index;
  const int page_blocks = LS_PAGE_TOKENS / index.block_size;
  const float* x = op.x + size_t(row) * op.width;
  float queries[LS_MAX_INDEX_QUERY];
  for (int at = 0; at < index.heads * index.size; at += index.size)
    prepare_head(x + at, index.size, op.norm, rope_in(x, op.width, index), 0, queries + at);
  for (int first = 0; first < blocks; first += page_blocks) {
    const float* keys = index_key(index, cache_slot_at(batch, sequence_of(batch, row), first * index.block_size));
    for (int i = 0; i < page_blocks; i += kLanes) {
      Floats total{};
      for (const float* query = queries; query < queries + index.heads * index.size; query += index.size) {
        Floats sums{};
        for (int j = 0; j < index.size; j++)
          sums = multiply_add(splat(query[j]), load_some(keys + j * page_blocks + i, page_blocks - i), sums);
        total += sums > 0 ? sums : Floats{};
      }
      store_some(scores + first + i, page_blocks - i, total);
    }
  }
}

// `scores` has room for two floats a block.
void select_blocks(const ls_select_blocks& op, const ls_batch& batch, int row, float* scores) {
  const ls_sequence& sequence = sequence_of(batch, row);
  const int block_size = op.index.block_size, next = position_of(sequence, row) + 1, whole = next / block_size;
  float* out = op.out + size_t(row) * (op.budget + 1);
  std::fill_n(out, op.budget + 1, 0.0f);
  const auto list = [&](int block) { *out++ = float(cache_slot_at(batch, sequence, block * block_size) / block_size); };
  if (whole <= op.budget) {
    for (int block = 0; block < whole; block++) list(block);
  } else {
    score_blocks(op, batch, row, whole, scores);
    float* const ranked = scores + most_blocks(op);
    std::copy_n(scores, whole, ranked);
    std::nth_element(ranked, ranked + op.budget - 1, ranked + whole, std::greater{});
    const float least = ranked[op.budget - 1];
    auto ties = std::count(ranked, ranked + op.budget, least);
    for (int block = 0; block < whole; block++)
      if (scores[block] > least || (scores[block] == least && ties-- > 0)) list(block);
  }
  if (next % block_size) list(whole);
}

}  // namespace

void run(const ls_write_index& op, const Pass& pass) {
  const ls_index_layer& index = op.index;
  pass.pool.for_each(pass.rows, [&](int row) {
    const ls_sequence& sequence = sequence_of(pass.batch, row);
    if ((position_of(sequence, row) + 1) % index.block_size) return;
    float mean[LS_HEAD_PART] = {}, key[LS_HEAD_PART];
    for (int lag = index.block_size - 1; lag >= 0; lag--) {
      const float* raw = earlier_row(op.x, index.recent, sequence, row, lag) + index.heads * index.size;
      for (int i = 0; i < index.size; i++) mean[i] += raw[i] / float(index.block_size);
    }
    const float* first = earlier_row(op.x, index.recent, sequence, row, index.block_size - 1);
    prepare_head(mean, index.size, op.norm, rope_in(first, op.width, index), 0, key);
    float* const stored = index_key(index, row_at(pass.batch, row).cache_slot);
    for (int i = 0; i < index.size; i++) stored[i * (LS_PAGE_TOKENS / index.block_size)] = key[i];
  });
}

size_t workspace_bytes(const ls_select_blocks& op, int rows) {
  return std::min(rows, kRowsAtOnce) * 2 * most_blocks(op) * sizeof(float);
}

void run(const ls_select_blocks& op, const Pass& pass) {
  for (int first = 0; first < pass.rows; first += kRowsAtOnce) {
    pass.pool.for_each(std::min(kRowsAtOnce, pass.rows - first), [&](int i) {
      select_blocks(op, pass.batch, first + i, static_cast<float*>(pass.workspace) + i * 2 * most_blocks(op));
    });
  }
}

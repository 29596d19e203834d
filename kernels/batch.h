// Lookups in a pass's table of sequences and rows, for CPU and GPU alike. Include it after abi.h.
#pragma once
#include "formats/block.h"

static_assert(LS_MAX_DRAFTS + 1 == LS_MAX_DECODE_ROWS, "a verify pass has the last token and its drafts");
static_assert(LS_MAX_DECODE_ROWS <= LS_MAX_REPLAY, "every row of a verify pass may be left to replay");

// GELU in its tanh form is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.0713548163f;

LS_ANYWHERE const ls_row& row_at(const ls_batch& batch, int row) {
  return reinterpret_cast<const ls_row*>(&batch + 1)[row];
}

// With `last_row`, an op's output has a row for each sequence, not for each row of the pass.
LS_ANYWHERE int output_rows(const ls_batch& batch, bool last_row) {
  return last_row && batch.rows ? batch.sequence_count : batch.rows;
}

LS_ANYWHERE int last_row_of(const ls_sequence& sequence) { return sequence.first_row + sequence.rows - 1; }

// The row of the pass that such an output's row is made from.
LS_ANYWHERE int input_row(const ls_batch& batch, bool last_row, int output_row) {
  return last_row ? last_row_of(batch.sequences[output_row]) : output_row;
}

LS_ANYWHERE const ls_sequence& sequence_of(const ls_batch& batch, int row) {
  return batch.sequences[row_at(batch, row).sequence];
}

LS_ANYWHERE int position_of(const ls_sequence& sequence, int row) {
  return sequence.context + row - sequence.first_row;
}

// For one pair of a head's dimensions. With M-RoPE, an image's rows add their place along that pair's axis.
LS_ANYWHERE int rope_position_of(const ls_rope_angles& op, const ls_row& row, int pair) {
  if (row.y < 0 || !op.axes) return row.rope_position;
  return row.rope_position + (op.axes[pair] == LS_AXIS_Y ? row.y : op.axes[pair] == LS_AXIS_X ? row.x : 0);
}

LS_ANYWHERE int cached_positions(const ls_sequence& sequence) {
  return sequence.context + sequence.rows + sequence.ahead;
}

LS_ANYWHERE const int32_t* block_table(const ls_batch& batch, const ls_sequence& sequence) {
  return reinterpret_cast<const int32_t*>(&batch) + sequence.block_table;
}

// A sliding-window layer has no block table: each slot has a ring of pages.
LS_ANYWHERE int ring_page(const ls_kv_layer& cache, int slot, unsigned block) {
  return slot * cache.pages + int(block % unsigned(cache.pages));
}

// Where a row's key and value go: page * LS_PAGE_TOKENS + the offset in the page.
LS_ANYWHERE int cache_slot_of(const ls_kv_layer& cache, const ls_batch& batch, int row) {
  if (cache.paged) return row_at(batch, row).cache_slot;
  const ls_sequence& sequence = sequence_of(batch, row);
  const int position = position_of(sequence, row);
  return ring_page(cache, sequence.slot, position / LS_PAGE_TOKENS) * LS_PAGE_TOKENS + position % LS_PAGE_TOKENS;
}

LS_ANYWHERE float* ring_row(const ls_ring& ring, int slot, int position) {
  return ring.buffer + size_t(slot * ring.slot_stride + position % ring.rows) * ring.width;
}

// The row of x that is `lag` positions before this one, which must exist. Those of earlier passes are in the ring.
LS_ANYWHERE const float* earlier_row(const float* x, const ls_ring& recent, const ls_sequence& sequence, int row,
                                     int lag) {
  return row - lag >= sequence.first_row ? x + size_t(row - lag) * recent.width
                                         : ring_row(recent, sequence.slot, position_of(sequence, row) - lag);
}

// The positions that a sequence's row attends to, without a selection.
struct Attended {
  int start, end;
};

LS_ANYWHERE Attended attended_range(const ls_attend& op, const ls_sequence& sequence, int row_of_sequence) {
  const int next = sequence.context + (op.borrowed ? -sequence.replayed : row_of_sequence) + 1;
  const int end = op.borrowed ? next - (next > 1) : op.causal ? next : cached_positions(sequence);
  return {op.window && next > op.window ? next - op.window : 0, end};
}

// How many it attends to with one.
LS_ANYWHERE int selected_positions(const ls_selection& selection, int position) {
  const int most = selection.budget * selection.block_size;
  return position < most ? position + 1 : most + ((position + 1) & (selection.block_size - 1));
}

// Where dimension 0 of the key of the block at this cache slot lies. The next is a page's blocks further on.
LS_ANYWHERE float* index_key(const ls_index_layer& index, unsigned cache_slot) {
  const unsigned page = cache_slot / LS_PAGE_TOKENS, blocks = LS_PAGE_TOKENS / unsigned(index.block_size);
  return index.keys + size_t(page) * blocks * index.size + cache_slot % LS_PAGE_TOKENS / unsigned(index.block_size);
}

LS_ANYWHERE int cache_slot_at(const ls_batch& batch, const ls_sequence& sequence, unsigned position) {
  return block_table(batch, sequence)[position / LS_PAGE_TOKENS] * LS_PAGE_TOKENS + position % LS_PAGE_TOKENS;
}

// The token that Embed gives a row. `tokens` is [slot][context].
LS_ANYWHERE int token_at(const ls_batch& batch, int row, const int32_t* tokens, int context, int filler) {
  const ls_sequence& sequence = sequence_of(batch, row);
  return filler >= 0 && row > sequence.first_row ? filler : tokens[sequence.slot * context + row_at(batch, row).token];
}

// The 32-bit words of a draft's proposal: its support, which is a bitmap, and then a float for each token.
LS_ANYWHERE int support_words(const ls_sampler& sampler) { return int((uint32_t(sampler.vocabulary) + 31) / 32); }
LS_ANYWHERE size_t proposal_words(const ls_sampler& sampler) { return support_words(sampler) + sampler.vocabulary; }

// One slot's part of the sampler's buffers.
LS_ANYWHERE ls_sampler in_slot(const ls_sampler& all, int slot) {
  const size_t logits = size_t(slot) * all.vocabulary;
  return {all.control + slot, all.tokens + slot * all.context,
          all.bias + logits,  all.proposals + slot * LS_MAX_DRAFTS * proposal_words(all),
          all.vocabulary,     all.context};
}

// A token that is to be sampled.
struct NextToken {
  int index;    // in its slot's token buffer
  int counter;  // of its noise
};

// The one after row `row` of the pass.
LS_ANYWHERE NextToken token_after(const ls_batch& batch, int row) {
  const ls_sequence& sequence = sequence_of(batch, row);
  return {row_at(batch, row).token + 1, sequence.noise_counter + row - sequence.first_row + 1};
}

// Speculative sampling: drafts are sampled, and verified so that the target's distribution is kept. Only the verify
// result leaves the GPU.
#pragma once
#include "../block_verification.h"
#include "sampler_chain.h"

// After the ABI, which arguments.h includes.
#include "../proposal.h"
#include "../stopping.h"

// -log(u), to float's relative precision even where u is close to 1.
LS_DEVICE float exponential(double uniform) {
  const float rest = float(1 - uniform);
  if (rest > 0.0625f) return -kLn2 * fast_log2(float(uniform));
  return rest * (1 + rest * (0.5f + rest * (1.0f / 3 + rest * (0.25f + rest * (0.2f + rest / 6)))));
}

// argmax(log weight + Gumbel noise), written as a race of exponentials; -1 when no weight is positive.
template <class Weight>
LS_DEVICE int draw(const Chain& chain, u64 stream, Weight weight_of) {
  const u64 winner = chain.largest([&](auto visit) {
    chain.for_each([&](u64 key) {
      const int token = token_of(key);
      if (const float weight = weight_of(key); weight > 0)
        visit(key_of(weight / exponential(noise::uniform(stream, token)), token));
    });
  });
  return winner ? token_of(winner) : -1;
}

// Grid: one wave. The launches after it find the pass shorter, or empty.
LS_KERNEL(32) void trim(const trim_arguments args) {
  if (thread_id() == 0) stopping::trim(args.op, *args.batch);
}

// Grid: see slice_of_wave. It also clears the support of each draft's proposal, for propose to fill.
LS_KERNEL(32 * LS_SUMMARY_WAVES) void summarize_drafts(const summarize_drafts_arguments args) {
  const ls_propose& op = args.op;
  const int row = group_y(), slice = slice_of_wave();
  if (row >= output_rows(*args.batch, !op.block) || slice >= args.memory.slices) return;
  const ls_sequence& sequence = op.block ? sequence_of(*args.batch, row) : args.batch->sequences[row];
  if (op.block && row == sequence.first_row) return;
  const ls_sampler sampler = in_slot(op.sampler, sequence.slot);
  const int position = token_after(*args.batch, op.block ? row - 1 : last_row_of(sequence)).index;
  summarize(sampler, args.memory, op.logits + u64(row) * op.width, lesser(op.width, sampler.vocabulary),
            !op.selector.hidden && adjusts(*sampler.control, nullptr), nullptr);
  if (!uses_rejection(*sampler.control)) return;
  u32* const support = Proposal(sampler, position).support;
  const int words = 1 << (args.memory.slice_bits - 5), end = lesser((slice + 1) * words, support_words(sampler));
  LS_ROLLED for (int word = slice * words + lane_id(); word < end; word += 32) support[word] = 0;
}

// Grid: the rows of the blocks, from first_row on.
LS_KERNEL(kMostChainThreads) void list_candidates(const list_candidates_arguments args) {
  const ls_propose& op = args.op;
  const int row = args.first_row + group_x(), count = op.selector.candidates;
  if (row >= args.batch->rows) return;
  int32_t* tokens = args.candidates.tokens + row * count;
  const ls_sequence& sequence = sequence_of(*args.batch, row);
  const ls_sampler sampler = in_slot(op.sampler, sequence.slot);
  const bool first = row == sequence.first_row;
  const int anchor = sampler.tokens[row_at(*args.batch, sequence.first_row).token];
  if (thread_id() < count) tokens[thread_id()] = first && thread_id() == 0 ? anchor : -1;
  if (first) return;
  Chain chain(sampler, args.memory, row, op.logits + u64(row) * op.width, lesser(op.width, op.sampler.vocabulary));
  chain.keep_best(count);
  chain.for_each([&](u64 key) { tokens[chain.rank_of(key)] = token_of(key); });
}

// Leaves the chain only the row's candidates, each with its score given the token before.
LS_DEVICE void select(const propose_arguments& args, int row, int previous, Chain& chain) {
  LS_SHARED float scores[LS_MAX_SELECTOR_CANDIDATES];
  static_assert(LS_MAX_SELECTOR_CANDIDATES <= 32, "there is a lane for each");
  const ls_propose& op = args.op;
  const shortlist& list = args.candidates;
  const int count = op.selector.candidates, rank = op.selector.successors.width;
  const int token = thread_id() < count ? list.tokens[row * count + thread_id()] : -1;
  const u32 matches = ballot(lane_id() < count && list.tokens[(row - 1) * count + lane_id()] == previous);
  const float* const before = list.predecessors + ((row - 1) * count + 31 - leading_zeros(matches | 1)) * rank;
  const float logit = op.logits[u64(row) * op.width + greater(token, 0)];
  for (int own = wave_id(); own < count; own += args.memory.threads / 32) {
    struct Loaded {
      float before, hidden, after;
    };
    const float *const hidden = op.selector.hidden + row * rank, *const after =
                                                                     list.successors + (row * count + own) * rank;
    float sum = 0;
    for_each_loaded(
        lane_id(), rank, 32, [&](int i) { return Loaded{before[i], hidden[i], after[i]}; },
        [&](Loaded each, int) { sum = multiply_add(each.before * each.hidden, each.after, sum); });
    sum = wave_sum(sum);
    if (lane_id() == 0) scores[own] = sum;
  }
  barrier();
  chain.consider_only(count, token, token >= 0 ? logit + scores[thread_id()] : 0);
}

// The whole group searches the sequence, once thread 0 has written the last draft.
LS_DEVICE void extend(ls_control& control, int32_t* tokens, int threads) {
  LS_SHARED u64 best[1];
  if (thread_id() == 0) best[0] = 0;
  barrier();
  const int start = stopping::extension_start(control);
  if (start == 0) return;
  const int last = tokens[start - 1];
  u64 own = 0;
  for_each_loaded(
      thread_id(), start - 1, threads, [&](int i) { return tokens[i]; },
      [&](int token, int i) {
        if (token != last) return;
        if (const u64 match = stopping::match_at(tokens, i + 1, start); match > own) own = match;
      });
  if (own) atomic_max(best, own);
  barrier();
  if (thread_id() == 0) stopping::extend(control, tokens, best[0]);
}

// Grid: sequences. A block's drafts are sampled in order, since each conditions the next.
LS_KERNEL(kMostChainThreads) void propose(const propose_arguments args) {
  const ls_propose& op = args.op;
  if (group_x() >= output_rows(*args.batch, true)) return;
  const ls_sequence& sequence = args.batch->sequences[group_x()];
  const int slot = sequence.slot, last = last_row_of(sequence);
  ls_sampler sampler = in_slot(op.sampler, here(slot));  // in vector registers, since the scalar ones are full
  sampler.control = op.sampler.control + slot;           // but what steers branches stays scalar
  ls_control& control = *sampler.control;
  const int width = lesser(op.width, op.sampler.vocabulary);
  float survival = control.drafts.survival;  // every thread follows it, so none reads what another has written
  // Each draft follows a row: in a block every row but the last, and else the last alone.
  LS_ROLLED for (int before = op.block ? sequence.first_row : last; before <= last - op.block; before++) {
    const NextToken next = token_after(*args.batch, before);
    const int row = op.block ? before + 1 : group_x();  // of the logits
    Chain chain(sampler, args.memory, row, op.logits + u64(row) * op.width, width);
    if (op.selector.hidden) select(args, row, sampler.tokens[next.index - 1], chain);
    const float total = chain.softmax().total, confidence = total > 0 ? 1 / total : 0;
    const stopping::Decision decision(control, draft_index(control, next.index), survival, confidence);
    survival = decision.survival;
    if (thread_id() == 0) decision.note_in(control.drafts);
    if (!decision.submitted) break;
    chain.run(next.index, nullptr);
    const u64 stream = noise::stream(control.key, control.seeded ? noise::kTarget : noise::kDraft, next.counter);
    const int token = draw(chain, stream, [&](u64 key) { return chain.probability(key); });
    // A drafter with nothing to offer proposes token 0 with certainty, which the verifier treats like any draft.
    if (thread_id() == 0) sampler.tokens[next.index] = greater(token, 0);
    if (uses_rejection(control)) {
      const Proposal q(sampler, next.index);
      const auto add = [&](u32 candidate, float probability) {
        atomic_add(q.support + candidate / 32, 1u << candidate % 32);  // an or, as no token comes twice
        q.probabilities[candidate] = probability;
      };
      if (token >= 0) chain.for_each([&](u64 key) { add(token_of(key), chain.probability(key)); });
      if (token < 0 && thread_id() == 0) add(0, 1);
    }
    if (!decision.goes_on) break;
    barrier();
  }
  if (control.match_probs[LS_LONGEST_MATCH - 1] > 0) extend(control, sampler.tokens, args.memory.threads);
}

// q, of the draft at `position`.
LS_DEVICE float proposed(const ls_sampler& sampler, int position, int token) {
  const bool certain = stopping::is_certain(*sampler.control, draft_index(*sampler.control, position));
  return certain ? float(token == sampler.tokens[position]) : Proposal(sampler, position)[token];
}

// Of a sequence's row. The whole wave calls it, and `most` is the highest row that any lane asks for.
LS_DEVICE float weight_at(const verified_row* rows, int row, int most) {
  const u32 ratio = lane_id() < most ? bits_of(rows[lane_id()].ratio) : 0;
  float weight = 1;
  LS_ROLLED for (int i = 0; i < most; i++) {
    const float next = block_verification::next_weight(weight, float_of(lane_read(ratio, i)));
    if (i < row) weight = next;
  }
  return weight;
}

// Null unless a grammar holds.
LS_DEVICE const u32* mask_of(const ls_verify& op, const ls_sequence& sequence, int row) {
  const u64 index = sequence.slot * LS_MAX_DECODE_ROWS + row - sequence.first_row;
  return op.sampler.control[sequence.slot].masked ? op.masks + index * ceil_div(op.sampler.vocabulary, 32) : nullptr;
}

// Grid: see slice_of_wave. The rows are those from first_row on.
LS_KERNEL(32 * LS_SUMMARY_WAVES) void summarize_rows(const summarize_rows_arguments args) {
  const int row = args.first_row + group_y();
  if (row >= args.batch->rows || slice_of_wave() >= args.memory.slices) return;
  const ls_sequence& sequence = sequence_of(*args.batch, row);
  const ls_sampler sampler = in_slot(args.op.sampler, sequence.slot);
  const u32* const mask = mask_of(args.op, sequence, row);
  summarize(sampler, args.memory, args.op.logits + u64(row) * sampler.vocabulary, sampler.vocabulary,
            adjusts(*sampler.control, mask), mask);
}

// Grid: rows, from first_row on. Each is sampled as if every draft before it had been accepted.
LS_KERNEL(kMostChainThreads) void verify_rows(const verify_rows_arguments args) {
  const int own = args.first_row + group_x();
  if (own >= args.batch->rows) return;
  const ls_sequence sequence = sequence_of(*args.batch, own);
  const ls_sampler sampler = in_slot(args.op.sampler, sequence.slot);
  const ls_control& control = *sampler.control;
  const NextToken next = token_after(*args.batch, own);
  const int row = own - sequence.first_row, width = sampler.vocabulary;
  const float* logits = args.op.logits + u64(own) * width;
  ls_verify_result& result = args.op.result[sequence.slot];
  Chain chain(sampler, args.memory, group_x(), logits, width);
  const Softmax softmax = chain.softmax();
  const float log_total = softmax.peak + kLn2 * fast_log2(softmax.total);
  const bool finite = absolute(log_total) < float_of(kInfinityBits);
  if (finite && control.top_logprobs > 0) {
    if (thread_id() < control.top_logprobs)
      result.top_tokens[row][thread_id()] = -1, result.top_logprobs[row][thread_id()] = minus_infinity();
    chain.keep_best(control.top_logprobs);
    chain.for_each([&](u64 key) {
      const int rank = chain.rank_of(key);
      result.top_tokens[row][rank] = token_of(key);
      result.top_logprobs[row][rank] = value_of(key) - log_total;
    });
    barrier();  // the chain lists its keys in the same place
  }
  const int draft = row + 1 < sequence.rows ? sampler.tokens[next.index] : -1;
  int token = finite ? control.forced[row] : -1;
  bool settled = true;
  if (finite && token < 0) {
    chain.run(next.index, mask_of(args.op, sequence, own));
    const u64 stream = noise::stream(control.key, noise::kTarget, next.counter);
    token = draw(chain, stream, [&](u64 key) { return chain.probability(key); });
    settled = token < 0 || draft < 0 || !uses_rejection(control);
  }
  float ratio = token >= 0 && token == draft;
  if (!settled) {
    const u64 p = chain.largest([&](auto visit) {
      chain.for_each([&](u64 key) { visit(token_of(key) == draft ? bits_of(chain.probability(key)) : 0); });
    });
    ratio = block_verification::ratio_of(float_of(u32(p)), proposed(sampler, next.index, draft));
  }
  if (thread_id() != 0) return;
  const int fault = !finite ? LS_FAULT_NOT_FINITE : token < 0 ? LS_FAULT_ALL_BANNED : LS_FAULT_NONE;
  args.rows[own] = {chain.state(), settled, fault, ratio, 0, logits[greater(draft, 0)] - log_total, log_total};
  result.tokens[row] = token;
  result.logprobs[row] = logits[greater(token, 0)] - log_total;
}

// Grid: as verify_rows, whose candidates it takes up. Only now are the ratios of the earlier rows known.
LS_KERNEL(kMostChainThreads) void weigh_rows(const weigh_rows_arguments args) {
  const int own = args.first_row + group_x();
  if (own >= args.batch->rows || args.rows[own].settled) return;
  const ls_sequence sequence = sequence_of(*args.batch, own);
  const ls_sampler sampler = in_slot(args.op.sampler, sequence.slot);
  const NextToken next = token_after(*args.batch, own);
  const int row = own - sequence.first_row;
  const float* logits = args.op.logits + u64(own) * sampler.vocabulary;
  const float weight = weight_at(args.rows + sequence.first_row, row, row);
  Chain chain(sampler, args.memory, group_x(), logits, sampler.vocabulary);
  chain.resume(args.rows[own].chain);
  const auto excess_of = [&](u64 key) {
    return maximum(weight * chain.probability(key) - proposed(sampler, next.index, token_of(key)), 0.0f);
  };
  const u64 excess =
      chain.sum([&](auto visit) { chain.for_each([&](u64 key) { visit(key, fixed_point(excess_of(key))); }); });
  const int token = draw(chain, noise::stream(sampler.control->key, noise::kTarget, next.counter), excess_of);
  // Only rounding can end a round where there is no excess; the draw from p itself then stands.
  if (thread_id() != 0 || token < 0) return;
  args.rows[own].excess = float(double(excess) * 0x1p-40);
  args.op.result[sequence.slot].tokens[row] = token;
  args.op.result[sequence.slot].logprobs[row] = logits[token] - args.rows[own].log_total;
}

// Grid: sequences, of one wave with a lane to each row.
LS_KERNEL(32) void accept_drafts(const accept_drafts_arguments args) {
  if (group_x() >= args.batch->sequence_count) return;
  const ls_sequence sequence = args.batch->sequences[group_x()];
  const ls_sampler sampler = in_slot(args.op.sampler, sequence.slot);
  ls_verify_result& result = args.op.result[sequence.slot];
  const int row = lesser(lane_id(), sequence.rows - 1);
  const verified_row own = args.rows[sequence.first_row + row];
  const NextToken next = token_after(*args.batch, sequence.first_row + row);
  const float weight = weight_at(args.rows + sequence.first_row, row, sequence.rows - 1);
  const float excess = own.settled ? weight * (1 - own.ratio) : own.excess;
  const bool may_end = block_verification::may_end(weight, excess, sampler.control->key, next.counter);
  const int accepted = 31 - leading_zeros(ballot(may_end && lane_id() == row));
  if (lane_id() < accepted) result.tokens[row] = sampler.tokens[next.index], result.logprobs[row] = own.draft_logprob;
  if (lane_id() != accepted) return;
  result.accepted = row;
  result.fault = own.fault;
  result.drafts = sampler.control->drafts;
}

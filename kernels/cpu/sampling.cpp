// Speculative sampling: drafts are sampled, and verified so that the target's distribution is kept.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "../block_verification.h"
#include "sampler_chain.h"

// After the ABI, which ops.h includes.
#include "../proposal.h"
#include "../stopping.h"

namespace {

// argmax(log weight + Gumbel noise), written as a race of exponentials; -1 when no weight is positive.
int32_t draw(std::span<const Candidate> weights, noise::u64 stream) {
  int32_t winner = -1;
  double best = 0;
  for (const auto& [weight, token] : weights) {
    const double uniform = noise::uniform(stream, token);
    // -log(u) >= 1 - u, so most tokens lose without a logarithm.
    if (!(weight > 0) || weight < best * (1 - uniform) * 0.999) continue;
    const double score = weight / -std::log(uniform);
    if (score > best || (score == best && token < winner)) {
      best = score;
      winner = token;
    }
  }
  return winner;
}

// What a row gives if the round ends there, and what block verification needs of it.
struct Weighed {
  int32_t token;
  float ratio, excess;
};

Weighed weigh(const ls_sampler& sampler, std::span<Candidate> target, NextToken next, float weight) {
  const ls_control& control = *sampler.control;
  const int32_t draft = sampler.tokens[next.index];
  const Proposal proposal(sampler, next.index);
  const bool certain = stopping::is_certain(control, draft_index(control, next.index));
  const auto q = [&](int32_t token) { return certain ? float(token == draft) : proposal[token]; };
  float ratio = 0;
  double excess = 0;
  for (const auto& [p, token] : target) {
    if (token == draft) ratio = block_verification::ratio_of(p, q(token));
    excess += std::max(weight * p - q(token), 0.0f);
  }
  // Only rounding can end a round where there is no excess; p itself is then the right thing to draw from.
  if (excess > 0)
    for (auto& [p, token] : target) p = weight * p - q(token);
  return {draw(target, noise::stream(control.key, noise::kTarget, next.counter)), ratio, float(excess)};
}

void report_top(std::span<const float> logits, float log_total, int count, const ChainMemory& memory, int row,
                ls_verify_result& result) {
  const std::span<Candidate> best = best_of(logits, count, memory.candidates);
  sort_best_first(best);
  for (int i = 0; i < count; i++) {
    const bool exists = size_t(i) < best.size();
    result.top_tokens[row][i] = exists ? best[i].token : -1;
    result.top_logprobs[row][i] = exists ? best[i].value - log_total : -INFINITY;
  }
}

void propose(const ls_sampler& sampler, std::span<const float> logits, NextToken next, const ChainMemory& memory) {
  ls_control& control = *sampler.control;
  const float confidence = 1 / softmax_of(logits).total;
  const stopping::Decision decision(control, draft_index(control, next.index), control.drafts.survival, confidence);
  decision.note_in(control.drafts);
  if (!decision.submitted) return;
  std::span<Candidate> proposal = run_chain(sampler, logits, next.index, nullptr, memory);
  const noise::Purpose purpose = control.seeded ? noise::kTarget : noise::kDraft;
  int32_t token = draw(proposal, noise::stream(control.key, purpose, next.counter));
  if (token < 0) {
    // A drafter with nothing to offer proposes token 0 with certainty, which the verifier treats like any draft.
    memory.candidates[0] = {1, token = 0};
    proposal = {memory.candidates, 1};
  }
  sampler.tokens[next.index] = token;
  if (!uses_rejection(control)) return;
  const Proposal q(sampler, next.index);
  std::fill_n(q.support, support_words(sampler), 0);
  for (const auto& [probability, candidate] : proposal)
    q.support[candidate / 32] |= 1u << candidate % 32, q.probabilities[candidate] = probability;
}

void extend(const ls_sampler& sampler) {
  const int start = stopping::extension_start(*sampler.control);
  uint64_t best = 0;
  for (int earlier = 1; earlier < start; earlier++)
    if (sampler.tokens[earlier - 1] == sampler.tokens[start - 1])
      best = std::max(best, stopping::match_at(sampler.tokens, earlier, start));
  if (best) stopping::extend(*sampler.control, sampler.tokens, best);
}

// Writes the scores of the best logits, given the token before, and minus infinity for every other token.
void select(const ls_selector& selector, int row, int32_t previous, std::span<const float> logits,
            const ChainMemory& memory, float* scores) {
  const int rank = selector.successors.width;
  float context[LS_MAX_SELECTOR_RANK], successor[LS_MAX_SELECTOR_RANK];
  read_entry(selector.predecessors, previous, context);
  for (int i = 0; i < rank; i++) context[i] *= selector.hidden[row * rank + i];
  std::fill_n(scores, logits.size(), -INFINITY);
  for (const auto& [logit, token] : best_of(logits, selector.candidates, memory.candidates)) {
    read_entry(selector.successors, token, successor);
    scores[token] = std::inner_product(context, context + rank, successor, logit);
  }
}

}  // namespace

void run(const ls_trim& op, const Pass& pass) { stopping::trim(op, pass.batch); }

size_t workspace_bytes(const ls_propose& op, int) {
  return ChainMemory::bytes(op.sampler.vocabulary) + sizeof(float) * op.sampler.vocabulary;
}

void run(const ls_propose& op, const Pass& pass) {
  float* const scores = static_cast<float*>(pass.workspace);
  const ChainMemory memory(scores + op.sampler.vocabulary, op.sampler.vocabulary);
  const size_t width = std::min(op.width, op.sampler.vocabulary);
  for (int index = 0; index < pass.batch.sequence_count; index++) {
    const ls_sequence& sequence = pass.batch.sequences[index];
    const ls_sampler sampler = in_slot(op.sampler, sequence.slot);
    const int last = last_row_of(sequence);
    if (!op.block)
      propose(sampler, {op.logits + size_t(index) * op.width, width}, token_after(pass.batch, last), memory);
    for (int row = sequence.first_row + 1; op.block && row <= last && !sampler.control->drafts.stopped; row++) {
      const NextToken next = token_after(pass.batch, row - 1);
      const float* logits = op.logits + size_t(row) * op.width;
      if (op.selector.hidden) select(op.selector, row, sampler.tokens[next.index - 1], {logits, width}, memory, scores);
      propose(sampler, {op.selector.hidden ? scores : logits, width}, next, memory);
    }
    extend(sampler);
  }
}

size_t workspace_bytes(const ls_verify& op, int) { return ChainMemory::bytes(op.sampler.vocabulary); }

static void verify(const ls_verify& op, const Pass& pass, const ls_sequence& sequence) {
  const ls_sampler sampler = in_slot(op.sampler, sequence.slot);
  const ls_control& control = *sampler.control;
  const ChainMemory memory(pass.workspace, sampler.vocabulary);
  ls_verify_result& result = op.result[sequence.slot];
  result.drafts = control.drafts;
  const int mask_words = ceil_div(sampler.vocabulary, 32);
  const uint32_t* masks = op.masks + size_t(sequence.slot) * LS_MAX_DECODE_ROWS * mask_words;
  int32_t last_token = -1;
  float weight = 1, last_logprob = 0;
  for (int row = 0; weight > 0; row++) {
    const NextToken next = token_after(pass.batch, sequence.first_row + row);
    const int32_t draft = row + 1 < sequence.rows ? sampler.tokens[next.index] : -1;
    const std::span logits(op.logits + size_t(sequence.first_row + row) * sampler.vocabulary, sampler.vocabulary);
    const Softmax softmax = softmax_of(logits);
    const float log_total = softmax.peak + std::log(softmax.total);
    const bool finite = std::isfinite(log_total);
    const auto settled = [&](int32_t token) {
      return token >= 0 && token == draft ? Weighed{token, 1, 0} : Weighed{token, 0, weight};
    };
    Weighed own = settled(finite ? control.forced[row] : -1);
    if (finite && own.token < 0) {
      const uint32_t* mask = control.masked ? masks + size_t(row) * mask_words : nullptr;
      const std::span<Candidate> target = run_chain(sampler, logits, next.index, mask, memory);
      own = draft >= 0 && uses_rejection(control) && !target.empty()
                ? weigh(sampler, target, next, weight)
                : settled(draw(target, noise::stream(control.key, noise::kTarget, next.counter)));
    }
    if (block_verification::may_end(weight, own.excess, control.key, next.counter)) {
      result.accepted = row;
      result.fault = !finite ? LS_FAULT_NOT_FINITE : own.token < 0 ? LS_FAULT_ALL_BANNED : LS_FAULT_NONE;
      last_token = own.token;
      last_logprob = logits[std::max(own.token, 0)] - log_total;
    }
    if (finite && control.top_logprobs > 0) report_top(logits, log_total, control.top_logprobs, memory, row, result);
    weight = block_verification::next_weight(weight, own.ratio);
    if (weight > 0) result.tokens[row] = draft, result.logprobs[row] = logits[draft] - log_total;
  }
  result.tokens[result.accepted] = last_token;
  result.logprobs[result.accepted] = last_logprob;
}

void run(const ls_verify& op, const Pass& pass) {
  for (const ls_sequence& sequence : pass.sequences()) verify(op, pass, sequence);
}

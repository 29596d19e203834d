#include "sampler_chain.h"

#include "vector_math.h"

namespace {

constexpr auto is_better = [](const Candidate& a, const Candidate& b) {
  return a.value > b.value || (a.value == b.value && a.token < b.token);
};

void apply_penalties(const ls_sampler& sampler, int position, std::span<float> logits, int32_t* counts) {
  const ls_control& control = *sampler.control;
  // Once for each token that occurs from `first` on, with its logit and its count.
  const auto for_each_seen = [&](int first, auto change) {
    const std::span history(sampler.tokens + std::min(first, position), sampler.tokens + position);
    for (const int32_t token : history) counts[token] = 0;
    for (const int32_t token : history) counts[token]++;
    for (const int32_t token : history) {
      if (counts[token] && size_t(token) < logits.size()) change(logits[token], float(counts[token]));
      counts[token] = 0;
    }
  };
  if (control.repeat_penalty != 1)
    for_each_seen(std::max(0, position - control.repeat_window), [&](float& logit, float) {
      logit = logit > 0 ? logit / control.repeat_penalty : logit * control.repeat_penalty;
    });
  if (control.presence_penalty != 0 || control.frequency_penalty != 0)
    for_each_seen(std::max(control.reply_start, position - control.reply_window), [&](float& logit, float count) {
      logit -= count * control.frequency_penalty + control.presence_penalty;
    });
}

double mass_of(std::span<const Candidate> candidates, float peak) {
  double mass = 0;
  for (const Candidate& candidate : candidates) mass += std::exp(candidate.value - peak);
  return mass;
}

// Top-p: the fewest best candidates that hold `share` of the mass. Bisection finds them in linear time, with no cap.
std::span<Candidate> nucleus(std::span<Candidate> candidates, float peak, float share) {
  double missing = share * mass_of(candidates, peak);
  size_t kept = 0, enough = candidates.size();
  while (enough - kept > 1) {
    const size_t middle = (kept + enough) / 2;
    std::nth_element(&candidates[kept], &candidates[middle], candidates.data() + enough, is_better);
    const double mass = mass_of(candidates.subspan(kept, middle - kept), peak);
    if (mass >= missing) {
      enough = middle;
    } else {
      missing -= mass;
      kept = middle;
    }
  }
  return candidates.first(enough);
}

std::span<Candidate> at_least(std::span<Candidate> candidates, float floor) {
  return {candidates.begin(), std::remove_if(candidates.begin(), candidates.end(),
                                             [&](const Candidate& candidate) { return candidate.value < floor; })};
}

}  // namespace

size_t ChainMemory::bytes(int vocabulary) { return (sizeof(Candidate) + sizeof(float) + sizeof(int32_t)) * vocabulary; }

ChainMemory::ChainMemory(void* memory, int vocabulary)
    : candidates(static_cast<Candidate*>(memory)),
      logits(reinterpret_cast<float*>(candidates + vocabulary)),
      counts(reinterpret_cast<int32_t*>(logits + vocabulary)) {}

Softmax softmax_of(std::span<const float> logits) {
  const int count = int(logits.size());
  Floats peaks = splat(-INFINITY);
  for (int i = 0; i < count; i += kLanes) peaks = max(load_some(&logits[i], count - i, -INFINITY), peaks);
  const float peak = max_lanes(peaks);
  // In blocks, or a lane that holds the peak would lose the whole tail of a large vocabulary to rounding.
  constexpr int kBlock = 4096;
  double total = 0;
  for (int first = 0; first < count; first += kBlock) {
    Floats totals{};
    for (int i = first; i < std::min(count, first + kBlock); i += kLanes)
      totals += exp(load_some(&logits[i], count - i, -INFINITY) - peak);
    total += sum_lanes(totals);
  }
  return {peak, float(total)};
}

std::span<Candidate> best_of(std::span<const float> logits, int count, Candidate* out) {
  constexpr int kStride = 64;
  const int size = int(logits.size());
  float floor = -INFINITY;  // a later token must beat this to be among the best
  int held = 0;
  const auto trim = [&] {
    std::nth_element(out, out + count - 1, out + held, is_better);
    held = count;
    floor = out[count - 1].value;
  };
  for (int first = 0; first < size; first += kStride) {
    const int end = std::min(size, first + kStride);
    int above = 0;
    for (int token = first; token < end; token++) above += logits[token] > floor;
    if (above == 0) continue;
    for (int token = first; token < end; token++)
      if (logits[token] > floor) out[held++] = {logits[token], token};
    if (held / 2 >= count) trim();
  }
  if (held > count) trim();
  return {out, size_t(held)};
}

void sort_best_first(std::span<Candidate> candidates) { std::sort(candidates.begin(), candidates.end(), is_better); }

std::span<Candidate> run_chain(const ls_sampler& sampler, std::span<const float> raw, int position,
                               const uint32_t* mask, const ChainMemory& memory) {
  const ls_control& control = *sampler.control;
  const std::span logits(memory.logits, raw.size());
  std::copy(raw.begin(), raw.end(), logits.begin());
  if (control.biased)
    for (size_t token = 0; token < logits.size(); token++) logits[token] += sampler.bias[token];
  if (mask)
    for (size_t token = 0; token < logits.size(); token++)
      if (!(mask[token / 32] >> token % 32 & 1)) logits[token] = -INFINITY;
  apply_penalties(sampler, position, logits, memory.counts);

  const int top_k = control.temperature == 0 ? 1 : control.top_k > 0 ? control.top_k : int(logits.size());
  std::span<Candidate> kept = best_of(logits, top_k, memory.candidates);
  if (kept.size() <= 1) {
    for (Candidate& only : kept) only.value = 1;
    return kept;
  }
  const float peak = std::min_element(kept.begin(), kept.end(), is_better)->value;
  if (control.top_p < 1) kept = nucleus(kept, peak, control.top_p);
  if (control.min_p > 0) kept = at_least(kept, peak + std::log(control.min_p));
  double total = 0;
  for (Candidate& candidate : kept) total += candidate.value = std::exp((candidate.value - peak) / control.temperature);
  for (Candidate& candidate : kept) candidate.value = float(candidate.value / total);
  return kept;
}

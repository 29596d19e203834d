// The sampler chain: from a row of logits to the distribution that is sampled.
#pragma once
#include <span>

#include "ops.h"

struct Candidate {
  float value;  // a logit while the chain runs, and a probability after it
  int32_t token;
};

// Memory for one row at a time, each array as long as the vocabulary.
struct ChainMemory {
  Candidate* candidates;
  float* logits;
  int32_t* counts;

  static size_t bytes(int vocabulary);
  ChainMemory(void* memory, int vocabulary);
};

// softmax = exp(logit - peak) / total. One of them is not finite if the logits are unusable.
struct Softmax {
  float peak, total;
};

Softmax softmax_of(std::span<const float> logits);

// The best `count` logits above minus infinity, in no order; ties go to the lowest id. `out` may be overwritten as far
// as there are logits.
std::span<Candidate> best_of(std::span<const float> logits, int count, Candidate* out);
void sort_best_first(std::span<Candidate> candidates);

// Bias, mask, penalties, top-k, top-p, min-p and temperature, for the token at `position`. The result is in no order,
// and empty if every token is banned. `mask` may be null.
std::span<Candidate> run_chain(const ls_sampler& sampler, std::span<const float> logits, int position,
                               const uint32_t* mask, const ChainMemory& memory);

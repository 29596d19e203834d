// A draft's distribution q, which rejection sampling needs, for CPU and GPU alike. Include it after abi.h.
//
// It is sparse: a bit for each token says whether it is a candidate, and only the candidates' probabilities are
// written. So a draft clears a thirty-second of the row, and a look-up is one step however many candidates there are.
#pragma once
#include "batch.h"

LS_ANYWHERE bool uses_rejection(const ls_control& control) { return !control.seeded && control.temperature > 0; }

LS_ANYWHERE int draft_index(const ls_control& control, int position) { return position - control.anchor - 1; }

struct Proposal {
  uint32_t* support;
  float* probabilities;  // by token. Those outside the support are left from earlier drafts

  // Of the draft at `position`. `sampler` is one slot's.
  LS_ANYWHERE Proposal(const ls_sampler& sampler, int position)
      : support(sampler.proposals + draft_index(*sampler.control, position) * proposal_words(sampler)),
        probabilities(reinterpret_cast<float*>(support + support_words(sampler))) {}

  LS_ANYWHERE float operator[](uint32_t token) const {
    const float probability = probabilities[token];  // read in any case, so that one wait covers both loads
    return support[token / 32] >> token % 32 & 1 ? probability : 0;
  }
};

// Ending a draft early, for CPU and GPU alike. The host's StopRule says what the numbers mean.
// Include it after abi.h.
#pragma once
#include "formats/block.h"

namespace stopping {

// The steps narrow towards certainty. A confidence that is not a number gets the lowest.
LS_ANYWHERE int bucket_of(float confidence) {
  int bucket = 0;
  for (int i = 1; i < LS_CONFIDENCE_BUCKETS; i++)
    bucket += (1 - confidence) * (LS_CONFIDENCE_BUCKETS * LS_CONFIDENCE_BUCKETS) <= float(i * i);
  return bucket;
}

// What becomes of a slot. It is settled before the slot's token is drawn, so it cannot depend on that token.
struct Ruling {
  int slot, bucket;
  float survival;
  bool submitted, goes_on;

  LS_ANYWHERE Ruling(const ls_control& control, int slot, float survival_before, float confidence)
      : slot(slot),
        bucket(bucket_of(confidence)),
        survival((slot ? survival_before : 1) * control.accept_probs[bucket]),
        submitted(survival >= control.submit_floors[slot]),
        goes_on(submitted && survival >= control.go_on_floors[slot]) {}

  LS_ANYWHERE void note_in(ls_drafts& drafts) const {
    drafts.stopped = !goes_on;
    drafts.scored = slot + 1;
    drafts.submitted = slot + submitted;
    drafts.survival = survival;
    drafts.buckets[slot] = bucket;
  }
};

LS_ANYWHERE void trim(const ls_trim& op, ls_span& span) {
  const ls_drafts& drafts = op.control->drafts;
  if (!drafts.stopped) return;
  if (op.drafting) {
    span.rows = span.replayed = span.pending = 0;
  } else if (const int cut = span.rows - 1 - drafts.submitted; cut > 0) {
    span.rows -= cut;
    span.pending = span.pending > cut ? span.pending - cut : 0;
  }
}

}  // namespace stopping

// Ending a draft early, for CPU and GPU alike. The host's StopRule says what the numbers mean.
// Include it after abi.h.
#pragma once
#include "batch.h"

namespace stopping {

// Buckets narrow towards certainty. A confidence that is not a number gets the lowest.
LS_ANYWHERE int bucket_of(float confidence) {
  int bucket = 0;
  for (int i = 1; i < LS_CONFIDENCE_BUCKETS; i++)
    bucket += (1 - confidence) * (LS_CONFIDENCE_BUCKETS * LS_CONFIDENCE_BUCKETS) <= float(i * i);
  return bucket;
}

// Whether draft `index` of a round is submitted. That is decided before its token is sampled, so cannot depend on it.
struct Decision {
  int index, bucket;
  float survival;
  bool submitted, goes_on;

  LS_ANYWHERE Decision(const ls_control& control, int index, float survival_before, float confidence)
      : index(index),
        bucket(bucket_of(confidence)),
        survival((index ? survival_before : 1) * control.accept_probs[bucket]),
        submitted(survival >= control.submit_floors[index]),
        goes_on(submitted && survival >= control.go_on_floors[index]) {}

  LS_ANYWHERE void note_in(ls_drafts& drafts) const {
    drafts.stopped = !goes_on;
    drafts.scored = index + 1;
    drafts.submitted = index + submitted;
    drafts.survival = survival;
    drafts.buckets[index] = bucket;
  }
};

// What is kept moves up, so the table becomes that of a smaller pass. If nothing is, its first sequence is left
// with no rows, since attention reads that one without asking how many there are.
LS_ANYWHERE void trim(const ls_trim& op, ls_batch& batch) {
  int rows = 0, count = 0;
  for (int i = 0; i < batch.sequence_count; i++) {
    ls_sequence sequence = batch.sequences[i];
    const ls_drafts& drafts = op.control[sequence.slot].drafts;
    const int kept = op.drafting ? 0 : 1 + drafts.submitted;
    if (const int cut = sequence.rows - kept; drafts.stopped && cut > 0) {
      sequence.rows = kept;
      sequence.pending = sequence.pending > cut ? sequence.pending - cut : 0;
    }
    for (int row = 0; rows < sequence.first_row && row < sequence.rows; row++) {
      ls_row moved = row_at(batch, sequence.first_row + row);
      moved.sequence = count;
      const_cast<ls_row&>(row_at(batch, rows + row)) = moved;
    }
    sequence.first_row = rows;
    batch.sequences[count] = sequence;
    rows += sequence.rows;
    count += sequence.rows > 0;
  }
  batch.rows = rows;
  batch.sequence_count = count;
}

}  // namespace stopping

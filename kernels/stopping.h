// Ending a draft early, and extending it, for CPU and GPU alike. The host's StopRule says what the numbers mean.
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

// The position after a draft that has stopped and is to be extended; otherwise 0.
LS_ANYWHERE int extension_start(const ls_control& control) {
  const bool wanted = control.drafts.stopped && control.match_probs[LS_LONGEST_MATCH - 1] > 0;
  return wanted ? control.anchor + 1 + control.drafts.submitted : 0;
}

// How many of the tokens before `earlier` equal those before `start`, and then `earlier` itself, in one number.
// So the largest is the latest of the longest matches.
LS_ANYWHERE uint64_t match_at(const int32_t* tokens, int earlier, int start) {
  int length = 0;
  while (length < LS_LONGEST_MATCH && length < earlier && tokens[earlier - 1 - length] == tokens[start - 1 - length])
    length++;
  return uint64_t(length) << 32 | uint32_t(earlier);
}

// Submits what followed the match, as far as that pays. Only the tokens before a position decide what is put there.
// A copy that reaches `start` goes round again.
LS_ANYWHERE void extend(ls_control& control, int32_t* tokens, uint64_t match) {
  ls_drafts& drafts = control.drafts;
  const int sampled = drafts.submitted, earlier = int(uint32_t(match));
  float survival = 1;
  for (int index = 0; index < sampled; index++) survival *= control.accept_probs[drafts.buckets[index]];
  int index = sampled;
  for (int length = int(match >> 32); length && index + 1 < LS_MAX_DECODE_ROWS; index++) {
    survival *= control.match_probs[length - 1];
    if (!(survival > control.submit_floors[index])) break;
    tokens[control.anchor + 1 + index] = tokens[earlier + index - sampled];
    length += length < LS_LONGEST_MATCH;
  }
  drafts.submitted = index;
  drafts.extended = index - sampled;
}

// Whether a submitted draft was not sampled, so that its q is one-hot.
LS_ANYWHERE bool is_certain(const ls_control& control, int index) {
  const ls_drafts& drafts = control.drafts;
  return control.certain_drafts || (drafts.extended && index >= drafts.submitted - drafts.extended);
}

// What is kept moves up, so the table becomes that of a smaller pass. If nothing is, its first sequence is left
// with no rows, since attention reads that one without asking how many there are.
LS_ANYWHERE void trim(const ls_trim& op, ls_batch& batch) {
  int rows = 0, count = 0;
  for (int i = 0; i < batch.sequence_count; i++) {
    // In place, as a GPU's compiler would keep a copy in LDS, and read the dispatch packet to find it.
    ls_sequence& sequence = batch.sequences[count] = batch.sequences[i];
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
    rows += sequence.rows;
    count += sequence.rows > 0;
  }
  batch.rows = rows;
  batch.sequence_count = count;
}

}  // namespace stopping

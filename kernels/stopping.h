// Ending a draft early, for CPU and GPU alike. The host's StopRule says what the numbers mean.
// Include it after abi.h.
#pragma once
#include "formats/block.h"

namespace stopping {

// The steps narrow towards certainty. A confidence that is not a number gets the lowest.
LS_ANYWHERE int grade_of(float confidence) {
  int grade = 0;
  for (int i = 1; i < LS_GRADES; i++) grade += (1 - confidence) * (LS_GRADES * LS_GRADES) <= float(i * i);
  return grade;
}

// What becomes of a slot. It is settled before the slot's token is drawn, so it cannot depend on that token.
struct Ruling {
  int slot, grade;
  float survival;
  bool submitted, goes_on;

  LS_ANYWHERE Ruling(const ls_control& control, int slot, float survival_before, float confidence)
      : slot(slot),
        grade(grade_of(confidence)),
        survival((slot ? survival_before : 1) * control.chances[grade]),
        submitted(survival >= control.submit_floors[slot]),
        goes_on(submitted && survival >= control.go_on_floors[slot]) {}

  LS_ANYWHERE void note_in(ls_drafts& drafts) const {
    drafts.stopped = !goes_on;
    drafts.graded = slot + 1;
    drafts.submitted = slot + submitted;
    drafts.survival = survival;
    drafts.grades[slot] = grade;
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

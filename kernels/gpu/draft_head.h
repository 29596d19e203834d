// Finds where a low-bit draft head's estimates are worth replacing. The GEMV then takes each such panel as an expert.
#pragma once
#include "matmul.h"

constexpr int kClassLanes = LS_PICK_THREADS / int(LS_DRAFT_HEAD_CLASSES);

// Grid: rows. Ties go to the first panel, and a NaN estimate counts as the lowest.
LS_KERNEL(LS_PICK_THREADS) void pick_panels(const pick_panels_arguments args) {
  LS_SHARED float peaks[LS_DRAFT_HEAD_CLASSES];
  LS_SHARED int panels[LS_DRAFT_HEAD_CLASSES];
  const int row = group_x(), own_class = thread_id() / kClassLanes, part = thread_id() % kClassLanes;
  expert_tile* const tiles = args.tiles + row * LS_DRAFT_HEAD_PICKS;
  if (args.batch->rows == 0) return;
  if (row >= output_rows(*args.batch, args.last_row)) {
    if (thread_id() < LS_DRAFT_HEAD_PICKS) tiles[thread_id()].count = 0;
    return;
  }

  constexpr int kPanelFours = kPanelRows / 4;
  struct Part {
    Floats4 fours[kPanelFours / kClassLanes];
  };
  const Floats4* estimates = reinterpret_cast<const Floats4*>(args.estimates) + u64(row) * args.panels * kPanelFours;
  const auto read_part = [&](int panel) {
    Part loaded;
    LS_UNROLL for (int i = 0; i < kPanelFours / kClassLanes; i++) {
      loaded.fours[i] = estimates[panel * kPanelFours + i * kClassLanes + part];
    }
    return loaded;
  };
  float own_peak = minus_infinity();
  int own_panel = own_class;
  for_each_loaded<4>(own_class, args.panels, LS_DRAFT_HEAD_CLASSES, read_part, [&](const Part& loaded, int panel) {
    const float before = own_peak;
    LS_UNROLL for (int i = 0; i < kPanelRows / kClassLanes; i++) {
      own_peak = maximum(own_peak, loaded.fours[i / 4][i % 4]);
    }
    if (own_peak > before) own_panel = panel;
  });
  const float peak = fold<kClassLanes>(own_peak, [](float a, float b) { return maximum(a, b); });
  const int panel =
      fold<kClassLanes>(own_peak == peak ? own_panel : args.panels, [](int a, int b) { return lesser(a, b); });
  if (part == 0) peaks[own_class] = peak, panels[own_class] = panel;
  barrier();

  int better = 0;
  for (int other = part; other < LS_DRAFT_HEAD_CLASSES; other += kClassLanes) {
    better += peaks[other] > peak || (peaks[other] == peak && panels[other] < panel);
  }
  const int rank = fold<kClassLanes>(better, [](int a, int b) { return a + b; });
  if (part > 0 || rank >= LS_DRAFT_HEAD_PICKS) return;
  tiles[rank].expert = panel;
  tiles[rank].offset = 0;
  tiles[rank].count = 1;
  tiles[rank].pairs[0] = row * args.panels + panel;
}

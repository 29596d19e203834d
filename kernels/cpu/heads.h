// What attention and its indexer do to a single head.
#pragma once
#include "vector_math.h"

// QK-norm, then RoPE.
inline void prepare_head(const float* x, int size, const ls_rms_norm& norm, const ls_rope& rope, int row, float* out) {
  rms_norm(x, size, norm, out);
  const float *cosines = rope.angles + size_t(row) * 2 * rope.pairs, *sines = cosines + rope.pairs;
  const auto rotate = [&](int pair, float& first, float& second) {
    const float a = first, b = second;
    first = a * cosines[pair] - b * sines[pair];
    second = a * sines[pair] + b * cosines[pair];
  };
  if (rope.neighbours)
    for (int pair = 0; pair < rope.pairs; pair++) rotate(pair, out[2 * pair], out[2 * pair + 1]);
  else
    for (int pair = 0; pair < rope.pairs; pair++) rotate(pair, out[pair], out[pair + rope.pairs]);
}

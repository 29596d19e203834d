// Sine and cosine of an angle in turns, |turns| <= 1/2, within 3e-7. A polynomial gives the same bits on every target.
#pragma once

namespace primitives {

// Taylor's series, for |turns| <= 1/4.
LS_DEVICE float sine_of_quarter(float turns) {
  const float x = turns * 6.283185307f, square = x * x;
  float sum = multiply_add(square, -1.0f / 39916800, 1.0f / 362880);
  sum = multiply_add(square, sum, -1.0f / 5040);
  sum = multiply_add(square, sum, 1.0f / 120);
  sum = multiply_add(square, sum, -1.0f / 6);
  return multiply_add(x * square, sum, x);
}

}  // namespace primitives

LS_DEVICE float sine_of_turns(float turns) {
  return primitives::sine_of_quarter(maximum(minimum(turns, 0.5f - turns), -0.5f - turns));
}

LS_DEVICE float cosine_of_turns(float turns) { return primitives::sine_of_quarter(0.25f - absolute(turns)); }

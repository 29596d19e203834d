// Counter-based random numbers: a draw depends on its key, purpose, counter and token, and on nothing else.
// Seeded replies are made of these numbers, so a change here changes what every seed gives.
#pragma once
#include "formats/block.h"

namespace noise {

// With a seed, the drafter and the target both draw with kTarget.
enum Purpose { kTarget, kDraft, kAccept };

using formats::u64;

constexpr u64 kGolden = 0x9e3779b97f4a7c15;

// The finalizer of SplitMix64.
LS_ANYWHERE u64 mix(u64 bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

LS_ANYWHERE u64 stream(u64 key, Purpose purpose, int counter) {
  return mix(mix(key + kGolden) + kGolden * (u64(counter) * 4 + purpose));
}

// Strictly between 0 and 1.
LS_ANYWHERE double uniform(u64 stream, int token) {
  return (double(mix(stream + kGolden * u64(token + 1)) >> 12) + 0.5) * 0x1p-52;
}

}  // namespace noise

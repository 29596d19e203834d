// The arguments of the probe kernel. The host reads this text.
#pragma once
#include <stdint.h>

typedef struct {
  const uint32_t* halves;  // [3][threads][4]
  const uint32_t* words;   // [3][threads][2]; the last holds byte selectors
  const float* floats;     // [3][threads]: positive, of either sign, and in turns
  uint64_t* totals;        // a sum and a maximum of 64 bits, then a sum and a maximum of 32
  uint32_t* results;       // [groups][results][threads]
} probe_arguments;

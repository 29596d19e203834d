// The arguments of the kernels that check and measure a card. The host reads this text.
#pragma once
#include <stdint.h>

typedef struct {
  const uint32_t* halves;  // [3][threads][4]
  const uint32_t* words;   // [3][threads][2]; the last holds byte selectors
  const float* floats;     // [3][threads]: positive, of either sign, and in turns
  uint64_t* totals;        // a sum and a maximum of 64 bits, then a sum and a maximum of 32
  uint32_t* results;       // [groups][results][threads]
} probe_arguments;

typedef struct {
  uint32_t* mark;  // four words in the host's memory
  uint32_t number;
} mark_launch_arguments;

enum { LS_READ_THREADS = 256 };

typedef struct {
  const uint32_t* words;
  uint32_t* sum;  // of all that were read, which is added to this
  int32_t quads;  // of words
} read_memory_arguments;

// What the parts of the emulator library offer each other.
#pragma once
#include <string>
#include <vector>

#include "machine.h"

namespace emulator {

// ---- memory.cpp ----

// NaN as f16 at any offset, and as f32 and f64; far out of range as an index.
void poison(void* start, size_t bytes);
bool is_poisoned(const void* start, size_t bytes);

// `bytes`, rounded up to pages, between two wide regions that fault. Null if the host has no room.
char* map_guarded(size_t bytes, size_t alignment, size_t offset = 0);

constexpr int kPinned = -1;
// `owner` is a card, or kPinned. A misaligned block starts one page past a multiple of 256 KiB.
void* allocate(int owner, size_t bytes, bool misaligned);
// The size of the block, or 0 if the owner has none that starts there.
size_t release(int owner, void* start);
size_t bytes_in_use(int owner);
// Whether the range lies within one block of the owner's, and clear of forbidden ranges.
bool owns(int owner, const void* start, size_t bytes);
bool forbid(char* start, size_t bytes);
// Forbidden bytes that share a page with allowed ones cannot fault. Returns some that were written to, or null.
const void* spoiled_fringe();
std::string describe_address(const void* address);

// The card, or kPinned, whose block holds the address; kNobody if there is none.
constexpr int kNobody = -2;
int owner_of(const void* address);

// ---- peers.cpp ----

struct Launch;

void allow_access(int card, int peer);
void mark_shared(const void* start);
void mark_pinned(const void* start, bool cuda);
// Before a launch. Returns a fault if its arguments point into memory that the card cannot reach.
std::string begin_launch(int card, bool cuda, const Launch& launch, bool may_give_way);
// After it: whether a lane gave way to another card, so that the launch must be run again.
bool gave_way();
// Whether any data has landed since this was last asked. A launch that gave way may then get further.
bool bus_has_moved();

// ---- tiles.cpp: from the operands that the lanes have posted ----

void multiply_halves();
void gemm_int8();

// ---- scheduler.cpp ----

struct Launch {
  const Kernel* kernel;
  const char* name;
  uint32_t grid[3];
  uint32_t threads;
  std::vector<char> arguments;
  bool safe;  // of that build
};

// Returns the fault, or nothing. The seed sets the order of workgroups, waves and lanes.
std::string run(const Launch& launch, uint64_t seed);

// ---- defects.cpp ----

// Before a launch, which it may change. Returns a fault, or nothing; or it never returns.
std::string apply_defects(Launch& launch, size_t graph_nodes);

}  // namespace emulator

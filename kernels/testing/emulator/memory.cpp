// Device memory and pinned memory: guarded on both sides, and poisoned when fresh.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <map>

#include "internal.h"

namespace emulator {
namespace {

constexpr size_t kGuard = 16 << 20, kAlignment = 256 << 10;
const size_t kPage = sysconf(_SC_PAGESIZE);

struct Range {
  char* start;
  size_t bytes;
  char* end() const { return start + bytes; }
};

struct Block {
  int owner;
  size_t bytes;
  std::vector<Range> forbidden, fringes;
};

std::map<const char*, Block> blocks;

char* round_up(char* address, size_t unit) { return address + -uintptr_t(address) % unit; }
char* round_down(char* address, size_t unit) { return address - uintptr_t(address) % unit; }
char poison_at(const char* address) { return uintptr_t(address) % 2 ? 0x7f : char(0xff); }

Block* block_around(const void* start, size_t bytes) {
  auto found = blocks.upper_bound(static_cast<const char*>(start));
  if (found == blocks.begin()) return nullptr;
  --found;
  const size_t offset = static_cast<const char*>(start) - found->first;
  return offset <= found->second.bytes && bytes <= found->second.bytes - offset ? &found->second : nullptr;
}

}  // namespace

void poison(void* start, size_t bytes) {
  char *next = static_cast<char*>(start), *end = next + bytes;
  for (; next < end && uintptr_t(next) % 8; next++) *next = poison_at(next);
  for (; end - next >= 8; next += 8) *reinterpret_cast<uint64_t*>(next) = 0x7fff7fff7fff7fff;
  for (; next < end; next++) *next = poison_at(next);
}

bool is_poisoned(const void* start, size_t bytes) {
  const char* first = static_cast<const char*>(start);
  for (size_t i = 0; i < bytes && i < 2; i++)
    if (first[i] != poison_at(first + i)) return false;
  return bytes <= 2 || !memcmp(first, first + 2, bytes - 2);
}

char* map_guarded(size_t bytes, size_t alignment, size_t offset) {
  const size_t reserved = bytes + alignment + offset + kPage + 2 * kGuard;
  void* region = mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (region == MAP_FAILED) return nullptr;
  char* start = round_up(static_cast<char*>(region) + kGuard, alignment) + offset;
  return mprotect(start, bytes, PROT_READ | PROT_WRITE) ? nullptr : start;
}

void* allocate(int owner, size_t bytes, bool misaligned) {
  char* start = map_guarded(bytes, kAlignment, misaligned ? kPage : 0);
  if (!start) return nullptr;
  char* end = round_up(start + bytes, kPage);
  poison(start, end - start);
  blocks[start] = {owner, bytes, {}, {{start + bytes, size_t(end - start - bytes)}}};
  return start;
}

size_t release(int owner, void* start) {
  const auto found = blocks.find(static_cast<char*>(start));
  if (found == blocks.end() || found->second.owner != owner) return 0;
  const size_t bytes = found->second.bytes;
  blocks.erase(found);
  // The addresses stay reserved, so that any later use faults.
  mmap(start, bytes, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return bytes;
}

size_t bytes_in_use(int owner) {
  size_t total = 0;
  for (const auto& [start, block] : blocks) total += block.owner == owner ? block.bytes : 0;
  return total;
}

bool owns(int owner, const void* start, size_t bytes) {
  const Block* block = block_around(start, bytes);
  if (!block || block->owner != owner) return false;
  const char* first = static_cast<const char*>(start);
  for (const Range& range : block->forbidden)
    if (first < range.end() && range.start < first + bytes) return false;
  return true;
}

int owner_of(const void* address) {
  const Block* block = block_around(address, 1);
  return block ? block->owner : kNobody;
}

bool forbid(char* start, size_t bytes) {
  Block* block = block_around(start, bytes);
  if (!block || !owns(block->owner, start, bytes)) return false;
  if (!bytes) return true;
  poison(start, bytes);
  block->forbidden.push_back({start, bytes});
  char *first_page = round_up(start, kPage), *end_page = round_down(start + bytes, kPage);
  if (first_page >= end_page) {
    block->fringes.push_back({start, bytes});
    return true;
  }
  block->fringes.push_back({start, size_t(first_page - start)});
  block->fringes.push_back({end_page, size_t(start + bytes - end_page)});
  return !mprotect(first_page, end_page - first_page, PROT_NONE);
}

const void* spoiled_fringe() {
  for (const auto& [start, block] : blocks) {
    for (const Range& fringe : block.fringes) {
      if (is_poisoned(fringe.start, fringe.bytes)) continue;
      const char* spoiled = fringe.start;
      while (*spoiled == poison_at(spoiled)) spoiled++;
      poison(fringe.start, fringe.bytes);
      return spoiled;
    }
  }
  return nullptr;
}

std::string describe_address(const void* address) {
  char text[160];
  snprintf(text, sizeof text, "address %p", address);
  for (const auto& [start, block] : blocks) {
    const ptrdiff_t offset = static_cast<const char*>(address) - start;
    if (offset >= -ptrdiff_t(kGuard) && offset < ptrdiff_t(block.bytes + kGuard))
      snprintf(text, sizeof text, "address %p, byte %td of a block of %zu", address, offset, block.bytes);
  }
  return text;
}

}  // namespace emulator

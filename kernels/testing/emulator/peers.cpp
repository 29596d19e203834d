// What lies between cards: separate memory, and a bus that can be made to misbehave.
//
//   EMULATOR_BUS   "late": the last word of a lane's store lands first, and the rest only after its reader has looked
//                  "damaged": one store in a hundred to another card has a bit flipped
//                  "damaged on the host": the same of stores to pinned memory
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "internal.h"

namespace emulator {
namespace {

struct LateWords {
  int sender;
  char bytes[12];
};

std::set<std::pair<int, int>> allowed;
std::set<const void*> shared_blocks;
std::map<const void*, bool> pinned_by_cuda;
std::map<char*, LateWords> on_the_bus;  // by address
std::string bus;
int running_card;
bool can_give_way, has_given_way, has_moved;

}  // namespace

void allow_access(int card, int peer) { allowed.emplace(card, peer); }
void mark_shared(const void* start) { shared_blocks.insert(start); }
void mark_pinned(const void* start, bool cuda) { pinned_by_cuda[start] = cuda; }

std::string begin_launch(int card, bool cuda, const Launch& launch, bool may_give_way) {
  const std::vector<char>& arguments = launch.arguments;
  running_card = card, can_give_way = may_give_way, has_given_way = false;
  bus = getenv("EMULATOR_BUS") ? getenv("EMULATOR_BUS") : "";
  // A card sees its own stores, such as its count of passes, and the host a fault. Only packets can be late.
  if (bus == "late" && (strcmp(launch.name, "collective") || !may_give_way)) bus = "";
  for (size_t at = 0; at + sizeof(void*) <= arguments.size(); at += sizeof(void*)) {
    const void* address;
    memcpy(&address, &arguments[at], sizeof address);
    const int owner = owner_of(address);
    if (owner >= 0 && owner != card && !(allowed.contains({card, owner}) && shared_blocks.contains(address)))
      return "an argument points into another card's memory, at " + describe_address(address);
    if (owner == kPinned && std::prev(pinned_by_cuda.upper_bound(address))->second != cuda)
      return "an argument points into memory that another vendor pinned, at " + describe_address(address);
  }
  return "";
}

bool gave_way() {
  if (has_given_way)
    std::erase_if(on_the_bus, [](const auto& each) {
      const auto& [address, late] = each;
      if (late.sender == running_card) return false;
      if (owner_of(address) != kNobody) memcpy(address, late.bytes, 12);
      return has_moved = true;
    });
  return has_given_way;
}

bool bus_has_moved() { return std::exchange(has_moved, false); }

void pause() {
  if (!can_give_way) return;
  has_given_way = true;
  meet(kEnd, 0);
}

void store_shared(void* address, const void* words) {
  char* const target = static_cast<char*>(address);
  const int owner = owner_of(address);
  const bool damaged = owner == kPinned ? bus == "damaged on the host" : owner != running_card && bus == "damaged";
  char landing[16];
  memcpy(landing, words, 16);
  if (damaged && uintptr_t(address) / 16 % 100 == 7) landing[5] ^= 4;
  if (owner != running_card && bus == "late" && memcmp(target, landing, 16)) {
    const auto [late, is_new] = on_the_bus.try_emplace(target, LateWords{running_card, {}});
    memcpy(late->second.bytes, landing, 12);
    has_moved |= is_new;
    memcpy(landing, target, 12);
  }
  has_moved |= memcmp(target, landing, 16) != 0;
  memcpy(target, landing, 16);
}

}  // namespace emulator

// What lies between two cards: separate memory, and a bus that can be made to misbehave.
//
//   EMULATOR_BUS   "late": the last word of a packet lands first, and the rest only after its reader has looked
//                  "damaged": one packet in a hundred has a bit flipped
#include <cstdlib>
#include <cstring>
#include <set>

#include "internal.h"

namespace emulator {
namespace {

struct LateWords {
  char* address;
  int card;  // that it is on its way to
  char bytes[12];
};

std::set<std::pair<int, int>> allowed;
std::set<const void*> shared_blocks;
std::vector<LateWords> on_the_bus;
std::string bus;
int running_card;
bool can_give_way, has_given_way;

}  // namespace

void allow_access(int card, int peer) { allowed.emplace(card, peer); }
void mark_shared(const void* start) { shared_blocks.insert(start); }

std::string begin_launch(int card, const std::vector<char>& arguments, bool may_give_way) {
  running_card = card, can_give_way = may_give_way, has_given_way = false;
  bus = getenv("EMULATOR_BUS") ? getenv("EMULATOR_BUS") : "";
  for (size_t at = 0; at + sizeof(void*) <= arguments.size(); at += sizeof(void*)) {
    const void* address;
    memcpy(&address, &arguments[at], sizeof address);
    const int owner = owner_of(address);
    if (owner >= 0 && owner != card && !(allowed.contains({card, owner}) && shared_blocks.contains(address)))
      return "an argument points into another card's memory, at " + describe_address(address);
  }
  return "";
}

bool gave_way() {
  if (has_given_way)
    std::erase_if(on_the_bus, [](const LateWords& late) {
      if (late.card == running_card && owner_of(late.address) == late.card) memcpy(late.address, late.bytes, 12);
      return late.card == running_card;
    });
  return has_given_way;
}

void pause() {
  if (!can_give_way) return;
  has_given_way = true;
  meet(kEnd, 0);
}

void store_shared(void* address, const void* words) {
  char* const target = static_cast<char*>(address);
  const int owner = owner_of(address);
  const bool crosses = owner >= 0 && owner != running_card;
  if (crosses && bus == "late" && memcmp(target, words, 16)) {
    memcpy(on_the_bus.emplace_back(LateWords{target, owner, {}}).bytes, words, 12);
    memcpy(target + 12, static_cast<const char*>(words) + 12, 4);
    return;
  }
  memcpy(target, words, 16);
  if (crosses && bus == "damaged" && uintptr_t(address) / 16 % 100 == 7) target[5] ^= 4;
}

}  // namespace emulator

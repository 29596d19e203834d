// What a card or its runtime may do wrong. EMULATOR_DEFECTS lists KERNEL:EFFECT[:CONDITION].
//
//   Effects      "partial": only the first workgroup runs     "fault": an error status, as CUDA gives
//                "hang": the wait never returns               "abort": as AMD's runtime answers a memory fault
//   Conditions   "fast": not in the safe build                "graph": only in a graph of more than 8 nodes
//                "position=N": only in a pass that starts at N or later
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>

#include "../../abi.h"
#include "internal.h"

namespace emulator {
namespace {

bool holds(const std::string& condition, const Launch& launch, size_t graph_nodes) {
  if (int position; sscanf(condition.c_str(), "position=%d", &position) == 1) {
    const ls_batch* batch;  // the first argument of every kernel of a pass
    memcpy(&batch, launch.arguments.data(), sizeof batch);
    return batch->sequences[0].context >= position;
  }
  return condition == "fast" ? !launch.safe : condition == "graph" ? graph_nodes > 8 : condition.empty();
}

}  // namespace

std::string apply_defects(Launch& launch, size_t graph_nodes) {
  const char* const listed = getenv("EMULATOR_DEFECTS");
  std::istringstream defects(listed ? listed : "");
  for (std::string defect; defects >> defect;) {
    char kernel[32], effect[16], condition[32] = "";
    sscanf(defect.c_str(), "%31[^:]:%15[^:]:%31s", kernel, effect, condition);
    if (strcmp(kernel, launch.name) || !holds(condition, launch, graph_nodes)) continue;
    if (!strcmp(effect, "partial")) launch.grid[0] = launch.grid[1] = launch.grid[2] = 1;
    if (!strcmp(effect, "fault")) return "an illegal memory access was encountered";
    if (!strcmp(effect, "abort")) fputs("Memory access fault by GPU node-1\n", stderr), abort();
    while (!strcmp(effect, "hang")) sleep(1);
  }
  return "";
}

}  // namespace emulator

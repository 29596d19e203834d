// A mixture of experts. Rows are grouped by expert, so a pass reads each chosen expert once.
#include <utility>

#include "matmul.h"
#include "vector_math.h"

namespace {

// One of a row's experts.
struct Choice {
  int expert;
  float weight;
  int group;  // of the rows that chose this expert
  int place;  // in all the groups' rows, one group after another
};

struct Group {
  int expert, first, count;
};

struct Memory {
  Choice* choices;  // [rows][used], best first
  float* hidden;    // [place][gate outputs]
  float* results;   // [place][width]
  char* inputs;     // input_bytes for each place
  size_t input_bytes, total_bytes;

  Memory(const ls_experts& op, int rows, void* workspace) {
    const size_t places = size_t(rows) * op.used;
    const uintptr_t start = reinterpret_cast<uintptr_t>(workspace);
    total_bytes = 0;
    const auto take = [&](size_t bytes) {
      return start + std::exchange(total_bytes, total_bytes + whole_lines(bytes));
    };
    input_bytes = Activations::bytes(1, std::max(op.width, op.gate.outputs), 1);
    choices = reinterpret_cast<Choice*>(take(places * sizeof(Choice)));
    hidden = reinterpret_cast<float*>(take(places * op.gate.outputs * sizeof(float)));
    results = reinterpret_cast<float*>(take(places * op.width * sizeof(float)));
    inputs = reinterpret_cast<char*>(take(places * input_bytes));
  }

  Activations input(const Group& group, int width) const {
    return {inputs + group.first * input_bytes, group.count, width, 1};
  }
};

// Top-k routing, with ties to the lowest expert, and the softmax over those. NaN logits still choose valid experts.
void route(const ls_experts& op, const float* logits, Choice* choices) {
  bool taken[LS_MAX_EXPERTS] = {};
  float total = 0;
  for (int rank = 0; rank < op.used; rank++) {
    int best = -1;
    for (int expert = 0; expert < op.experts; expert++)
      if (!taken[expert] && (best < 0 || logits[expert] > logits[best])) best = expert;
    taken[best] = true;
    choices[rank].expert = best;
    total += choices[rank].weight = std::exp(logits[best] - logits[choices[0].expert]);
  }
  for (int rank = 0; rank < op.used; rank++) choices[rank].weight /= total;
}

// Returns the number of groups.
int group_by_expert(int experts, std::span<Choice> choices, Group* groups) {
  int counts[LS_MAX_EXPERTS] = {}, group_of[LS_MAX_EXPERTS], group_count = 0;
  for (const Choice& choice : choices) counts[choice.expert]++;
  for (int expert = 0, first = 0; expert < experts; first += counts[expert++])
    if (counts[expert]) groups[group_of[expert] = group_count++] = {expert, first, 0};
  for (Choice& choice : choices) {
    Group& group = groups[choice.group = group_of[choice.expert]];
    choice.place = group.first + group.count++;
  }
  return group_count;
}

ls_matrix of_expert(ls_matrix matrix, int expert) {
  matrix.packed += expert * matrix.expert_bytes;
  if (matrix.scales) matrix.scales += expert;
  if (matrix.bias) matrix.bias += expert * matrix.outputs;
  return matrix;
}

void combine(const ls_experts& op, const Memory& memory, int row) {
  const size_t at = size_t(row) * op.width;
  float* out = op.out + at;
  for (int i = 0; i < op.width; i++) out[i] = op.add_to ? op.add_to[at + i] : 0;
  const auto add = [&](float weight, const float* result) {
    for (int i = 0; i < op.width; i++) out[i] += weight * result[i];
  };
  for (const Choice& choice : std::span(memory.choices + row * op.used, op.used))
    add(choice.weight, memory.results + size_t(choice.place) * op.width);
  if (op.shared) add(sigmoid(op.routes[size_t(row) * op.route_width + op.experts]), op.shared + at);
}

}  // namespace

size_t workspace_bytes(const ls_experts& op, int rows) { return Memory(op, rows, nullptr).total_bytes; }

void run(const ls_experts& op, const Pass& pass) {
  const Memory memory(op, pass.rows, pass.workspace);
  const int places = pass.rows * op.used, hidden = op.gate.outputs;
  pass.pool.for_each(
      pass.rows, [&](int row) { route(op, op.routes + size_t(row) * op.route_width, memory.choices + row * op.used); });
  Group groups[LS_MAX_EXPERTS];
  const int group_count = group_by_expert(op.experts, {memory.choices, size_t(places)}, groups);
  const auto for_each_panel = [&](int outputs, auto multiply) {
    const int panels = ceil_div(outputs, kPanelRows);
    pass.pool.for_each(group_count * panels, [&](int task) { multiply(groups[task / panels], task % panels); });
  };

  pass.pool.for_each(places, [&](int index) {
    const Choice& choice = memory.choices[index];
    const Group& group = groups[choice.group];
    const float* x = op.x + size_t(index / op.used) * op.width;
    memory.input(group, op.width).set_row(choice.place - group.first, x, op.norm, std::array{op.gate, op.up});
  });
  for_each_panel(hidden, [&](const Group& group, int panel) {
    const Activations input = memory.input(group, op.width);
    swiglu_panel(of_expert(op.gate, group.expert), of_expert(op.up, group.expert), op.activation, panel, input, input,
                 memory.hidden + size_t(group.first) * hidden);
  });
  pass.pool.for_each(places, [&](int index) {
    const Choice& choice = memory.choices[index];
    const Group& group = groups[choice.group];
    const float* x = memory.hidden + size_t(choice.place) * hidden;
    memory.input(group, hidden).set_row(choice.place - group.first, x, {}, std::array{op.down});
  });
  for_each_panel(op.width, [&](const Group& group, int panel) {
    project_panel(of_expert(op.down, group.expert), panel, memory.input(group, hidden), nullptr,
                  memory.results + size_t(group.first) * op.width, op.width);
  });
  pass.pool.for_each(pass.rows, [&](int row) { combine(op, memory, row); });
}

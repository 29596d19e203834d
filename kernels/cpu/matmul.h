// One panel of a matrix times a batch of activation rows. Each weight is read and unpacked once for the whole batch.
#pragma once
#include "activations.h"

// The sums of a batch stay in the L1 cache.
constexpr int kBatchRows = 64;

struct alignas(64) PanelSums {
  float rows[kBatchRows][kPanelRows];
};

// sums.rows[i] = the panel's outputs, bias included, for activation row first + i. count * input.terms is at most
// kBatchRows.
void multiply_panel(const ls_matrix& matrix, int panel, const Activations& input, int first, int count,
                    PanelSums& sums);

// One panel's columns of out[row] = activation(gate row, up row), for every row of their inputs.
void swiglu_panel(const ls_matrix& gate, const ls_matrix& up, const ls_activation& activation, int panel,
                  const Activations& input, const Activations& up_input, float* out);

// One panel's columns of out[row] = matrix row + add_to[row], whose rows are `stride` apart. add_to may be null.
void project_panel(const ls_matrix& matrix, int panel, const Activations& input, const float* add_to, float* out,
                   size_t stride);

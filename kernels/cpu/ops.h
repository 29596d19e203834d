// The ops of the CPU back end. Each gives a row the same bits whatever other rows share its pass.
#pragma once
#include <cstddef>
#include <cstdint>
#include <span>

#pragma GCC visibility push(default)
extern "C" {
#include "../abi.h"
}
#pragma GCC visibility pop

#include "../batch.h"
#include "pool.h"

struct Pass {
  ls_batch& batch;
  const int32_t& rows;  // the batch's
  ls_pool& pool;
  void* workspace;  // 64-byte aligned; keeps nothing from one op to the next

  std::span<const ls_sequence> sequences() const { return {batch.sequences, size_t(batch.sequence_count)}; }
};

void run(const ls_embed& op, const Pass& pass);
void run(const ls_project& op, const Pass& pass);
void run(const ls_swiglu& op, const Pass& pass);
void run(const ls_experts& op, const Pass& pass);
void run(const ls_rope_angles& op, const Pass& pass);
void run(const ls_write_kv& op, const Pass& pass);
void run(const ls_attend& op, const Pass& pass);
void run(const ls_delta_rule& op, const Pass& pass);
void run(const ls_commit_state& op, const Pass& pass);
void run(const ls_convolve& op, const Pass& pass);
void run(const ls_save_hidden& op, const Pass& pass);
void run(const ls_load_hidden& op, const Pass& pass);
void run(const ls_concat& op, const Pass& pass);
void run(const ls_write_index& op, const Pass& pass);
void run(const ls_select_blocks& op, const Pass& pass);
void run(const ls_normalize& op, const Pass& pass);
void run(const ls_unary& op, const Pass& pass);
void run(const ls_mix_streams& op, const Pass& pass);
void run(const ls_add_to_streams& op, const Pass& pass);
void run(const ls_gate_streams& op, const Pass& pass);
void run(const ls_dilated_conv& op, const Pass& pass);
void run(const ls_layer_norm& op, const Pass& pass);
void run(const ls_pad_heads& op, const Pass& pass);
void run(const ls_add_positions& op, const Pass& pass);
void run(const ls_embed_images& op, const Pass& pass);
void run(const ls_trim& op, const Pass& pass);
void run(const ls_propose& op, const Pass& pass);
void run(const ls_verify& op, const Pass& pass);

template <class Op>
size_t workspace_bytes(const Op&, int) {
  return 0;
}
size_t workspace_bytes(const ls_project& op, int rows);
size_t workspace_bytes(const ls_swiglu& op, int rows);
size_t workspace_bytes(const ls_experts& op, int rows);
size_t workspace_bytes(const ls_convolve& op, int rows);
size_t workspace_bytes(const ls_select_blocks& op, int rows);
size_t workspace_bytes(const ls_propose& op, int rows);
size_t workspace_bytes(const ls_verify& op, int rows);

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

// Zeros for an entry that the table lacks.
void read_entry(const ls_table& table, int32_t entry, float* values);

// The entry points that walk a list of ops.
#include <algorithm>

#include "ops.h"

namespace {

template <class Visit>
void visit_op(const ls_op& op, Visit visit) {
  switch (op.kind) {
    case LS_EMBED:
      return visit(*static_cast<const ls_embed*>(op.arguments));
    case LS_PROJECT:
      return visit(*static_cast<const ls_project*>(op.arguments));
    case LS_SWIGLU:
      return visit(*static_cast<const ls_swiglu*>(op.arguments));
    case LS_EXPERTS:
      return visit(*static_cast<const ls_experts*>(op.arguments));
    case LS_ROPE_ANGLES:
      return visit(*static_cast<const ls_rope_angles*>(op.arguments));
    case LS_WRITE_KV:
      return visit(*static_cast<const ls_write_kv*>(op.arguments));
    case LS_ATTEND:
      return visit(*static_cast<const ls_attend*>(op.arguments));
    case LS_DELTA_RULE:
      return visit(*static_cast<const ls_delta_rule*>(op.arguments));
    case LS_COMMIT_STATE:
      return visit(*static_cast<const ls_commit_state*>(op.arguments));
    case LS_CONVOLVE:
      return visit(*static_cast<const ls_convolve*>(op.arguments));
    case LS_SAVE_HIDDEN:
      return visit(*static_cast<const ls_save_hidden*>(op.arguments));
    case LS_LOAD_HIDDEN:
      return visit(*static_cast<const ls_load_hidden*>(op.arguments));
    case LS_CONCAT:
      return visit(*static_cast<const ls_concat*>(op.arguments));
    case LS_WRITE_INDEX:
      return visit(*static_cast<const ls_write_index*>(op.arguments));
    case LS_SELECT_BLOCKS:
      return visit(*static_cast<const ls_select_blocks*>(op.arguments));
    case LS_NORMALIZE:
      return visit(*static_cast<const ls_normalize*>(op.arguments));
    case LS_UNARY:
      return visit(*static_cast<const ls_unary*>(op.arguments));
    case LS_MIX_STREAMS:
      return visit(*static_cast<const ls_mix_streams*>(op.arguments));
    case LS_ADD_TO_STREAMS:
      return visit(*static_cast<const ls_add_to_streams*>(op.arguments));
    case LS_GATE_STREAMS:
      return visit(*static_cast<const ls_gate_streams*>(op.arguments));
    case LS_DILATED_CONV:
      return visit(*static_cast<const ls_dilated_conv*>(op.arguments));
    case LS_LAYER_NORM:
      return visit(*static_cast<const ls_layer_norm*>(op.arguments));
    case LS_PAD_HEADS:
      return visit(*static_cast<const ls_pad_heads*>(op.arguments));
    case LS_ADD_POSITIONS:
      return visit(*static_cast<const ls_add_positions*>(op.arguments));
    case LS_EMBED_IMAGES:
      return visit(*static_cast<const ls_embed_images*>(op.arguments));
    case LS_TRIM:
      return visit(*static_cast<const ls_trim*>(op.arguments));
    case LS_PROPOSE:
      return visit(*static_cast<const ls_propose*>(op.arguments));
    case LS_VERIFY:
      return visit(*static_cast<const ls_verify*>(op.arguments));
  }
  __builtin_trap();
}

}  // namespace

ls_pool* ls_pool_create(int32_t threads) { return ls_pool::create(threads); }

void ls_pool_destroy(ls_pool* pool) { pool->destroy(); }

int32_t ls_take_progress() { return ls_pool::take_progress(); }

size_t ls_workspace_bytes(const ls_op* ops, int32_t count, int32_t rows) {
  size_t most = 0;
  for (int i = 0; i < count; i++) visit_op(ops[i], [&](auto& op) { most = std::max(most, workspace_bytes(op, rows)); });
  return most;
}

void ls_run(ls_pool* pool, const ls_op* ops, int32_t count, ls_batch* batch, void* workspace) {
  const Pass pass{*batch, batch->rows, *pool, workspace};
  for (int i = 0; i < count; i++) {
    visit_op(ops[i], [&](auto& op) { run(op, pass); });
    if (ops[i].kind == LS_TRIM && pass.rows == 0) return;
  }
}

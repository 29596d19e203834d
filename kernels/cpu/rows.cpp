// Embedding lookup, hidden-state rings, concat, and the short convolution along rows.
#include "../formats/formats.h"
#include "vector_math.h"

void read_entry(const ls_table& table, int32_t entry, float* values) {
  if (entry < 0 || entry >= table.entries) {
    std::fill_n(values, table.width, 0.0f);
    return;
  }
  formats::Weights::with(table.type, [&]<class Format>(Format) {
    const uint8_t* row = table.tensor + entry * formats::row_bytes<Format>(table.width);
    formats::dequantize_row<Format>(row, table.grid, table.width, values);
  });
  for (int i = 0; i < table.width; i++) values[i] *= table.scale;
}

void run(const ls_embed& op, const Pass& pass) {
  pass.pool.for_each(pass.rows, [&](int row) {
    const int32_t token = token_at(pass.batch, row, op.tokens, op.context, op.filler);
    read_entry(op.table, token, op.out + size_t(row) * op.table.width);
  });
}

void run(const ls_save_hidden& op, const Pass& pass) {
  for (const ls_sequence& sequence : pass.sequences())
    for (int i = 0; i < sequence.rows; i++)
      rms_norm(op.x + size_t(sequence.first_row + i) * op.width, op.width, op.norm,
               ring_row(op.ring, sequence.slot, sequence.context + i) + op.column);
}

void run(const ls_load_hidden& op, const Pass& pass) {
  for (const ls_sequence& sequence : pass.sequences()) {
    for (int i = 0; i < sequence.rows; i++) {
      float* out = op.out + size_t(sequence.first_row + i) * op.ring.width;
      if (const int position = sequence.context + i - op.lag; position >= 0)
        std::copy_n(ring_row(op.ring, sequence.slot, position), op.ring.width, out);
      else
        std::fill_n(out, op.ring.width, 0.0f);
    }
  }
}

void run(const ls_concat& op, const Pass& pass) {
  pass.pool.for_each(pass.rows, [&](int row) {
    const size_t at = size_t(row) * op.width;
    rms_norm(op.x + at, op.width, op.norm, op.out + 2 * at);
    rms_norm(op.second + at, op.width, op.second_norm, op.out + 2 * at + op.width);
  });
}

size_t workspace_bytes(const ls_convolve& op, int rows) { return sizeof(float) * rows * op.width; }

void run(const ls_convolve& op, const Pass& pass) {
  float* const normed = static_cast<float*>(pass.workspace);
  const size_t width = op.width, groups = width / op.group_size;
  pass.pool.for_each(pass.rows,
                     [&](int row) { rms_norm(op.x + row * width, op.width, op.norm, normed + row * width); });
  pass.pool.for_each(pass.rows, [&](int row) {
    const int taps = std::min(op.taps, row - sequence_of(pass.batch, row).first_row + 1);
    float* out = op.out + row * width;
    for (size_t i = 0; i < width; i++) out[i] = op.add_to ? op.add_to[row * width + i] : 0;
    for (int tap = 0; tap < taps; tap++) {
      const float* adjustments =
          op.adjustments + size_t(row) * op.adjustment_width + op.first_adjustment + tap * groups;
      const float *base = op.base + tap * width, *earlier = normed + (row - tap) * width;
      for (size_t group = 0; group < groups; group++)
        for (size_t i = group * op.group_size; i < (group + 1) * op.group_size; i++)
          out[i] += (base[i] + adjustments[group]) * earlier[i];
    }
  });
}

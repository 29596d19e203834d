// Embedding lookup, hidden-state rings, concat, norms, unary functions, and the short convolutions along rows.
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
    for (int i = std::max(0, sequence.rows - op.ring.rows); i < sequence.rows; i++)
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
    float* const out = op.out + size_t(row) * (op.width + op.second_width);
    rms_norm(op.x + size_t(row) * op.width, op.width, op.norm, out);
    rms_norm(op.second + size_t(row) * op.second_width, op.second_width, op.second_norm, out + op.width);
  });
}

void run(const ls_normalize& op, const Pass& pass) {
  const int size = op.width / op.streams;
  pass.pool.for_each(pass.rows, [&](int row) {
    const size_t start = size_t(row) * op.width;
    for (int at = 0; at < op.width; at += size) {
      const ls_rms_norm norm{op.norm.weight ? op.norm.weight + at : nullptr, op.norm.epsilon};
      rms_norm(op.x + start + at, size, norm, op.out + start + at);
    }
    for (size_t i = start; i < start + op.width; i++)
      op.out[i] = op.scale * ((op.add_to ? op.add_to[i] : 0) + op.out[i]);
  });
}

void run(const ls_unary& op, const Pass& pass) {
  constexpr int kTaskColumns = 1 << 14;  // logits are a few very long rows
  const int tasks = ceil_div(op.out_width, kTaskColumns);
  pass.pool.for_each(tasks * output_rows(pass.batch, op.last_row), [&](int task) {
    const int row = task / tasks, first = task % tasks * kTaskColumns,
              end = std::min(op.out_width, first + kTaskColumns);
    for (int i = first; i < end; i += kLanes) {
      Floats values = load_some(op.x + size_t(row) * op.width + op.first_column + i, end - i);
      if (op.function == LS_UNARY_SILU) values = silu(values);
      if (op.function == LS_UNARY_SOFTCAP) values = op.cap * (2.0f * sigmoid(values * (2 / op.cap)) - 1.0f);
      if (op.function == LS_UNARY_GELU) values *= sigmoid(values * (kGeluLinear + kGeluCubic * values * values));
      if (op.function == LS_UNARY_GELU_ERF)
        for (int lane = 0; lane < kLanes; lane++) values[lane] *= 0.5f * std::erfc(-0.707106781f * values[lane]);
      store_some(op.out + size_t(row) * op.out_width + i, end - i, values);
    }
  });
}

void run(const ls_dilated_conv& op, const Pass& pass) {
  pass.pool.for_each(pass.rows, [&](int row) {
    const ls_sequence& sequence = sequence_of(pass.batch, row);
    const int taps = std::min(op.taps, position_of(sequence, row) / op.dilation + 1);
    const float* earlier[LS_MAX_TAPS];
    for (int tap = 0; tap < taps; tap++) earlier[tap] = earlier_row(op.x, op.recent, sequence, row, tap * op.dilation);
    for (int i = 0; i < op.width; i += kLanes) {
      const int left = op.width - i;
      Floats sum{};
      for (int tap = 0; tap < taps; tap++)
        sum = multiply_add(load_some(op.weights + tap * op.width + i, left), load_some(earlier[tap] + i, left), sum);
      const size_t at = size_t(row) * op.width + i;
      store_some(op.out + at, left, load_some(op.add_to + at, left) + silu(sum));
    }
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

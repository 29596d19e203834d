// Ops that move whole rows in and out of a pass.
#include <algorithm>

#include "../formats/formats.h"
#include "ops.h"

void run(const ls_embed& op, const Pass& pass) {
  formats::Weights::with(op.type, [&]<class Format>(Format) {
    pass.pool.for_each(pass.rows, [&](int row) {
      const int32_t token = op.tokens[pass.position + row];
      float* out = op.out + size_t(row) * op.width;
      if (token >= 0 && token < op.entries)
        formats::dequantize_row<Format>(op.table + token * formats::row_bytes<Format>(op.width), op.width, out);
      else
        std::fill_n(out, op.width, 0.0f);
    });
  });
}

void run(const ls_export& op, const Pass& pass) {
  for (int row = 0; row < pass.rows; row++)
    std::copy_n(op.x + size_t(row) * op.width, op.width,
                op.ring + size_t((pass.position + row) % op.ring_rows) * op.width);
}

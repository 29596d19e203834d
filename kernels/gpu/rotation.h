// ParoQuant's rotations of a matmul's input, fused with RMSNorm's weights and the conversion to a GEMV's f16 rows.
//
// A wave takes one group of columns of four rows. A column's four values lie together in LDS, and in each round a lane
// turns two pairs of columns. No two pairs of a round share a column, so a round needs no barrier within it.
#pragma once
#include "gemv_rows.h"

static_assert(LS_ROTATION_GROUP == 4 * 32 && LS_ROTATE_ROWS == 4);

// A lane's part of one group's transform. Making it asks for all of that, so make it before waiting for other loads.
class GroupRotation {
 public:
  LS_DEVICE explicit GroupRotation(const ls_rotation& rotation)
      : scales_(*at_byte<Floats4>(rotation.scales, 16u * lane_id())) {
    LS_UNROLL for (int round = 0; round < LS_ROTATION_ROUNDS; round++) {
      pairs_[round] = *at_byte<u32>(rotation.pairs[round], 4u * lane_id());
      turns_[round] = *at_byte<Floats4>(rotation.turns[round], 16u * lane_id());
    }
    keep_order();
  }

  // `rows` has the lane's four consecutive columns of each.
  LS_DEVICE void apply(float (&rows)[LS_ROTATE_ROWS][4]) const {
    LS_SHARED Floats4 columns[LS_ROTATION_GROUP];
    Floats4* const own = columns + 4 * lane_id();
    LS_UNROLL for (int i = 0; i < 4; i++) {
      own[i] =
          Floats4{rows[0][i] * scales_[i], rows[1][i] * scales_[i], rows[2][i] * scales_[i], rows[3][i] * scales_[i]};
    }
    LS_UNROLL for (int round = 0; round < LS_ROTATION_ROUNDS; round++) {
      wave_barrier();
      const auto column = [&](int i) -> Floats4& { return columns[pairs_[round] >> 8 * i & 255]; };
      const Floats4 before[4] = {column(0), column(1), column(2), column(3)};
      LS_UNROLL for (int i = 0; i < 4; i++) {
        const float cosine = turns_[round][i & 2], sine = i % 2 ? -turns_[round][i | 1] : turns_[round][i | 1];
        Floats4 after;
        LS_UNROLL for (int row = 0; row < LS_ROTATE_ROWS; row++) {
          after[row] = multiply_add(before[i ^ 1][row], sine, before[i][row] * cosine);
        }
        column(i) = after;
      }
    }
    wave_barrier();
    LS_UNROLL for (int i = 0; i < 4 * LS_ROTATE_ROWS; i++) rows[i % 4][i / 4] = own[i / 4][i % 4];
  }

 private:
  Floats4 scales_, turns_[LS_ROTATION_ROUNDS];
  u32 pairs_[LS_ROTATION_ROUNDS];
};

// Grid: groups of columns, fours of rows, segments. A segment without a rotation gets a plain copy.
LS_KERNEL(32) void rotate_rows(const rotate_rows_arguments args) {
  const int count = load_uniform(&args.batch->rows) * args.pairs_per_row, first = group_y() * LS_ROTATE_ROWS;
  if (first >= count) return;
  const int column = group_x() * LS_ROTATION_GROUP + 4 * lane_id(), segment = group_z();
  Floats4 x[LS_ROTATE_ROWS], weights{1, 1, 1, 1};
  LS_UNROLL for (int row = 0; row < LS_ROTATE_ROWS; row++) {
    x[row] = *at_byte<Floats4>(args.x + u64(lesser(first + row, count - 1)) * args.width, 4u * column);
  }
  if (args.norm_weight) weights = *at_byte<Floats4>(args.norm_weight, 4u * column);

  float rows[LS_ROTATE_ROWS][4];
  const auto weigh = [&] {
    LS_UNROLL for (int i = 0; i < 4 * LS_ROTATE_ROWS; i++) rows[i / 4][i % 4] = x[i / 4][i % 4] * weights[i % 4];
  };
  if (const ls_rotation* table = args.rotations[segment]) {
    const GroupRotation rotation(table[group_x()]);
    weigh();
    rotation.apply(rows);
  } else {
    weigh();
  }

  const GemvRowWriter<4> writer(args.for_gemv, column);
  LS_UNROLL for (int i = 0; i < LS_ROTATE_ROWS; i++) {
    const int row = first + i, place = segment * args.segment_rows + row;
    if (row >= count) break;
    if (args.for_gemv.fragments) writer.write(place, rows[i], true);
    if (args.out) {
      *reinterpret_cast<Floats4*>(args.out + u64(place) * args.width + column) =
          Floats4{rows[i][0], rows[i][1], rows[i][2], rows[i][3]};
    }
    if (args.squares && segment == 0) {
      float squares = 0;
      LS_UNROLL for (int j = 0; j < 4; j++) squares = multiply_add(x[i][j], x[i][j], squares);
      squares = wave_sum<16>(squares);
      if (lane_id() % 16 == 0) args.squares[u32(row * args.width + column) / formats::kUnitValues] = squares;
    }
  }
}

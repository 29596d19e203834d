#include "matmul.h"

#include <algorithm>
#include <atomic>

#include "float_gemm.h"

namespace {

std::atomic<ls_reading> one_row_reading{{kPanelTiles, 768}}, several_rows_reading{{kPanelTiles, 768}};

constexpr int kTileVectors = kTileRows / kLanes;
// Activation rows whose sums are in registers at once: the most that fit, and a block of a larger batch.
constexpr int kFewRows = kTileVectors <= 2 ? 6 : 1, kBlockRows = 4;

// One slice of a tile, as it lies in memory: weight = scale * code + offset.
template <class Format>
struct PackedSlice {
  using Tile = TileBlock<Format>;
  static constexpr int kGroups = kSliceValues / Format::kGroup;

  const uint8_t *halves, *smalls, *lines;  // its block, and its own part of the block's scales and of its codes
  Words table;                             // of level + kZero

  LS_INLINE PackedSlice(const uint8_t* block, int slice, Words table)
      : halves(block),
        smalls(block + slice * kGroups * kTileRows),
        lines(block + Tile::kCodesAt + slice * Tile::kSliceBytes),
        table(table) {
    keep_as_base(halves);
    if constexpr (Tile::kSmalls > 0) keep_as_base(smalls);
    keep_as_base(lines);
  }

  LS_INLINE Words codes(int step, int vector) const {
    Words codes{};
    LS_UNROLL for (int i = 0; i < Tile::kPieces.count; i++) {
      const formats::Piece piece = Tile::kPieces.list[i];
      if (piece.step != step) continue;
      const Words line = load<Words>(lines + piece.line * kLineBytes + vector * sizeof(Words));
      const int shift = piece.line_bit - piece.code_bit;
      codes |= (shift >= 0 ? line >> shift : line << -shift) & mask_in_each_byte(piece.code_bit, piece.bits);
    }
    if constexpr (Format::kHasTable) return look_up(table, codes);
    return codes;
  }

  LS_INLINE Floats scale(int group, int vector) const { return factor(0, Tile::kSmallAt, group, vector); }

  LS_INLINE Floats offset(int group, int vector) const {
    static_assert(!Format::kHasMinimum || Format::kZero == 0);
    if constexpr (Format::kHasMinimum) return factor(Tile::kHalfMinAt, Tile::kSmallMinAt, group, vector);
    return scale(group, vector) * float(-Format::kZero);
  }

 private:
  LS_INLINE Floats factor(int halves_at, int smalls_at, int group, int vector) const {
    const int lane = vector * kLanes, at = group * kTileRows + lane;
    using enum formats::Scales;
    if constexpr (Format::kScales == kHalf) return load_halves(halves + halves_at + 2 * lane);
    const Ints small = load_widened_i8(smalls + smalls_at + at);
    if constexpr (Format::kScales == kPowerOfTwo) return Floats((Words(small) & 255) << 23);
    // An f16 has its exponent 112 lower than an fp32, and its subnormals lack the leading one.
    if constexpr (Format::kScales == kByteFloat)
      return small < 8 ? to_floats(small) * 0x1p-17f : Floats((small << 20) + (112 << 23));
    return load_halves(halves + halves_at + 2 * lane) * to_floats(small);
  }
};

// The same, unpacked once for many rows.
template <class Format>
class UnpackedSlice {
 public:
  static constexpr int kGroups = PackedSlice<Format>::kGroups;

  LS_INLINE explicit UnpackedSlice(const PackedSlice<Format>& packed) {
    LS_UNROLL for (int vector = 0; vector < kTileVectors; vector++) {
      LS_UNROLL for (int step = 0; step < kSliceSteps; step++) codes_[step][vector] = packed.codes(step, vector);
      LS_UNROLL for (int group = 0; group < kGroups; group++) {
        scales_[group][vector] = packed.scale(group, vector);
        offsets_[group][vector] = packed.offset(group, vector);
      }
    }
  }

  LS_INLINE Words codes(int step, int vector) const { return codes_[step][vector]; }
  LS_INLINE Floats scale(int group, int vector) const { return scales_[group][vector]; }
  LS_INLINE Floats offset(int group, int vector) const { return offsets_[group][vector]; }

 private:
  Words codes_[kSliceSteps][kTileVectors];
  Floats scales_[kGroups][kTileVectors], offsets_[kGroups][kTileVectors];
};

// Adds a slice's products to the sums of some rows. A row's arithmetic is the same for every Rows and either Slice.
template <class Format, int Rows, class Slice>
LS_INLINE void add_products(const Slice& weights, const ActivationSlice* inputs, float* sums) {
  constexpr int steps = kSliceSteps / Slice::kGroups;
  LS_UNROLL for (int group = 0; group < Slice::kGroups; group++) {
    QuadSum<Format::kHasTable ? 2 * Format::kZero : (1 << Format::kBits) - 1> dots[Rows][kTileVectors];
    LS_UNROLL for (int step = 0; step < steps; step++) {
      Words codes[kTileVectors];
      LS_UNROLL for (int vector = 0; vector < kTileVectors; vector++) {
        codes[vector] = weights.codes(group * steps + step, vector);
        keep_in_register(codes[vector]);
      }
      LS_UNROLL for (int row = 0; row < Rows; row++) {
        const Ints quad = Ints{} + load<int32_t>(inputs[row].values + 4 * (group * steps + step));
        LS_UNROLL for (int vector = 0; vector < kTileVectors; vector++) dots[row][vector].add(step, codes[vector],
                                                                                              quad);
      }
    }
    Floats scales[kTileVectors], offsets[kTileVectors];
    LS_UNROLL for (int vector = 0; vector < kTileVectors; vector++) {
      scales[vector] = weights.scale(group, vector);
      offsets[vector] = weights.offset(group, vector);
    }
    LS_UNROLL for (int row = 0; row < Rows; row++) {
      const Floats input_scale = splat(inputs[row].scale);
      const Floats input_sum = splat(Slice::kGroups == 1 ? inputs[row].sum : inputs[row].half_sums[group]);
      LS_UNROLL for (int vector = 0; vector < kTileVectors; vector++) {
        float* sum = sums + row * kPanelRows + vector * kLanes;
        const Floats dot = to_floats(dots[row][vector].total(steps));
        store(sum, multiply_add(multiply_add(dot, scales[vector], offsets[vector] * input_sum), input_scale,
                                load<Floats>(sum)));
      }
    }
  }
}

// Calls use(slice, its activations, its tile's sums) across a panel, interleaving one tile for each memory stream.
template <class Format, class Use>
__attribute__((noinline)) void for_each_slice(const ls_matrix& matrix, Words table, int panel, const Activations& input,
                                              int first, ls_reading reading, PanelSums& sums, Use use) {
  using Tile = TileBlock<Format>;
  constexpr int bytes_per_slice = Tile::kBytes / Tile::kSlices;
  const PanelPlaces places = panel_places<Format>(matrix.outputs, input.width);
  const auto [streams, prefetch_bytes] = reading;
  const size_t input_stride = input.rows * input.terms;
  for (int first_tile = 0; first_tile < kPanelTiles; first_tile += streams) {
    const uint8_t* blocks = matrix.packed + places.offset(panel, first_tile);
    const ActivationSlice* inputs = input.slices + first * input.terms;
    float *const first_sums = sums.rows[0] + first_tile * kTileRows, *const end_sums = first_sums + streams * kTileRows;
    for (const uint8_t* const end = blocks + places.tile_bytes; blocks < end; blocks += Tile::kBytes) {
      LS_ROLLED for (int slice = 0; slice < Tile::kSlices; slice++, inputs += input_stride) {
        const uint8_t* block = blocks;
        LS_ROLLED for (float* out = first_sums; out < end_sums; out += kTileRows, block += places.quarter_bytes) {
          const uint8_t* ahead = block + Tile::kCodesAt + slice * bytes_per_slice + prefetch_bytes;
          keep_as_base(ahead);
          LS_UNROLL for (int byte = 0; byte < bytes_per_slice; byte += 64) __builtin_prefetch(ahead + byte);
          use(PackedSlice<Format>(block, slice, table), inputs, out);
        }
      }
    }
  }
}

// Each code goes from its line straight into the products of all the rows.
template <class Format, int Rows>
struct FewRows {
  LS_INLINE void operator()(const PackedSlice<Format>& packed, const ActivationSlice* inputs, float* sums) const {
    add_products<Format, Rows>(packed, inputs, sums);
  }
};

template <class Format>
struct ManyRows {
  static constexpr int kRowsWorthUnpacking = Format::kBits > 4 ? 8 : 12;
  int count;

  LS_INLINE void operator()(const PackedSlice<Format>& packed, const ActivationSlice* inputs, float* sums) const {
    const int odd = count % kBlockRows;
    if (odd == 1)
      add_products<Format, 1>(packed, inputs, sums);
    else if (odd == 2)
      add_products<Format, 2>(packed, inputs, sums);
    else if (odd == 3)
      add_products<Format, 3>(packed, inputs, sums);
    const auto add_rest = [&](const auto& weights) __attribute__((always_inline)) {
      LS_ROLLED for (int row = odd; row < count; row += kBlockRows)
          add_products<Format, kBlockRows>(weights, inputs + row, sums + row * kPanelRows);
    };
    if (Format::kBits < 8 && count >= kRowsWorthUnpacking)
      add_rest(UnpackedSlice<Format>(packed));
    else
      add_rest(packed);
  }
};

// Calls visit(the way to multiply this many rows).
template <class Format, int Rows = 1, class Visit>
LS_INLINE void with_rows(int count, Visit visit) {
  if constexpr (Rows > kFewRows)
    visit(ManyRows<Format>{count});
  else if (count == Rows)
    visit(FewRows<Format, Rows>{});
  else
    with_rows<Format, Rows + 1>(count, visit);
}

template <class Format>
void multiply_quantized(const ls_matrix& matrix, Words table, int panel, const Activations& input, int first, int count,
                        PanelSums& sums) {
  const ls_reading reading = (count == 1 ? one_row_reading : several_rows_reading).load(std::memory_order_relaxed);
  with_rows<Format>(count * input.terms,
                    [&](auto use) { for_each_slice<Format>(matrix, table, panel, input, first, reading, sums, use); });
  if (input.terms == 2)
    for (int row = 0; row < count; row++)
      for (int i = 0; i < kPanelRows; i++) sums.rows[row][i] = sums.rows[2 * row][i] + sums.rows[2 * row + 1][i];
}

template <class Format>
constexpr std::array<uint8_t, sizeof(Words)> kUnsignedLevels = [] {
  std::array<uint8_t, sizeof(Words)> table{};
  for (size_t i = 0; i < table.size(); i++) table[i] = uint8_t(Format::kLevels[i % 16] + Format::kZero);
  return table;
}();

template <class Format>
void multiply_floats(const ls_matrix& matrix, int panel, const Activations& input, int first, int count,
                     PanelSums& sums) {
  constexpr int kDepth = 64;  // this much of the panel stays in the L1 cache for all the rows
  const auto* panels = reinterpret_cast<const typename Format::Stored*>(matrix.packed);
  const Strided<const typename Format::Stored> weights{panels + size_t(panel) * kPanelRows * input.width, kPanelRows};
  const Strided<const float> rows{input.floats, size_t(input.width)};
  for (int k = 0; k < input.width; k += kDepth) {
    const int depth = std::min(kDepth, input.width - k);
    float_gemm<Format>(rows.from(first, k), weights.from(k, 0), {sums.rows[0], kPanelRows}, count, kPanelRows, depth,
                       {weights.row(k + depth), size_t(depth) * kPanelRows * Format::kBytes});
  }
}

}  // namespace

void ls_set_readings(ls_reading one_row, ls_reading several_rows) {
  one_row_reading = one_row;
  several_rows_reading = several_rows;
}

void multiply_panel(const ls_matrix& matrix, int panel, const Activations& input, int first, int count,
                    PanelSums& sums) {
  std::memset(sums.rows, 0, count * input.terms * sizeof sums.rows[0]);
  float scale = matrix.scales ? matrix.scales[0] : 1;
  formats::Weights::with(matrix.type, [&]<class Format>(Format) {
    if constexpr (formats::kIsFloat<Format>) {
      multiply_floats<Format>(matrix, panel, input, first, count, sums);
    } else {
      const Words table = load<Words>(kUnsignedLevels<Format>.data());
      multiply_quantized<typename Format::Layout>(matrix, table, panel, input, first, count, sums);
      scale *= Format::kUnit;
    }
  });
  if (scale != 1)
    for (int row = 0; row < count; row++)
      for (float& sum : sums.rows[row]) sum *= scale;
  if (!matrix.bias) return;
  const int outputs = std::min(kPanelRows, matrix.outputs - panel * kPanelRows);
  for (int row = 0; row < count; row++)
    for (int i = 0; i < outputs; i++) sums.rows[row][i] += matrix.bias[panel * kPanelRows + i];
}

#include "matmul.h"

#include <algorithm>

#include "float_gemm.h"

namespace {

constexpr int kPrefetchBytes = 768;

// A slice of kLanes rows of the matrix, ready in registers: weight = scale * code + offset.
template <class Format>
struct Slice {
  using Tile = TileBlock<Format>;
  static constexpr int kGroups = kSliceValues / Format::kGroup;

  Words codes[kSliceSteps] = {};
  Floats scales[kGroups], offsets[kGroups];

  LS_INLINE Slice(const uint8_t* block, int slice, int lane) {
    const uint8_t* lines = block + Tile::kCodesAt + slice * Tile::kSliceBytes + 4 * lane;
    LS_UNROLL for (int i = 0; i < Tile::kPieces.count; i++) {
      const Piece piece = Tile::kPieces.list[i];
      const Words line = load<Words>(lines + piece.line * kLineBytes);
      const int shift = piece.line_bit - piece.code_bit;
      codes[piece.step] |=
          (shift >= 0 ? line >> shift : line << -shift) & mask_in_each_byte(piece.code_bit, piece.bits);
    }
    LS_UNROLL for (int i = 0; i < kGroups; i++) {
      const int at = (slice * kGroups + i) * kTileRows + lane, half_at = 2 * (Tile::kTwoLevel ? lane : at);
      scales[i] = load_halves(block + half_at);
      if constexpr (Tile::kTwoLevel) scales[i] *= to_floats(load_widened_i8(block + Tile::kSmallAt + at));
      if constexpr (Format::kHasMinimum) {
        static_assert(Format::kZero == 0);
        offsets[i] = load_halves(block + Tile::kHalfMinAt + half_at);
        if constexpr (Tile::kTwoLevel) offsets[i] *= -to_floats(load_widened_i8(block + Tile::kSmallMinAt + at));
      } else {
        offsets[i] = scales[i] * float(-Format::kZero);
      }
    }
  }

  LS_INLINE Floats add_product(const ActivationSlice& input, Floats sum) const {
    constexpr int steps = kSliceSteps / kGroups, max_code = (1 << Format::kBits) - 1;
    Floats product;
    LS_UNROLL for (int i = 0; i < kGroups; i++) {
      const Floats input_sum = splat(kGroups == 1 ? input.sum : input.half_sums[i]);
      product = i == 0 ? offsets[i] * input_sum : multiply_add(offsets[i], input_sum, product);
      const Ints dot = dot_quads<max_code, steps>(codes + i * steps, input.values + 4 * i * steps);
      product = multiply_add(to_floats(dot), scales[i], product);
    }
    return multiply_add(product, splat(input.scale), sum);
  }
};

// Single is the same arithmetic with the row loop gone, which lets unpacking and multiplying overlap.
template <class Format, bool Single>
__attribute__((noinline)) void multiply_quantized(const ls_matrix& matrix, int panel, const Activations& input,
                                                  int first, int count, PanelSums& sums) {
  using Tile = TileBlock<Format>;
  constexpr int bytes_per_slice = Tile::kBytes / Tile::kSlices;
  const PanelPlaces places = panel_places<Format>(matrix.outputs, input.width);
  const uint8_t* blocks = matrix.packed + places.offset(panel, 0);
  const uint8_t* const end = blocks + places.tile_bytes;
  const ActivationSlice* inputs = input.slices + first;
  const size_t input_stride = input.rows;
  for (; blocks < end; blocks += Tile::kBytes) {
    for (int slice = 0; slice < Tile::kSlices; slice++, inputs += input_stride) {
      for (int tile = 0; tile < kPanelTiles; tile++) {
        const uint8_t* block = blocks + tile * places.quarter_bytes;
        LS_UNROLL for (int byte = 0; byte < bytes_per_slice; byte += 64) {
          __builtin_prefetch(block + Tile::kCodesAt + slice * bytes_per_slice + kPrefetchBytes + byte);
        }
        LS_UNROLL for (int lane = 0; lane < kTileRows; lane += kLanes) {
          const Slice<Format> weights(block, slice, lane);
          for (int row = 0; row < (Single ? 1 : count); row++) {
            float* sum = &sums.rows[row][tile * kTileRows + lane];
            store(sum, weights.add_product(inputs[row], load<Floats>(sum)));
          }
        }
      }
    }
  }
}

template <class Format>
void multiply_floats(const ls_matrix& matrix, int panel, const Activations& input, int first, int count,
                     PanelSums& sums) {
  constexpr int kDepth = 64;  // this much of the panel stays in the first-level cache for all the rows
  const auto* panels = reinterpret_cast<const typename Format::Stored*>(matrix.packed);
  const Strided<const typename Format::Stored> weights{panels + size_t(panel) * kPanelRows * input.width, kPanelRows};
  const Strided<const float> rows{input.floats, size_t(input.width)};
  for (int k = 0; k < input.width; k += kDepth)
    float_gemm<Format>(rows.from(first, k), weights.from(k, 0), {sums.rows[0], kPanelRows}, count, kPanelRows,
                       std::min(kDepth, input.width - k));
}

}  // namespace

void multiply_panel(const ls_matrix& matrix, int panel, const Activations& input, int first, int count,
                    PanelSums& sums) {
  std::memset(sums.rows, 0, count * sizeof sums.rows[0]);
  formats::Weights::with(matrix.type, [&]<class Format>(Format) {
    if constexpr (formats::kIsFloat<Format>)
      multiply_floats<Format>(matrix, panel, input, first, count, sums);
    else if (count == 1)
      multiply_quantized<Format, true>(matrix, panel, input, first, count, sums);
    else
      multiply_quantized<Format, false>(matrix, panel, input, first, count, sums);
  });
  if (!matrix.bias) return;
  const int outputs = std::min(kPanelRows, matrix.outputs - panel * kPanelRows);
  for (int row = 0; row < count; row++)
    for (int i = 0; i < outputs; i++) sums.rows[row][i] += matrix.bias[panel * kPanelRows + i];
}

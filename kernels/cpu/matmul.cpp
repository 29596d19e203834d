#include "matmul.h"

#include <algorithm>
#include <atomic>

#include "float_gemm.h"
#include "slice_products.h"

namespace {

std::atomic<ls_reading> one_row_reading{{kPanelTiles, 768}}, several_rows_reading{{kPanelTiles, 768}};

// Activation rows whose sums are in registers at once: the most that fit, and a block of a larger batch.
constexpr int kFewRows = kLanes == 16 && !kSumsInShorts ? 8 : kStripVectors == 2 ? 6 : 1, kBlockRows = 4;

// Each code goes from its line straight into the products of the first rows. With Blocks, whole blocks
// of rows follow, and find it unpacked.
template <class Format, int FirstRows, bool Blocks>
LS_INLINE void add_slice(PackedSlice<Format> packed, const ActivationSlice* inputs, size_t input_stride, int count,
                         float* sums) {
  constexpr bool keeps = Blocks && Format::kBits < 8;
  UnpackedSlice<Format> unpacked, *kept = &unpacked;
  if constexpr (keeps) {
    keep_as_base(kept);
    add_products<Format, FirstRows>(typename UnpackedSlice<Format>::Filler{packed, *kept}, inputs, sums);
  } else {
    add_products<Format, FirstRows>(packed, inputs, sums);
  }
  if constexpr (!Blocks) return;
  const ActivationSlice* const end = inputs + count;
  inputs += FirstRows, sums += FirstRows * kPanelRows;
  LS_ROLLED for (; inputs < end; inputs += kBlockRows, sums += kBlockRows * kPanelRows) {
    keep_as_base(inputs), keep_as_base(sums);
    // A long prefill's activations outgrow the L2 cache, and the processor does not foresee the jump to the next slice.
    LS_UNROLL for (size_t byte = 0; byte < kBlockRows * sizeof *inputs; byte += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(inputs + input_stride - FirstRows) + byte);
    }
    if constexpr (keeps) {
      keep_as_base(kept);
      add_products<Format, kBlockRows>(*kept, inputs, sums);
    } else {
      keep_as_base(packed.lines), keep_as_base(packed.halves);
      add_products<Format, kBlockRows>(packed, inputs, sums);
    }
  }
}

// What the sums of a panel are counted in, where they follow the scale of the block that is being read.
template <class Format>
struct BlockUnits {
  alignas(64) float scales[kPanelRows] = {};
  alignas(64) float minimums[kPanelRows];  // as PackedSlice takes them

  // For the strip that starts at `output`. Packing leaves no scale of zero, except past the end of the matrix.
  LS_INLINE void enter(StripPointer block, size_t output, int count, PanelSums& sums) {
    Floats carries[kStripVectors];
    LS_UNROLL for (int lane = 0; lane < kStripRows; lane += kLanes) {
      const uint8_t* const halves = block.at(lane / kLanes, 2);
      const Floats scale = load_halves(halves), inverse = 1 / scale;
      carries[lane / kLanes] = load<Floats>(scales + output + lane) * inverse;
      store(scales + output + lane, scale);
      if constexpr (Format::kHasMinimum) {
        const Floats minimum = load_halves(halves + TileBlock<Format>::kHalfMinAt);
        store(minimums + output + lane, minimum * (1.0f / kSumUnit) * inverse);
      }
    }
    LS_ROLLED for (int row = 0; row < count; row++) {
      LS_UNROLL for (int vector = 0; vector < kStripVectors; vector++) {
        float* const sum = sums.rows[row] + output + vector * kLanes;
        store(sum, load<Floats>(sum) * carries[vector]);
      }
    }
  }

  LS_INLINE void leave(int count, PanelSums& sums) const {
    for (int row = 0; row < count; row++)
      for (int i = 0; i < kPanelRows; i++) sums.rows[row][i] *= scales[i];
  }
};

// Goes across a panel a slice at a time, interleaving one tile for each memory stream. `first` and `count` are in
// terms.
template <class Format, int FirstRows, bool Blocks>
__attribute__((noinline)) void add_panel(const ls_matrix& matrix, Words table, int panel, const Activations& input,
                                         int first, int count, ls_reading reading, PanelSums& sums) {
  using Tile = TileBlock<Format>;
  constexpr bool in_block_units = Scaling<Format>::kInBlockUnits;
  constexpr int bytes_per_slice = Tile::kBytes / Tile::kSlices;
  if constexpr (!Blocks) count = FirstRows;
  const PanelPlaces places = panel_places<Format>(matrix.outputs, input.width);
  const size_t tile_stride = places.quarter_bytes, strip_stride = kStripTiles * tile_stride;
  const auto [streams, prefetch_bytes] = reading;
  const size_t input_stride = input.rows * input.terms;
  BlockUnits<Format> units;
  for (int first_tile = 0; first_tile < kPanelTiles; first_tile += streams) {
    const uint8_t* blocks = matrix.packed + places.offset(panel, first_tile);
    const ActivationSlice* inputs = input.slices + first;
    const size_t first_output = first_tile * kTileRows, end_output = first_output + streams * kTileRows;
    for (const uint8_t* const end = blocks + places.tile_bytes; blocks < end; blocks += Tile::kBytes) {
      if constexpr (in_block_units) {
        const uint8_t* block = blocks;
        LS_ROLLED for (size_t i = first_output; i < end_output; i += kStripRows, block += strip_stride) {
          units.enter({block, tile_stride}, i, count, sums);
        }
      }
      LS_ROLLED for (int slice = 0; slice < Tile::kSlices; slice++, inputs += input_stride) {
        const uint8_t* block = blocks;
        LS_ROLLED for (size_t i = first_output; i < end_output; i += kStripRows, block += strip_stride) {
          StripPointer ahead(block + Tile::kCodesAt + slice * bytes_per_slice + prefetch_bytes, tile_stride);
          keep_as_base(ahead), keep_as_base(inputs);
          LS_UNROLL for (const uint8_t* tile : ahead.tiles) {
            LS_UNROLL for (int byte = 0; byte < bytes_per_slice; byte += 64) __builtin_prefetch(tile + byte);
          }
          add_slice<Format, FirstRows, Blocks>({block, tile_stride, slice, units.minimums + i, table}, inputs,
                                               input_stride, count, sums.rows[0] + i);
        }
      }
    }
  }
  if constexpr (in_block_units) units.leave(count, sums);
}

// By FirstRows: from 1, or from 2 with Blocks, since a lone row is the slowest.
template <class Format, bool Blocks, int... Index>
constexpr auto add_panels(std::integer_sequence<int, Index...>) {
  return std::array{&add_panel<Format, Index + 1 + Blocks, Blocks>...};
}

template <class Format>
void multiply_quantized(const ls_matrix& matrix, Words table, int panel, const Activations& input, int first, int count,
                        PanelSums& sums) {
  const ls_reading reading = (count == 1 ? one_row_reading : several_rows_reading).load(std::memory_order_relaxed);
  constexpr auto few = add_panels<Format, false>(std::make_integer_sequence<int, kFewRows>{});
  constexpr auto many = add_panels<Format, true>(std::make_integer_sequence<int, kBlockRows>{});
  const int terms = count * input.terms;
  (terms <= kFewRows ? few[terms - 1] : many[(terms - 2) % kBlockRows])(matrix, table, panel, input,
                                                                        first * input.terms, terms, reading, sums);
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

// The arguments of the matmuls and of experts. arguments.h has the conventions.
#pragma once
#include "../abi.h"

// A wave of a GEMM adds 16 outputs to its workgroup's tile, and LS_GEMM_WAVE_ROWS rows.
enum { LS_GEMM_WAVES = 8, LS_SMALL_GEMM_WAVES = 4, LS_GEMM_WAVE_ROWS = 32 };
enum { LS_CONVERT_ROWS = 4, LS_CONVERT_THREADS = 1024 };
enum { LS_GEMV_ROWS = 64, LS_PICK_THREADS = 1024 };

// Up to 16 of the (row, rank) pairs that chose one expert, each as row * used + rank.
typedef struct {
  int32_t expert;
  int32_t count;
  int64_t offset;  // of the expert's weights from where its number puts them: 0, unless they are in a cache
  int32_t pairs[LS_TILE_ROWS];
} expert_tile;

typedef struct {
  int64_t offset;  // of its place on the card, from its layer's slots
  int32_t expert;
} expert_copy;

typedef struct {
  int32_t count;
  expert_copy list[LS_MAX_EXPERTS];
} expert_copies;

// Copies the same part of each listed expert's record from the host. A record is the gate, up and down matrices.
typedef struct {
  const expert_copies* copies;
  const uint8_t* records;
  uint8_t* slots;
  uint32_t record_bytes;
  int32_t first_piece;  // each is LS_FETCH_PIECE_BYTES
  int32_t pieces;
  int32_t groups;  // that share the work
} expert_fetch;

typedef struct {
  int32_t gated;  // the two segments are a gate and its up projection, and do not lie side by side
  int32_t segment_count;
  int32_t segment_rows;  // segment i takes the input's rows from i times this on. It is 0 unless their rotations differ
  ls_matrix segments[LS_MAX_SEGMENTS];
  const float* add_to;
  float* out;
  int32_t out_width;
  ls_activation activation;  // if gated
} matmul_outputs;

typedef struct {
  const float* x;
  int32_t width;
  ls_rms_norm norm;
  float norm_bound;  // no weight of the norm is larger
  int32_t segment_rows;
} matmul_inputs;

enum { LS_GEMV_MOST_WAVES = 16, LS_PREPARE_GEMV_VALUES = 512 };

// Rows as a GEMV reads them. A unit is 64 columns, and a block is LS_GEMV_ROWS rows. As a kernel's `for_gemv`, it is a
// second form in which that kernel writes its output, unless it is all zeros.
typedef struct {
  uint8_t* fragments;  // [tile][unit][step][slice][row of a tile] of 8 halves
  uint8_t* exponents;  // [block][unit][row % 16][row / 16]: of the scales
  float* squares;      // [row][unit], without the norm's weights; only with a norm
  int32_t width;
  int32_t tile_shift;  // a tile has 2^this rows: 16, or 1 if a workgroup's rows are scattered
  ls_rms_norm norm;
} gemv_rows;

typedef struct {
  const ls_batch* batch;
  const float* x;
  int32_t last_row;
  gemv_rows for_gemv;
} prepare_gemv_arguments;

enum { LS_ROTATE_ROWS = 4 };  // of a wave

// Writes a copy of x for each segment, times the norm's weights and rotated, as `out` or `for_gemv`.
typedef struct {
  const ls_batch* batch;
  const float* x;
  int32_t width;
  int32_t pairs_per_row;  // x has this many rows for each of the pass
  const float* norm_weight;
  float* squares;  // of x, as in a gemv_rows; only with a norm
  const ls_rotation* rotations[LS_MAX_SEGMENTS];
  int32_t segment_rows;
  float* out;
  gemv_rows for_gemv;  // without a norm
} rotate_rows_arguments;

typedef struct {
  const ls_batch* batch;
  const expert_tile* tiles;  // if given, outputs have a row for each pair
  int32_t pairs_per_input;
  int32_t last_row;
  int32_t waves;  // of a workgroup
  gemv_rows inputs;
  matmul_outputs outputs;  // whose `out` may be null
  gemv_rows for_gemv;      // only of one segment, or of a gated pair
  expert_fetch fetch;      // this and the next two are for gemv_fetching alone
  int32_t fetching_rows;   // of its grid
  int32_t panels;
} gemv_arguments;
typedef gemv_arguments gemv_fetching_arguments;
typedef gemv_arguments gemv_deep_arguments;
typedef gemv_arguments gemv_cached_arguments;
typedef gemv_arguments gemv_64_arguments;

typedef struct {
  const ls_batch* batch;
  const float* estimates;  // [row][panel][64]
  int32_t panels;
  int32_t last_row;
  expert_tile* tiles;  // [row][pick]
} pick_panels_arguments;

typedef struct {
  const ls_batch* batch;
  matmul_inputs inputs;
  uint32_t* fragments;  // [16 rows][unit][step][lane] of 8 halves
  float* row_scales;
} convert_rows_arguments;

typedef struct {
  const ls_batch* batch;
  int32_t width;
  const uint32_t* fragments;
  const float* row_scales;
  matmul_outputs outputs;
} gemm_f16_arguments;
typedef gemm_f16_arguments gemm_f16_small_arguments;

typedef convert_rows_arguments quantize_rows_arguments;  // whose fragments are of bytes

// A slot is one panel of one part, as [panel][part].
typedef struct {
  const ls_batch* batch;
  int32_t width;
  int32_t slots;
  uint32_t* weights;     // [slot][tile][stage][step][lane] of 16 bytes
  float* weight_scales;  // [slot][64]
  matmul_outputs outputs;
} quantize_weights_arguments;

typedef struct {
  const ls_batch* batch;
  int32_t width;
  const uint32_t* fragments;
  const float* row_scales;
  const uint32_t* weights;
  const float* weight_scales;
  matmul_outputs outputs;
  int32_t row_groups;  // the grid's workgroups beyond these, along x, each take a slot of `next`
  int32_t output_groups;
  quantize_weights_arguments next;  // of a later matmul
} gemm_int8_arguments;
typedef gemm_int8_arguments gemm_int8_small_arguments;

typedef struct {
  const ls_batch* batch;
  const float* routes;
  int32_t route_width;
  int32_t experts;
  int32_t used;
  int32_t* chosen;  // [pair]
  float* weights;   // [pair]
  expert_tile* tiles;
  int32_t tile_count;
} route_arguments;

typedef struct {
  const ls_batch* batch;
  ls_experts op;
  const float* weights;
  const float* results;  // [pair][width]
  gemv_rows for_gemv;
} combine_experts_arguments;

// ---- Experts in the host's memory ----

enum { LS_FETCH_WAVES = 8, LS_FETCH_PIECE_BYTES = 2048, LS_HISTORY_TOKENS = 8192 };

// All zeros is an empty cache.
typedef struct {
  uint32_t occupants[LS_MAX_EXPERTS];  // of each slot: 1 + its expert
  float heat[LS_MAX_EXPERTS];          // of each expert, resident or not
} expert_cache_state;

// Of one layer.
typedef struct {
  expert_cache_state* state;
  const uint8_t* slots;
  int32_t slot_count;
  int32_t experts;
  int32_t used;
  uint32_t record_bytes;
} expert_cache;

typedef struct {
  uint32_t token;  // 1 + its id, or 0
  uint16_t experts[LS_MAX_EXPERTS_USED];
} token_experts;

// The experts that each token last chose in one layer.
typedef struct {
  token_experts* entries;  // [token % LS_HISTORY_TOKENS]
  const int32_t* tokens;   // [slot][context]
  int32_t context;
} expert_history;

// The distinct experts that one layer's rows chose, in the latest verify pass.
typedef struct {
  uint32_t hits;
  uint32_t misses;
  uint32_t draft_misses;  // those of the misses that no sequence's first row chose
  uint32_t padding;
} expert_counts;

typedef struct {
  const ls_batch* batch;
  expert_cache cache;
  int32_t decoding;
  const int32_t* chosen;  // [pair]
  expert_tile* tiles;
  int32_t tile_count;
  const uint8_t* staging;  // a record for each expert that may miss
  expert_copies* copies;
  expert_counts* counts;   // in the host's memory; may be null
  expert_history history;  // may be absent
} place_experts_arguments;

typedef struct {
  const ls_batch* batch;
  expert_cache cache;
  expert_history history;
  int32_t most;  // experts to fetch
  expert_copies* copies;
} guess_experts_arguments;

typedef struct {
  const ls_batch* batch;
  expert_fetch fetch;
} fetch_experts_arguments;

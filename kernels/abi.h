// The C interface of the kernels. The host reads this very text to make its bindings, so it holds only declarations.
// An op's fields mean what they do in the host's op table. Activations are row-major fp32: [rows][width].
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { LS_VERIFY_ROWS = 16, LS_PAGE_TOKENS = 256, LS_TOP_LOGPROBS = 20, LS_MAX_SEGMENTS = 4, LS_MAX_HEAD_SIZE = 256 };

// ---- What changes between passes ----

typedef struct {
  int32_t position;
  int32_t rows;
} ls_span;

typedef struct {
  uint64_t key;
  int32_t seeded;
  int32_t anchor;
  int32_t certain_drafts;
  float temperature;
  int32_t top_k;
  float top_p;
  float min_p;
  float repeat_penalty;
  float presence_penalty;
  float frequency_penalty;
  int32_t penalty_window;
  int32_t biased;
  int32_t masked;
  int32_t top_logprobs;
  int32_t forced[LS_VERIFY_ROWS];
} ls_control;

enum { LS_FAULT_NONE, LS_FAULT_NOT_FINITE, LS_FAULT_ALL_BANNED };

typedef struct {
  int32_t accepted;
  int32_t fault;
  int32_t tokens[LS_VERIFY_ROWS];
  float logprobs[LS_VERIFY_ROWS];
  int32_t top_tokens[LS_VERIFY_ROWS][LS_TOP_LOGPROBS];
  float top_logprobs[LS_VERIFY_ROWS][LS_TOP_LOGPROBS];
} ls_verdict;

// ---- Operands. A type is a GGUF type id; an absent operand is null ----

typedef struct {
  const float* weight;
  float epsilon;
} ls_norm;

typedef struct {
  const uint8_t* packed;  // from ls_pack
  int32_t type;
  int32_t outputs;
  const float* bias;
} ls_matrix;

typedef struct {
  const float* angles;  // [rows][cosines, then sines]
  int32_t pairs;
  int32_t neighbours;
} ls_rope;

typedef struct {
  const int32_t* page_table;
  uint8_t* keys;
  uint8_t* values;
  int32_t key_type;
  int32_t value_type;
  int32_t heads;
  int32_t head_size;
} ls_cache;

typedef struct {
  const ls_control* control;
  int32_t* tokens;
  const float* bias;
  float* proposals;
  int32_t vocabulary;
} ls_sampler;

// ---- Ops ----

typedef struct {
  const int32_t* tokens;
  const uint8_t* table;  // as the file stores it
  int32_t type;
  int32_t entries;
  int32_t width;
  float* out;
} ls_embed;

typedef struct {
  const float* x;
  int32_t width;
  int32_t last_row;
  int32_t precise;
  ls_norm norm;
  int32_t segment_count;
  ls_matrix segments[LS_MAX_SEGMENTS];
  const float* add_to;
  float* out;
} ls_project;

typedef struct {
  const float* x;
  int32_t width;
  ls_norm norm;
  ls_matrix gate;
  ls_matrix up;
  float* out;
} ls_swiglu;

typedef struct {
  const float* frequencies;
  int32_t pairs;
  float magnitude;
  float* out;
} ls_rope_angles;

typedef struct {
  const float* x;
  int32_t width;
  ls_norm norm;
  ls_rope rope;
  ls_cache cache;
} ls_remember;

typedef struct {
  const float* x;
  int32_t width;
  int32_t heads;
  ls_norm norm;
  ls_rope rope;
  ls_cache cache;
  float* out;
} ls_attend;

typedef struct {
  const float* x;
  int32_t width;
  float* ring;
  int32_t ring_rows;
} ls_export;

typedef struct {
  const float* logits;
  int32_t width;
  ls_sampler sampler;
} ls_propose;

typedef struct {
  const float* logits;
  ls_sampler sampler;
  const uint32_t* masks;
  ls_verdict* verdict;
} ls_verify;

enum { LS_EMBED, LS_PROJECT, LS_SWIGLU, LS_ROPE_ANGLES, LS_REMEMBER, LS_ATTEND, LS_EXPORT, LS_PROPOSE, LS_VERIFY };

typedef struct {
  int32_t kind;
  const void* arguments;
} ls_op;

// ---- Calls ----

typedef struct ls_pool ls_pool;

// The instruction sets that this processor runs, worst first and separated by spaces.
const char* ls_instruction_sets(void);

// Null when the threads cannot be started. The calling thread counts as one.
ls_pool* ls_pool_create(int32_t threads);
void ls_pool_destroy(ls_pool* pool);

// The size of an [outputs][width] matrix once packed; 0 for a type that has no kernel.
size_t ls_packed_bytes(int32_t type, int32_t outputs, int32_t width);
// Packs rows [first, first + count) of the matrix at `source`. `first` is a multiple of 64; `packed` starts zeroed.
void ls_pack(ls_pool* pool, int32_t type, int32_t outputs, int32_t width, const uint8_t* source, int32_t first,
             int32_t count, uint8_t* packed);

size_t ls_workspace_bytes(const ls_op* ops, int32_t count, int32_t rows);
void ls_run(ls_pool* pool, const ls_op* ops, int32_t count, const ls_span* span, void* workspace);

// The C interface of the kernels. Python parses this text for its bindings, so it holds only declarations.
// An op's fields are defined in localspec/program/ops.py. Activations are row-major fp32: [rows][width].
#pragma once
#include <stddef.h>
#include <stdint.h>

enum {
  LS_MAX_DRAFTS = 15,       // in one round
  LS_MAX_DECODE_ROWS = 16,  // of one sequence in a decode pass: its last token, and its drafts
  LS_MAX_REPLAY = 16,       // positions that a recurrent state may lag behind
  LS_MAX_SEQUENCES = 16,    // in one pass
  LS_TILE_ROWS = 16         // of a WMMA tile
};
enum { LS_PAGE_TOKENS = 256, LS_PANEL_ROWS = 64, LS_TOP_LOGPROBS = 20, LS_MAX_SEGMENTS = 4, LS_MAX_HEAD_SIZE = 512 };
enum { LS_HEAD_PART = 256 };         // a head is no larger than this, or is two such parts
enum { LS_MAX_INDEX_QUERY = 1024 };  // the values of all an indexer's query heads
enum { LS_MAX_DELTA_SIZE = 128, LS_MAX_TAPS = 4, LS_MAX_EXPERTS = 512, LS_MAX_EXPERTS_USED = 16 };
enum { LS_MAX_SELECTOR_RANK = 512, LS_MAX_SELECTOR_CANDIDATES = 32, LS_CONFIDENCE_BUCKETS = 8 };
enum { LS_DRAFT_HEAD_CLASSES = 256, LS_DRAFT_HEAD_PICKS = 32 };
enum { LS_ROTATION_GROUP = 128, LS_ROTATION_ROUNDS = 8 };

// ---- What changes between passes ----

// One sequence's part of a pass. Its rows are consecutive, and so are their positions.
typedef struct {
  int32_t slot;  // which part of each per-sequence buffer is its own: recurrent states, rings, tokens, the sampler's
  int32_t first_row;
  int32_t rows;
  int32_t context;        // positions before its first row, from which the causal mask follows
  int32_t ahead;          // positions after its last row that are cached already, for attention that is not causal
  int32_t replayed;       // positions just before the pass that the stored recurrent state lacks
  int32_t pending;        // last positions up to the end of the pass that it will lack afterwards
  int32_t noise_counter;  // of its first row's token
  int32_t block_table;    // where that starts, in words from the start of the ls_batch
} ls_sequence;

typedef struct {
  int32_t sequence;
  int32_t token;  // an index into its slot's token buffer, where drafts are written by the device
  int32_t rope_position;
  int32_t cache_slot;  // in paged layers: page * LS_PAGE_TOKENS + the offset in the page
  int16_t y;           // its row in an image's grid, or -1 for text
  int16_t x;           // and its column
} ls_row;

// The table that a pass reads. An ls_row for each row follows it, and then each sequence's block table.
typedef struct {
  int32_t rows;  // all that a matmul reads
  int32_t sequence_count;
  uint32_t first_exchange;  // the number of exchanges between GPUs before this pass
  int32_t padding;          // aligns what follows to 16 bytes
  ls_sequence sequences[LS_MAX_SEQUENCES];
} ls_batch;

enum { LS_LONGEST_MATCH = 16 };  // that lookup tells from a longer one

// How far a round's drafting got. The host zeroes it, and each Propose fills it in.
typedef struct {
  int32_t stopped;
  int32_t scored;  // drafts: those sampled, and perhaps one more
  int32_t submitted;
  int32_t extended;  // the last so many of those were copied from earlier in the sequence, and were not sampled
  float survival;
  int32_t buckets[LS_MAX_DECODE_ROWS];
} ls_drafts;

// A sequence's sampler settings for one round.
typedef struct {
  uint64_t key;  // of the noise: the seed, or else a fresh number every round
  int32_t seeded;
  int32_t anchor;          // the position of the last real token; drafts follow it
  int32_t certain_drafts;  // the drafts were not sampled, so their q is one-hot
  float temperature;
  int32_t top_k;
  float top_p;
  float min_p;
  float repeat_penalty;
  float presence_penalty;
  float frequency_penalty;
  int32_t repeat_window;  // the tokens that the repeat penalty looks back over, in the prompt too
  int32_t reply_window;   // those that presence and frequency count, none of them before reply_start
  int32_t reply_start;
  int32_t biased;  // add the logit bias
  int32_t masked;  // obey the grammar's masks
  int32_t top_logprobs;
  int32_t forced[LS_MAX_DECODE_ROWS];         // the token that a row must give, or -1
  float accept_probs[LS_CONFIDENCE_BUCKETS];  // these four are a StopRule's. Zeros never stop a draft
  float submit_floors[LS_MAX_DECODE_ROWS];
  float go_on_floors[LS_MAX_DECODE_ROWS];
  float match_probs[LS_LONGEST_MATCH];  // for matches of 1, 2, ... tokens. Zeros never extend a draft
  ls_drafts drafts;
} ls_control;

enum { LS_FAULT_NONE = 0, LS_FAULT_NOT_FINITE = 1, LS_FAULT_ALL_BANNED = 2 };

// Rows 0 to `accepted` are filled: the drafts that were kept, then the target's own token.
typedef struct {
  int32_t accepted;
  int32_t fault;
  int32_t tokens[LS_MAX_DECODE_ROWS];
  float logprobs[LS_MAX_DECODE_ROWS];
  int32_t top_tokens[LS_MAX_DECODE_ROWS][LS_TOP_LOGPROBS];
  float top_logprobs[LS_MAX_DECODE_ROWS][LS_TOP_LOGPROBS];
  ls_drafts drafts;
} ls_verify_result;

// ---- Operands. A type is a GGUF type id; an absent operand is null ----

typedef struct {
  const float* weight;
  float epsilon;
} ls_rms_norm;

typedef struct {
  float linear;
  float cubic;
  float limit;
  float offset;
} ls_activation;

// ParoQuant's transform of one group of a matrix's inputs. It is defined in localspec/program/rotation.py.
typedef struct {
  float scales[LS_ROTATION_GROUP];
  uint8_t pairs[LS_ROTATION_ROUNDS][LS_ROTATION_GROUP];
  float turns[LS_ROTATION_ROUNDS][LS_ROTATION_GROUP];  // each pair's cosine and sine
} ls_rotation;

typedef struct {
  const uint8_t* packed;  // from ls_pack
  int32_t type;
  int32_t outputs;
  const float* bias;  // [expert][outputs]
  const float* scales;
  size_t expert_bytes;          // from one expert's packed matrix to the next
  const ls_rotation* rotation;  // [group]
} ls_matrix;

typedef struct {
  const uint8_t* tensor;  // as the file stores it
  const uint8_t* grid;
  int32_t type;
  int32_t entries;
  int32_t width;
  float scale;
} ls_table;

typedef struct {
  float* buffer;  // [slot][rows][width]
  int32_t rows;
  int32_t width;
  int32_t slot_stride;  // in rows: 0 if the slots share the ring
} ls_ring;

typedef struct {
  const float* angles;  // [rows][cosines, then sines]
  int32_t pairs;
  int32_t neighbours;  // rotates dimensions (2i, 2i + 1); else, as in NeoX, (i, i + pairs)
} ls_rope;

typedef struct {
  uint8_t* keys;
  uint8_t* values;
  int32_t paged;  // else each slot has a ring of `pages` pages
  int32_t key_type;
  int32_t value_type;
  int32_t heads;
  int32_t head_size;
  int32_t pages;
  int32_t key_rotation;  // the size of the Hadamard transform before quantizing; 1 is none
  int32_t value_rotation;
} ls_kv_layer;

typedef struct {
  float* keys;  // [page][size][block of the page]
  int32_t heads;
  int32_t size;
  int32_t pairs;
  int32_t block_size;
  ls_ring recent;
} ls_index_layer;

typedef struct {
  const float* blocks;  // [rows][budget + 1]
  int32_t budget;
  int32_t block_size;
} ls_selection;

typedef struct {
  int32_t key_heads;
  int32_t value_heads;
  int32_t size;
  int32_t taps;
  const float* convolution;
  const float* decay_rates;
  const float* decay_bias;
  ls_rms_norm norm;
  int32_t sigmoid_gate;
  float* state;  // [slot][value head][size * size]
  ls_ring records;
} ls_recurrence;

typedef struct {
  const float* hidden;
  ls_table predecessors;
  ls_table successors;
  int32_t candidates;
} ls_selector;

// Each buffer has a part for each slot.
typedef struct {
  ls_control* control;
  int32_t* tokens;
  const float* bias;
  uint32_t* proposals;  // see proposal.h
  int32_t vocabulary;
  int32_t context;  // tokens in a slot
} ls_sampler;

// ---- Ops ----

typedef struct {
  const int32_t* tokens;
  ls_table table;
  int32_t context;
  int32_t filler;
  float* out;
} ls_embed;

typedef struct {
  const float* x;
  int32_t width;
  int32_t last_row;
  int32_t precise;
  ls_rms_norm norm;
  int32_t segment_count;
  ls_matrix segments[LS_MAX_SEGMENTS];
  ls_matrix draft_head;
  const float* add_to;
  float* out;
} ls_project;

typedef struct {
  const float* x;
  int32_t width;
  ls_rms_norm norm;
  ls_matrix gate;
  ls_matrix up;
  ls_activation activation;
  float* out;
} ls_swiglu;

typedef struct {
  const float* x;
  int32_t width;
  ls_rms_norm norm;
  const float* routes;
  int32_t route_width;
  int32_t experts;
  int32_t used;
  ls_matrix gate;
  ls_matrix up;
  ls_matrix down;
  ls_activation activation;
  const float* shared;
  const float* add_to;
  float* out;
} ls_experts;

enum { LS_AXIS_TIME = 0, LS_AXIS_Y = 1, LS_AXIS_X = 2 };

typedef struct {
  const float* frequencies;
  const uint8_t* axes;
  int32_t pairs;
  float magnitude;
  float* out;
} ls_rope_angles;

typedef struct {
  const float* x;
  int32_t width;
  ls_rms_norm norm;
  ls_rope rope;
  ls_kv_layer cache;
  ls_rms_norm value_norm;
  int32_t keys_as_values;
} ls_write_kv;

typedef struct {
  const float* x;
  int32_t width;
  int32_t heads;
  ls_rms_norm norm;
  ls_rope rope;
  ls_kv_layer cache;
  int32_t gated;
  int32_t causal;
  int32_t window;
  int32_t borrowed;
  float gain;
  float temperature_scale;
  int32_t temperature_length;
  const float* sinks;
  ls_selection selection;
  float* out;
} ls_attend;

typedef struct {
  const float* x;
  int32_t width;
  ls_rms_norm norm;
  ls_index_layer index;
} ls_write_index;

typedef struct {
  const float* x;
  int32_t width;
  ls_rms_norm norm;
  ls_index_layer index;
  int32_t pages;
  int32_t budget;
  float* out;
} ls_select_blocks;

typedef struct {
  const float* x;
  int32_t width;
  ls_recurrence recurrence;
  float* out;
} ls_delta_rule;

typedef struct {
  ls_recurrence recurrence;
} ls_commit_state;

typedef struct {
  const float* x;
  int32_t width;
  ls_rms_norm norm;
  const float* base;
  int32_t taps;
  const float* adjustments;
  int32_t adjustment_width;
  int32_t first_adjustment;
  int32_t group_size;
  const float* add_to;
  float* out;
} ls_convolve;

typedef struct {
  const float* x;
  int32_t width;
  ls_rms_norm norm;
  ls_ring ring;
  int32_t column;
} ls_save_hidden;

typedef struct {
  ls_ring ring;
  int32_t lag;
  float* out;
} ls_load_hidden;

typedef struct {
  const float* x;
  int32_t width;
  ls_rms_norm norm;
  const float* second;
  int32_t second_width;
  ls_rms_norm second_norm;
  float* out;
} ls_concat;

typedef struct {
  const float* x;
  int32_t width;
  int32_t streams;
  ls_rms_norm norm;
  float scale;
  const float* add_to;
  float* out;
} ls_normalize;

enum { LS_UNARY_COPY = 0, LS_UNARY_SILU = 1, LS_UNARY_SOFTCAP = 2, LS_UNARY_GELU = 3, LS_UNARY_GELU_ERF = 4 };

typedef struct {
  const float* x;
  int32_t width;
  int32_t function;
  float cap;
  int32_t first_column;
  int32_t out_width;
  int32_t last_row;
  float* out;
} ls_unary;

typedef struct {
  const float* x;
  int32_t width;
  int32_t streams;
  const float* gates;
  float* out;
} ls_mix_streams;

typedef struct {
  const float* x;
  int32_t width;
  int32_t streams;
  const float* gates;
  int32_t gate_width;
  const float* add_to;
  float* out;
} ls_add_to_streams;

typedef struct {
  const float* x;
  int32_t width;
  int32_t streams;
  const float* queries;
  const float* keys;
  float* out;
} ls_gate_streams;

typedef struct {
  const float* x;
  int32_t width;
  const float* weights;
  int32_t taps;
  int32_t dilation;
  ls_ring recent;
  const float* add_to;
  float* out;
} ls_dilated_conv;

typedef struct {
  const float* x;
  int32_t width;
  const float* weight;
  const float* bias;
  float epsilon;
  float* out;
} ls_layer_norm;

typedef struct {
  const float* x;
  int32_t heads;
  int32_t size;
  int32_t out_size;
  float* out;
} ls_pad_heads;

typedef struct {
  const float* x;
  int32_t width;
  const float* points;
  const float* table;
  int32_t side;
  float* out;
} ls_add_positions;

typedef struct {
  const float* x;
  int32_t width;
  ls_ring ring;
  float* out;
} ls_embed_images;

typedef struct {
  const ls_control* control;
  int32_t drafting;
} ls_trim;

typedef struct {
  const float* logits;
  int32_t width;
  ls_sampler sampler;
  int32_t block;
  ls_selector selector;
} ls_propose;

typedef struct {
  const float* logits;
  ls_sampler sampler;
  const uint32_t* masks;
  ls_verify_result* result;
} ls_verify;

enum {
  LS_EMBED,
  LS_PROJECT,
  LS_SWIGLU,
  LS_EXPERTS,
  LS_ROPE_ANGLES,
  LS_WRITE_KV,
  LS_ATTEND,
  LS_WRITE_INDEX,
  LS_SELECT_BLOCKS,
  LS_DELTA_RULE,
  LS_COMMIT_STATE,
  LS_CONVOLVE,
  LS_SAVE_HIDDEN,
  LS_LOAD_HIDDEN,
  LS_CONCAT,
  LS_NORMALIZE,
  LS_UNARY,
  LS_MIX_STREAMS,
  LS_ADD_TO_STREAMS,
  LS_GATE_STREAMS,
  LS_DILATED_CONV,
  LS_LAYER_NORM,
  LS_PAD_HEADS,
  LS_ADD_POSITIONS,
  LS_EMBED_IMAGES,
  LS_TRIM,
  LS_PROPOSE,
  LS_VERIFY
};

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
// Whether any pool has finished a task since the last call. Any thread may ask, during a pass too.
int32_t ls_take_progress(void);

// The size of an [outputs][width] matrix once packed; 0 for a type that has no kernel.
size_t ls_packed_bytes(int32_t type, int32_t outputs, int32_t width);
// `source` has rows [first, first + count) of the matrix. `first` is a multiple of 64; `packed` starts zeroed.
void ls_pack(ls_pool* pool, int32_t type, int32_t outputs, int32_t width, const uint8_t* source, const uint8_t* grid,
             int32_t first, int32_t count, uint8_t* packed);

// How well a panel's weights fit f16, to which a GPU dequantizes them.
typedef struct {
  int32_t not_finite;  // as the file stores them
  int32_t too_large;
  double squares;       // a sum over the weights
  double lost_squares;  // the same over what underflows
} ls_f16_fit;

// Packing for a GPU. `source` has `count` rows, `packed` takes their whole panels of 64, and `fits` one for each.
size_t ls_lane_panel_bytes(int32_t type, int32_t width);
void ls_pack_lanes(ls_pool* pool, int32_t type, int32_t width, const uint8_t* source, const uint8_t* grid,
                   int32_t count, uint8_t* packed, ls_f16_fit* fits);
// The type whose inner loop a GPU runs for this one.
int32_t ls_lane_layout(int32_t type);

// Rounds `count` rows of any type, as a file would store them: to Q3_K if `width` is a multiple of 256, else to Q4_0.
void ls_quantize_draft_head(ls_pool* pool, int32_t type, int32_t width, const uint8_t* source, const uint8_t* grid,
                            int32_t count, uint8_t* draft_head);

// How a thread reads memory. Processors differ in which way is fastest, and no way changes a result.
typedef struct {
  int32_t streams;  // addresses that it streams from at once
  int32_t prefetch_bytes;
} ls_reading;

// For every quantized matmul of this process, which can read in 2 or 4 streams.
void ls_set_readings(ls_reading one_row, ls_reading several_rows);
// Does nothing but read the bytes, to time the memory. It returns the XOR of one word a line.
uint64_t ls_read_through(ls_pool* pool, const uint8_t* bytes, size_t count, ls_reading reading);

size_t ls_workspace_bytes(const ls_op* ops, int32_t count, int32_t rows);
// A Trim changes the batch.
void ls_run(ls_pool* pool, const ls_op* ops, int32_t count, ls_batch* batch, void* workspace);

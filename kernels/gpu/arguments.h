// The argument of each kernel, in plain C that the host reads too. Kernel `name` takes a `name_arguments`.
// A grid is fixed for the most rows that its list of launches serves; `batch` says how many are live.
// With none, a launch writes nothing, so the card can skip a pass that is already queued.
#pragma once
#include "matmul_arguments.h"

enum { LS_CHUNK_TOKENS = 32, LS_ATTEND_QUERIES = 128, LS_GET_ROWS_VALUES = 256 };

// ---- The ends of a pass ----

enum { LS_QUEUED_PASSES = 64, LS_PASS_WRITE_WORDS = 8192, LS_BEGIN_THREADS = 256 };

// In the host's memory, which is read and written four words at a time. A write is four words, which hold its address
// and its number of words, and then those words, padded to a multiple of four.
typedef struct {
  uint32_t next[4];                         // the pass that is running, or will. The host zeroes it while none is
  uint32_t clocks[LS_QUEUED_PASSES][2][4];  // 64 bits of nanoseconds, as each pass began and as it ended
  uint32_t words[LS_QUEUED_PASSES][4];      // how much of its `writes` is filled
  uint32_t writes[LS_QUEUED_PASSES][LS_PASS_WRITE_WORDS];
} pass_queue;

typedef struct {
  const ls_batch* batch;  // which is one of the writes
  pass_queue* queue;
} begin_pass_arguments;
typedef begin_pass_arguments end_pass_arguments;

// ---- Attention ----

typedef struct {
  const ls_batch* batch;
  ls_rope_angles op;
} rope_angles_arguments;

// Query i of a KV head is head i % group of row i / group.
typedef struct {
  const ls_batch* batch;
  ls_attend op;
  int32_t capacity;  // queries of a KV head
  int32_t splits;
  int32_t stripe;      // consecutive chunks that go to one split: a power of two
  uint32_t* queries;   // [KV head][query] of halves, padded with zeros to a multiple of 64
  uint32_t* means;     // [KV head][query][split][head size] of halves
  float* weights;      // [KV head][query][split] of the score whose weight is one, and the total weight
  gemv_rows for_gemv;  // of merge_splits, if heads are whole units
} attend_arguments;
typedef attend_arguments attend_streaming_arguments;
typedef attend_arguments attend_wide_arguments;
typedef attend_arguments attend_sparse_arguments;
typedef attend_arguments merge_splits_arguments;

// Either op may be absent, and then has no heads.
typedef struct {
  const ls_batch* batch;
  ls_write_kv write_kv;
  attend_arguments attend;
} prepare_heads_arguments;
typedef prepare_heads_arguments prepare_wide_heads_arguments;

enum { LS_SCORE_ROWS = 8, LS_SCORE_THREADS = 256, LS_SELECT_THREADS = 1024 };

typedef struct {
  const ls_batch* batch;
  ls_write_index op;
} write_index_arguments;

typedef struct {
  const ls_batch* batch;
  ls_select_blocks op;
  int32_t first_row;  // of this launch
  int32_t blocks;     // the most that a sequence has
  float* scores;      // [row of the launch][block]
} score_blocks_arguments;
typedef score_blocks_arguments select_blocks_arguments;

// ---- DeltaNet ----

typedef struct {
  const ls_batch* batch;
  ls_delta_rule op;
  int32_t records;      // a sequence of more than 16 rows would overwrite records in use, and needs a launch for that
  int32_t halved;       // each head's positions are shared by two workgroups, which are in different launches
  int32_t first_group;  // of the op's workgroups: those of every head, and then those of the second halves
  gemv_rows for_gemv;   // if heads are whole units
} delta_rule_arguments;
typedef delta_rule_arguments record_inputs_arguments;

// ---- Rows ----

typedef struct {
  const ls_batch* batch;
  ls_table table;
  const int32_t* tokens;
  int32_t context;
  int32_t per_row;  // tokens for each row; 0 takes the one that the batch names
  int32_t filler;
  float* out;
} get_rows_arguments;

typedef struct {
  const ls_batch* batch;
  ls_save_hidden op;
} save_hidden_arguments;

typedef struct {
  const ls_batch* batch;
  ls_load_hidden op;
} load_hidden_arguments;

typedef struct {
  const ls_batch* batch;
  ls_concat op;
} concat_arguments;

typedef struct {
  const ls_batch* batch;
  ls_convolve op;
  gemv_rows for_gemv;
} convolve_rows_arguments;

typedef struct {
  const ls_batch* batch;
  ls_normalize op;
  gemv_rows for_gemv;
} normalize_arguments;

typedef struct {
  const ls_batch* batch;
  ls_unary op;
  gemv_rows for_gemv;
} unary_arguments;

typedef struct {
  const ls_batch* batch;
  ls_dilated_conv op;
} dilated_conv_arguments;

typedef struct {
  const ls_batch* batch;
  ls_mix_streams op;
  gemv_rows for_gemv;
} mix_streams_arguments;

typedef struct {
  const ls_batch* batch;
  ls_add_to_streams op;
} add_to_streams_arguments;

typedef struct {
  const ls_batch* batch;
  ls_gate_streams op;
} gate_streams_arguments;

// ---- Vision ----

typedef struct {
  const ls_batch* batch;
  ls_layer_norm op;
} layer_norm_arguments;

typedef struct {
  const ls_batch* batch;
  ls_pad_heads op;
} pad_heads_arguments;

typedef struct {
  const ls_batch* batch;
  ls_add_positions op;
} add_positions_arguments;

typedef struct {
  const ls_batch* batch;
  ls_embed_images op;
} embed_images_arguments;

// ---- Several cards ----

enum { LS_MAX_RANKS = 4 };
enum { LS_PACKET_PIECES = 31 };  // of 16 bytes. One more holds the packet's checksum

typedef struct {
  int32_t first;
  int32_t width;
} column_range;

// The ranges are by rank, this one included. An empty one moves nothing.
typedef struct {
  const float* x;
  int32_t x_width;
  int32_t out_width;
  column_range sent[LS_MAX_RANKS];      // of x
  column_range received[LS_MAX_RANKS];  // of out
  int32_t widest;                       // of those
  int32_t reduce;                       // all that is received has the same range, and is summed in rank order
  int32_t rank;
  int32_t world;
  int32_t last_row;
  int32_t whole_buffer;   // there is one row, whatever the pass
  int32_t values_a_word;  // on the bus: 1 is fp32, 2 have 15 bits each, and 3 have 10
  const float* add_to;
  float* out;  // without it, nothing is received
} collective_op;

// A mailbox leads from one rank to another. It is two boxes, used in turn.
typedef struct {
  const ls_batch* batch;
  collective_op op;
  uint32_t index;                    // in its pass
  uint32_t* outboxes[LS_MAX_RANKS];  // without one, nothing is sent to that rank
  const uint32_t* inboxes[LS_MAX_RANKS];
  uint32_t box_packets;  // from the first box to the second
  uint32_t patience;     // the most looks at a packet
  uint32_t* fault;       // in the host's memory
  gemv_rows for_gemv;    // if the received ranges are whole units, at two values a word
} collective_arguments;

// ---- Sampling ----

enum { LS_SUMMARY_WAVES = 8 };

// The softmax of a slice of a row's logits: as they are, and with the bias and the mask.
typedef struct {
  float peak, total, adjusted_peak, adjusted_total;
} slice_summary;

typedef struct {
  uint64_t* keys;            // [workgroup][vocabulary]; and before there are any, the penalties' counts
  float* logits;             // [row][vocabulary], adjusted
  slice_summary* summaries;  // [row][slice]
  int32_t slices;            // no more than threads
  int32_t slice_bits;        // a slice has 2^slice_bits tokens
  int32_t threads;
} chain_memory;

// A block's first row has the anchor as its first token. -1 stands for no token.
typedef struct {
  int32_t* tokens;  // [row][candidate]
  float* predecessors;
  float* successors;  // [row][candidate][rank]
} shortlist;

typedef struct {
  ls_batch* batch;
  ls_trim op;
} trim_arguments;

typedef struct {
  const ls_batch* batch;
  ls_propose op;
  chain_memory memory;
  shortlist candidates;
  int32_t first_row;  // of this launch of list_candidates
} propose_arguments;
typedef propose_arguments summarize_drafts_arguments;
typedef propose_arguments list_candidates_arguments;

// What the sampler chain knows of a distribution, beside the keys that it has listed.
typedef struct {
  uint64_t floor;
  int32_t listed;
  float peak, sharpness, total;
} chain_state;

// See block_verification.h.
typedef struct {
  chain_state chain;
  int32_t settled;  // otherwise weigh_rows has yet to find its excess, and draw from that
  int32_t fault;
  float ratio, excess;
  float draft_logprob, log_total;
} verified_row;

typedef struct {
  const ls_batch* batch;
  ls_verify op;
  chain_memory memory;
  verified_row* rows;
  int32_t first_row;  // of this launch
} verify_rows_arguments;
typedef verify_rows_arguments summarize_rows_arguments;
typedef verify_rows_arguments weigh_rows_arguments;
typedef verify_rows_arguments accept_drafts_arguments;

// The cache of experts that live in the host's memory. Each layer has its own slots on the card.
//
// After `route`, place_experts gives each missing expert a slot, or a place in the staging area, and lists the copies.
// fetch_experts and gemv_fetching carry them out. The host has no part in any of it. cost_model/expert_cache.py
// simulates the same policy.
#pragma once
#include "gemv.h"
#include "primitives/peers.h"

// Heat counts the decode passes that chose an expert, each discounted by this much for every later pass. So short a
// memory acts as LRU in a large cache, and keeps the most frequent experts in one that a few passes would fill.
constexpr float kHeatKept = 0.9f;
constexpr float kVoteHeat = 16;  // more than any heat

// What one workgroup knows of a layer's cache. Thread i stands for expert i, and also for slot i.
class CacheView {
 public:
  static constexpr int kLdsWords = 4 * LS_MAX_EXPERTS;
  static constexpr u32 kPinned = ~0u;

  int slot = -1;  // of this thread's expert, if it has one
  int occupant;   // of this thread's slot, or -1

  // It ends with a barrier.
  LS_DEVICE CacheView(const expert_cache& cache, u32* lds)
      : cache_(cache),
        slots_(lds),
        claims_(lds + LS_MAX_EXPERTS),
        holds_(lds + 2 * LS_MAX_EXPERTS),
        victims_(lds + 3 * LS_MAX_EXPERTS) {
    occupant = int(cache.state->occupants[thread_id()]) - 1;
    slots_[thread_id()] = 0;
    barrier();
    if (occupant >= 0) slots_[occupant] = thread_id() + 1;
    barrier();
    slot = int(slots_[thread_id()]) - 1;
  }

  // Each expert gives its priority, which is 0 if it is absent and not wanted. The strongest `most` of the absent take
  // the slots of weaker ones, the weakest first, with ties to the lowest number. Returns this one's rank among them.
  LS_DEVICE int admit(u32 priority, int most) {
    const int own = thread_id();
    const bool claims = slot < 0 && priority;
    claims_[own] = claims ? priority : 0;
    if (slot >= 0) holds_[slot] = priority;
    if (occupant < 0) holds_[own] = own < cache_.slot_count ? 0 : kPinned;
    barrier();
    const u32 hold = holds_[own];
    if (own < cache_.slot_count) {
      victims_[count_before(holds_, cache_.slot_count, hold, [](u32 a, u32 b) { return a < b; })] = own;
    }
    const int rank = claims ? count_before(claims_, cache_.experts, priority, [](u32 a, u32 b) { return a > b; }) : 0;
    barrier();
    if (claims && rank < lesser(most, cache_.slot_count) && holds_[victims_[rank]] < priority) {
      slot = int(victims_[rank]);
      cache_.state->occupants[slot] = own + 1;
    }
    return rank;
  }

 private:
  // The keys that sort before this thread's. Those beyond `count` never do.
  template <class Before>
  static LS_DEVICE int count_before(const u32* keys, int count, u32 key, Before before) {
    int found = 0;
    LS_ROLLED for (int first = 0; first < count; first += 4) {
      const Words4 four = *reinterpret_cast<const Words4*>(keys + first);
      LS_UNROLL for (int i = 0; i < 4; i++) found += four[i] == key ? first + i < thread_id() : before(four[i], key);
    }
    return found;
  }

  const expert_cache& cache_;
  u32 *const slots_, *const claims_, *const holds_, *const victims_;
};

// It is never 0.
LS_DEVICE u32 priority_of(float heat) { return bits_of(heat) + 1; }

// Adds the threads for which the condition holds.
LS_DEVICE void count_into(u32* total, bool condition) {
  const u32 count = count_bits(ballot(condition));
  if (lane_id() == 0) atomic_add(total, count);
}

LS_DEVICE int token_of(const expert_history& history, const ls_batch& batch, int row) {
  return token_at(batch, row, history.tokens, history.context, -1);
}

// Each token's entry takes the experts of its last row. `last_rows` is LDS.
LS_DEVICE void remember_choices(const place_experts_arguments& args, u32* last_rows) {
  const auto for_each_row = [&](auto action) {
    LS_ROLLED for (int row = thread_id(); row < args.batch->rows; row += LS_MAX_EXPERTS) {
      const u32 token = token_of(args.history, *args.batch, row);
      action(u32(row), token, token % LS_HISTORY_TOKENS);
    }
  };
  for_each_row([&](u32, u32, u32 entry) { last_rows[entry] = 0; });
  barrier();
  for_each_row([&](u32 row, u32, u32 entry) { atomic_max(&last_rows[entry], row); });
  barrier();
  for_each_row([&](u32 row, u32 token, u32 entry) {
    if (last_rows[entry] != row) return;
    token_experts& remembered = args.history.entries[entry];
    remembered.token = token + 1;
    LS_ROLLED for (int i = 0; i < args.cache.used; i++) remembered.experts[i] = args.chosen[row * args.cache.used + i];
  });
}

// Grid: one workgroup.
LS_KERNEL(LS_MAX_EXPERTS) void place_experts(const place_experts_arguments args) {
  LS_SHARED u32 shared[CacheView::kLdsWords];
  LS_SHARED u32 choosers[LS_MAX_EXPERTS];  // rows; and afterwards, each expert's place
  LS_SHARED u32 first_choosers[LS_MAX_EXPERTS];
  LS_SHARED u32 last_rows[LS_HISTORY_TOKENS];
  LS_SHARED u32 totals[3];
  const expert_cache& cache = args.cache;
  const int pairs = args.batch->rows * cache.used, expert = thread_id();
  if (pairs == 0) return;
  choosers[expert] = first_choosers[expert] = 0;
  if (thread_id() < 3) totals[thread_id()] = 0;
  float heat = cache.state->heat[expert];
  CacheView view(cache, shared);
  LS_ROLLED for (int pair = thread_id(); pair < pairs; pair += LS_MAX_EXPERTS) {
    const int row = u32(pair) / u32(cache.used), chosen = args.chosen[pair];
    atomic_add(&choosers[chosen], 1u);
    if (sequence_of(*args.batch, row).first_row == row) first_choosers[chosen] = 1;
  }
  barrier();

  const u32 rows = choosers[expert];
  const bool resident = view.slot >= 0, missed = rows && !resident;
  count_into(&totals[0], rows && resident);
  count_into(&totals[1], missed);
  count_into(&totals[2], missed && !first_choosers[expert]);
  u32 priority = resident ? CacheView::kPinned : rows;  // so prefill fills empty slots, and evicts nothing
  if (args.decoding) {
    cache.state->heat[expert] = heat = heat * kHeatKept + (rows ? 1 : 0);
    if (missed || (resident && !rows)) priority = priority_of(heat);
  }
  const int rank = view.admit(priority, LS_MAX_EXPERTS);
  const auto offset_of = [&](int place) {
    return i64(place >= 0 ? place : ~place) * cache.record_bytes + (place >= 0 ? 0 : args.staging - cache.slots);
  };
  const int place = view.slot >= 0 ? view.slot : ~rank;
  choosers[expert] = place;
  if (missed) args.copies->list[rank] = {offset_of(place), expert};
  barrier();

  LS_ROLLED for (int i = thread_id(); i < args.tile_count; i += LS_MAX_EXPERTS) {
    if (expert_tile& tile = args.tiles[i]; tile.count) tile.offset = offset_of(int(choosers[tile.expert]));
  }
  if (thread_id() == 0) {
    args.copies->count = totals[1];
    if (args.counts) store_shared(reinterpret_cast<Words4*>(args.counts), Words4{totals[0], totals[1], totals[2], 0});
  }
  if (args.history.entries) remember_choices(args, last_rows);
}

// Grid: one workgroup. It runs a layer early. Each row votes for the experts that its token last chose in this one.
LS_KERNEL(LS_MAX_EXPERTS) void guess_experts(const guess_experts_arguments args) {
  LS_SHARED u32 shared[CacheView::kLdsWords];
  LS_SHARED u32 votes[LS_MAX_EXPERTS];
  LS_SHARED u32 admitted[1];
  const expert_cache& cache = args.cache;
  const int pairs = args.batch->rows * cache.used, expert = thread_id();
  if (pairs == 0) return;
  votes[expert] = 0;
  if (thread_id() == 0) admitted[0] = 0;
  const float heat = cache.state->heat[expert];
  CacheView view(cache, shared);
  LS_ROLLED for (int pair = thread_id(); pair < pairs; pair += LS_MAX_EXPERTS) {
    const u32 token = token_of(args.history, *args.batch, u32(pair) / u32(cache.used));
    const token_experts& remembered = args.history.entries[token % LS_HISTORY_TOKENS];
    if (remembered.token == token + 1) atomic_add(&votes[remembered.experts[u32(pair) % u32(cache.used)]], 1u);
  }
  barrier();

  const bool resident = view.slot >= 0;
  const u32 priority = resident || votes[expert] ? priority_of(heat + kVoteHeat * float(votes[expert])) : 0;
  const int rank = view.admit(priority, args.most);
  const bool fetched = !resident && view.slot >= 0;
  if (fetched) args.copies->list[rank] = {i64(view.slot) * cache.record_bytes, expert};
  count_into(admitted, fetched);
  barrier();
  if (thread_id() == 0) args.copies->count = admitted[0];
}

// One of `waves` waves' part. It has all the reads of a piece on the bus at once, and no byte is read twice.
LS_DEVICE void fetch_records(const expert_fetch& fetch, int wave, int waves) {
  constexpr int kDepth = LS_FETCH_PIECE_BYTES / (32 * 16);
  const int count = load_uniform(&fetch.copies->count);
  LS_ROLLED for (int i = 0; i < count; i++) {
    LS_MARK("rare", 0);  // the cost model adds the bus's time from miss rates
    const expert_copy& copy = fetch.copies->list[i];
    const u8* from = fetch.records + u64(load_uniform(&copy.expert)) * fetch.record_bytes;
    u8* to = fetch.slots + load_uniform(&copy.offset);
    LS_ROLLED for (int piece = wave; piece < fetch.pieces; piece += waves) {
      LS_MARK("fetch", 0);
      const u32 at = (fetch.first_piece + piece) * LS_FETCH_PIECE_BYTES + 16 * lane_id();
      Words4 loaded[kDepth];
      LS_UNROLL for (int k = 0; k < kDepth; k++) loaded[k] = load_streaming(at_byte<Words4>(from, at) + 32 * k);
      keep_order();
      LS_UNROLL for (int k = 0; k < kDepth; k++) reinterpret_cast<Words4*>(to + at)[32 * k] = loaded[k];
    }
  }
}

// Grid: fetch.groups.
LS_KERNEL(32 * LS_FETCH_WAVES) void fetch_experts(const fetch_experts_arguments args) {
  if (args.batch->rows == 0) return;
  fetch_records(args.fetch, group_x() * LS_FETCH_WAVES + wave_id(), args.fetch.groups * LS_FETCH_WAVES);
}

// A GEMV, with the bits of `gemv`, that hides a fetch of bytes which it does not read itself.
// Grid: panels; fetching_rows and then tiles of rows. So the workgroups that fetch are the first to start.
LS_KERNEL(32 * LS_GEMV_MOST_WAVES) LS_ROOM_FOR(9) void gemv_fetching(const gemv_fetching_arguments args) {
  LS_SHARED u32 shared[GemvPanel::kLdsWords];
  if (group_y() >= args.fetching_rows) return multiply_tile<1, true>(args, group_y() - args.fetching_rows, shared);
  const int group = group_y() * args.panels + group_x();
  if (group >= args.fetch.groups || load_uniform(&args.batch->rows) == 0) return;
  fetch_records(args.fetch, group * args.waves + wave_id(), args.fetch.groups * args.waves);
}

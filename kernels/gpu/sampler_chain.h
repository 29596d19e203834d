// The sampler chain, by one workgroup: from a row of logits to the distribution that is sampled.
//
// A candidate is a key that orders by logit and then by lowest token, so no two are equal and every cut is a threshold.
// Candidates are listed in whatever order threads find them, and so all that is summed over them is in fixed point.
#pragma once
#include "waves.h"

constexpr int kMostChainThreads = 1024, kTokenBits = 24;
constexpr u32 kTokenMask = (1u << kTokenBits) - 1;

LS_DEVICE u64 key_of(float value, int token) { return u64(ordered(value)) << kTokenBits | (kTokenMask - token); }
LS_DEVICE float value_of(u64 key) { return from_ordered(u32(key >> kTokenBits)); }
LS_DEVICE int token_of(u64 key) { return int(kTokenMask - (u32(key) & kTokenMask)); }
LS_DEVICE u64 fixed_point(float share) { return u64(double(share) * 0x1p40); }

class Chain {
 public:
  LS_DEVICE Chain(const ls_sampler& sampler, const chain_memory& memory, int workgroup)
      : sampler_(sampler),
        control_(*sampler.control),
        threads_(memory.threads),
        keys_(reinterpret_cast<u64*>(memory.keys) + u64(workgroup) * sampler.vocabulary),
        adjusted_(memory.logits + u64(workgroup) * sampler.vocabulary) {}

  // From now on, every other token's logit counts as minus infinity, and is not read. A token of -1 is left out.
  LS_DEVICE void consider_only(const int32_t* tokens, int count) { considered_ = tokens, considered_count_ = count; }

  // softmax = exp(logit - peak) / total
  struct Softmax {
    float peak, total;
  };

  LS_DEVICE Softmax softmax_of(const float* logits, int width) const {
    float peak = minus_infinity(), total = 0;
    for_each_logit(logits, width, [&](float logit, int) {
      LS_MARK("peak", 0);
      peak = maximum(peak, logit);
    });
    peak = group_maximum(peak, threads_);
    for_each_logit(logits, width, [&](float logit, int) {
      LS_MARK("total", 0);
      total += fast_exp(logit - peak);
    });
    return {peak, group_sum(total, threads_)};
  }

  // The candidates become the best `count` logits above minus infinity.
  LS_DEVICE void keep_best(const float* logits, int width, int count) {
    // The best of each thread's logits are enough candidates, so the last of those bounds the others from below.
    u64 own = 0;
    for_each_logit(logits, width, [&](float logit, int token) {
      LS_MARK("best", 0);
      if (logit > minus_infinity() && key_of(logit, token) > own) own = key_of(logit, token);
    });
    const u64 best = largest([&](auto visit) { visit(own); });
    peak_ = value_of(best);
    floor_ = count == 1 ? best : count > threads_ ? 0 : threshold(count, [&](auto visit) { visit(own, 1); });

    LS_SHARED u32 listed[1];
    if (thread_id() == 0) listed[0] = 0;
    barrier();
    for_each_logit(logits, width, [&](float logit, int token) {
      LS_MARK("list", 0);
      if (logit > minus_infinity() && key_of(logit, token) >= floor_) {
        keys_[atomic_add(listed, 1u)] = key_of(logit, token);
        LS_MARK("rare", 0);
      }
    });
    barrier();
    listed_ = int(listed[0]);
    barrier();
    if (listed_ > count) floor_ = threshold(count, [&](auto visit) { for_each([&](u64 key) { visit(key, 1); }); });
  }

  // Bias, mask, penalties, top-k, top-p, min-p and temperature, for the token at `position`. `mask` may be null.
  LS_DEVICE void run(const float* logits, int width, int position, const u32* mask) {
    const bool greedy = control_.temperature == 0;
    keep_best(adjust(logits, width, position, mask), width, greedy ? 1 : control_.top_k > 0 ? control_.top_k : width);
    sharpness_ = greedy ? 1 : minimum(1 / control_.temperature, 1e30f);
    total_ = 1;
    if (listed_ <= 1) return;
    if (control_.top_p < 1) {
      const auto masses = [&](auto visit) {
        for_each([&](u64 key) { visit(key, fixed_point(fast_exp(value_of(key) - peak_))); });
      };
      raise_floor(threshold(u64(double(control_.top_p) * double(sum(masses))) + 1, masses));
    }
    if (control_.min_p > 0) raise_floor(key_of(peak_ + kLn2 * fast_log2(control_.min_p), kTokenMask));
    const u64 total = sum([&](auto visit) { for_each([&](u64 key) { visit(key, fixed_point(probability(key))); }); });
    total_ = float(double(total) * 0x1p-40);
  }

  LS_DEVICE float probability(u64 key) const { return fast_exp((value_of(key) - peak_) * sharpness_) / total_; }

  // Shares the candidates out among the threads.
  template <class Visit>
  LS_DEVICE void for_each(Visit visit) const {
    for (int i = thread_id(); i < listed_; i += threads_)
      if (const u64 key = keys_[i]; key >= floor_) visit(key);
  }

  // The number of candidates that are better.
  LS_DEVICE int rank_of(u64 key) const {
    int rank = 0;
    for (int i = 0; i < listed_; i++) rank += keys_[i] > key;
    return rank;
  }

  // Of all the numbers that any thread's `each` visits; 0 if there are none.
  template <class Each>
  LS_DEVICE u64 largest(Each each) const {
    u64 own = 0;
    each([&](u64 number) { own = number > own ? number : own; });
    return gather([&](u64* result) {
      if (own) atomic_max(result, own);
    });
  }

 private:
  template <class Visit>
  LS_DEVICE void for_each_logit(const float* logits, int width, Visit visit) const {
    if (!considered_) return for_each_loaded(thread_id(), width, threads_, [&](int i) { return logits[i]; }, visit);
    const int token = thread_id() < considered_count_ ? considered_[thread_id()] : -1;
    if (token >= 0) visit(logits[token], token);
  }

  template <class Contribute>
  static LS_DEVICE u64 gather(Contribute contribute) {
    LS_SHARED u64 result[1];
    if (thread_id() == 0) result[0] = 0;
    barrier();
    contribute(result);
    barrier();
    const u64 value = result[0];
    barrier();
    return value;
  }

  // Here and below, `each` visits (key, weight).
  template <class Each>
  LS_DEVICE u64 sum(Each each) const {
    u64 own = 0;
    each([&](u64, u64 weight) { own += weight; });
    return gather([&](u64* result) {
      if (own) atomic_add(result, own);
    });
  }

  // A threshold that the fewest best keys whose weights reach `goal` pass, and no others; 0 if they never reach it.
  // Radix select: a byte at a time, from a histogram of the keys that agree with it so far.
  template <class Each>
  LS_DEVICE u64 threshold(u64 goal, Each each) const {
    constexpr int kBuckets = 256;
    u64 *const weights = bucket_weights(), *const outcome = weights + kBuckets;  // the bucket, and the goal within it
    u32* const members = bucket_members();
    u64 prefix = 0;
    LS_ROLLED for (int shift = 32 + kTokenBits - 8; shift >= 0; shift -= 8) {
      if (thread_id() < kBuckets) weights[thread_id()] = 0, members[thread_id()] = 0;
      if (thread_id() == 0) outcome[1] = 0;
      barrier();
      each([&](u64 key, u64 weight) {
        if (key >> shift >> 8 != prefix >> shift >> 8) return;
        atomic_add(weights + (key >> shift & 255), weight);
        atomic_add(members + (key >> shift & 255), 1u);
      });
      barrier();
      if (thread_id() < kBuckets && members[thread_id()]) {
        u64 above = 0;
        for (int bucket = thread_id() + 1; bucket < kBuckets; bucket++) above += weights[bucket];
        if (above < goal && goal <= above + weights[thread_id()]) outcome[0] = thread_id(), outcome[1] = goal - above;
      }
      barrier();
      goal = outcome[1];
      const bool decided = goal == 0 || members[outcome[0]] == 1;
      if (goal) prefix |= outcome[0] << shift;
      barrier();
      if (decided) break;
    }
    return prefix;
  }

  static LS_DEVICE u64* bucket_weights() {
    LS_SHARED u64 weights[256 + 2];
    return weights;
  }

  static LS_DEVICE u32* bucket_members() {
    LS_SHARED u32 members[256];
    return members;
  }

  LS_DEVICE void raise_floor(u64 floor) { floor_ = floor > floor_ ? floor : floor_; }

  LS_DEVICE const float* adjust(const float* logits, int width, int position, const u32* mask) const {
    const bool scaled = control_.repeat_penalty != 1;
    const bool lowered = control_.presence_penalty != 0 || control_.frequency_penalty != 0;
    if (!(scaled || lowered || control_.biased || mask)) return logits;
    for_each_logit(logits, width, [&](float logit, int token) {
      if (control_.biased) logit += sampler_.bias[token];
      adjusted_[token] = mask && !(mask[token / 32] >> token % 32 & 1) ? minus_infinity() : logit;
    });
    barrier();
    if (scaled)
      for_each_seen(lesser(position, control_.repeat_window), position, width, [&](float& logit, float) {
        logit = logit > 0 ? logit / control_.repeat_penalty : logit * control_.repeat_penalty;
      });
    if (lowered)
      for_each_seen(
          lesser(position - control_.reply_start, control_.reply_window), position, width,
          [&](float& logit, float count) { logit -= count * control_.frequency_penalty + control_.presence_penalty; });
    return adjusted_;
  }

  // Once for each token among the `length` before `position`, with its adjusted logit and its count.
  template <typename Change>
  LS_DEVICE void for_each_seen(int length, int position, int width, Change change) const {
    u32* const counts = reinterpret_cast<u32*>(keys_);  // no candidate is listed until the logits are adjusted
    const auto for_history = [&](auto visit) {
      for (int i = position - length + thread_id(); i < position; i += threads_)
        if (const int token = sampler_.tokens[i]; u32(token) < u32(width)) visit(token);
      barrier();
    };
    for_history([&](int token) { counts[token] = 0; });
    for_history([&](int token) { atomic_add(counts + token, 1u); });
    for_history([&](int token) {
      const u32 count = atomic_max(counts + token, ~0u);  // only the first thread to come sees the count
      if (count != ~0u) change(adjusted_[token], float(count));
    });
  }

  const ls_sampler& sampler_;
  const ls_control& control_;
  const int threads_;
  u64* const keys_;
  float* const adjusted_;
  const int32_t* considered_ = nullptr;
  int considered_count_ = 0, listed_ = 0;
  u64 floor_ = 0;  // listed keys below this are no candidates
  float peak_ = 0, sharpness_ = 1, total_ = 1;
};

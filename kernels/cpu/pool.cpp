#include "pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>

namespace {

// Long enough to bridge the host's work between two passes, so that a worker sleeps only between replies.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kSpinsPerYield = 512;
constexpr size_t kStackBytes = 2 << 20;

// A flag and not a count: while it is set, its cache line stays shared between the cores.
alignas(64) std::atomic<bool> progressed{false};

void note_progress() {
  if (!progressed.load(std::memory_order_relaxed)) progressed.store(true, std::memory_order_relaxed);
}

bool has_unclaimed(uint64_t ticket) { return uint32_t(ticket) < ticket >> 32; }

// Yielding now and then keeps a machine with more threads than cores moving.
void relax(unsigned spins) {
  if (spins % kSpinsPerYield == 0) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

ls_pool* ls_pool::create(int threads) {
  auto* pool = new ls_pool;
  pool->worker_count_ = threads - 1;
  pool->workers_ = new pthread_t[threads - 1];
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  const auto serve = [](void* self) -> void* { return static_cast<ls_pool*>(self)->serve(), nullptr; };
  while (pool->started_ < pool->worker_count_ &&
         pthread_create(&pool->workers_[pool->started_], &attributes, serve, pool) == 0)
    pool->started_++;
  pthread_attr_destroy(&attributes);
  if (pool->started_ == pool->worker_count_) return pool;
  pool->destroy();
  return nullptr;
}

bool ls_pool::take_progress() { return progressed.exchange(false, std::memory_order_relaxed); }

void ls_pool::destroy() {
  pthread_mutex_lock(&mutex_);
  stopping_ = true;
  pthread_cond_broadcast(&wake_);
  pthread_mutex_unlock(&mutex_);
  for (int i = 0; i < started_; i++) pthread_join(workers_[i], nullptr);
  delete[] workers_;
  delete this;
}

void ls_pool::share(int count, const void* task, Call call) {
  task_ = task;
  call_ = call;
  finished_.store(0, std::memory_order_relaxed);
  ticket_ = uint64_t(count) << 32;
  if (sleepers_ > 0) {
    pthread_mutex_lock(&mutex_);
    pthread_cond_broadcast(&wake_);
    pthread_mutex_unlock(&mutex_);
  }
  take_tasks();
  for (unsigned spins = 1; finished_.load(std::memory_order_acquire) < count; spins++) relax(spins);
}

// Runs get shorter as the loop nears its end, so that the threads finish together.
bool ls_pool::take_tasks() {
  bool worked = false;
  for (uint64_t ticket = ticket_; has_unclaimed(ticket); ticket = ticket_) {
    const int first = int(uint32_t(ticket)), left = int(ticket >> 32) - first;
    const int run = std::max(1, left * 2 / (3 * threads()));
    if (!ticket_.compare_exchange_weak(ticket, ticket + run)) continue;
    for (int index = first; index < first + run; index++) {
      call_(task_, index);
      note_progress();
    }
    finished_.fetch_add(run, std::memory_order_release);
    worked = true;
  }
  return worked;
}

void ls_pool::serve() {
  using Clock = std::chrono::steady_clock;
  auto idle_since = Clock::now();
  for (unsigned spins = 1; !stopping_.load(std::memory_order_relaxed); spins++) {
    if (take_tasks()) spins = 1;
    relax(spins);
    if (spins == kSpinsPerYield) idle_since = Clock::now();
    if (spins % kSpinsPerYield == 0 && Clock::now() - idle_since > kSpinTime) {
      sleep_until_needed();
      spins = 0;
    }
  }
}

// share() stores the ticket and then reads sleepers_; this does the reverse. One of the two sees the other.
void ls_pool::sleep_until_needed() {
  pthread_mutex_lock(&mutex_);
  sleepers_++;
  if (!stopping_ && !has_unclaimed(ticket_)) pthread_cond_wait(&wake_, &mutex_);
  sleepers_--;
  pthread_mutex_unlock(&mutex_);
}

// A persistent thread pool for parallel loops.
#pragma once
#include <pthread.h>

#include <atomic>
#include <cstdint>

struct ls_pool {
 public:
  // Null when the threads cannot be started.
  static ls_pool* create(int threads);
  void destroy();

  // Whether any pool has finished a task since the last call.
  static bool take_progress();

  int threads() const { return worker_count_ + 1; }

  // Calls task(i) for every i below count, and returns when all are done. A thread takes a run of neighbouring
  // indices, so what it reads from memory stays sequential. Which thread runs a task never affects a result.
  template <class Task>
  void for_each(int count, const Task& task) {
    if (count == 1) return task(0);
    share(count, &task, [](const void* erased, int index) { (*static_cast<const Task*>(erased))(index); });
  }

 private:
  using Call = void (*)(const void* task, int index);

  void share(int count, const void* task, Call call);
  bool take_tasks();
  void serve();
  void sleep_until_needed();

  // The loop's length in the high half, and its first unclaimed index in the low half. A thread reads task_ and
  // call_ only after it has claimed an index, and they do not change until every index is finished.
  alignas(64) std::atomic<uint64_t> ticket_{0};
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> finished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t wake_ = PTHREAD_COND_INITIALIZER;
  int worker_count_ = 0;
  int started_ = 0;
  pthread_t* workers_ = nullptr;
};

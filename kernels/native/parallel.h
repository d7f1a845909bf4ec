// A parallel loop on XLA's thread pool.
//
// With several CPU devices every thread of the pool may be inside a kernel, so a caller that waited for a queued task
// would wait for ever. Here the caller claims tasks like everyone else, and waits only for those that are running.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ascua {

namespace ffi = xla::ffi;

// Waking a thread takes as long as a small matmul, so a worker waits this long for the next loop before it leaves.
constexpr std::chrono::microseconds kLinger(100);

struct Loop {
  int64_t count, threads;
  std::function<void(int64_t)> task;  // refers to the caller's stack, which lasts while any task is unfinished
  std::atomic<int64_t> claimed = 0, finished = 0;

  // Claims long runs first, which stream through memory, and short ones last, so that all threads end together.
  void work() {
    for (int64_t first = claimed; first < count;) {
      const int64_t run = std::max<int64_t>(1, (count - first) / (2 * threads));
      if (!claimed.compare_exchange_weak(first, first + run)) continue;
      for (int64_t index = first; index < first + run; ++index) task(index);
      finished += run;
      first = claimed;
    }
  }
};

// The pool's threads that serve loops, and the newest loop of any device.
class Crew {
 public:
  void post(ffi::ThreadPool& pool, const std::shared_ptr<Loop>& loop) {
    std::atomic_store(&newest_, loop);
    ++posts_;
    for (int64_t missing = std::min(loop->threads, loop->count) - 1 - workers_; missing > 0; --missing) {
      ++workers_;
      pool.Schedule([this] { serve(); });
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  void serve() {
    uint64_t seen;
    do {
      seen = posts_;
      std::atomic_load(&newest_)->work();
      for (const auto deadline = Clock::now() + kLinger; posts_ == seen && Clock::now() < deadline;) {
        std::this_thread::yield();
      }
    } while (posts_ != seen);
    --workers_;
    std::atomic_load(&newest_)->work();  // one posted a moment ago has counted on this worker
  }

  std::shared_ptr<Loop> newest_;
  std::atomic<uint64_t> posts_ = 0;
  std::atomic<int64_t> workers_ = 0;  // queued, working or lingering
};

// Runs task(0) to task(count - 1), and returns when all have finished.
inline void parallel_for(ffi::ThreadPool& pool, int64_t count, std::function<void(int64_t)> task) {
  static Crew* const crew = new Crew;  // never destroyed: a worker may still linger as the process exits
  const std::shared_ptr<Loop> loop(new Loop{count, std::max<int64_t>(1, pool.num_threads()), std::move(task)});
  if (count > 1) crew->post(pool, loop);
  loop->work();
  while (loop->finished < count) std::this_thread::yield();
}

}  // namespace ascua

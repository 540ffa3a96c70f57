// A work-stealing thread pool for loops that last microseconds.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

// Each thread starts on its own contiguous share of the items, so that it streams through memory,
// and then steals from the far end of the others'. The caller waits only for items that were
// claimed: a worker that is asleep or descheduled holds nothing up.
class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int id = 1; id < threads; id++) workers_.emplace_back([this, id] { serve(id); });
  }

  ~Pool() {
    stopping_ = true;
    announce();
    for (auto& worker : workers_) worker.join();
  }

  template <class Body>
  void for_each(int items, const Body& body) {
    run(items, &body,
        [](const void* erased, int item) { (*static_cast<const Body*>(erased))(item); });
  }

 private:
  // Not inlined, so that each body is compiled once.
  __attribute__((noinline)) void run(int items, const void* body, void (*call)(const void*, int)) {
    if (items <= 1 || workers_.empty()) {
      for (int item = 0; item < items; item++) call(body, item);
      return;
    }
    body_ = body, call_ = call;
    unfinished_.store(items, std::memory_order_relaxed);
    uint64_t threads = shares_.size();
    for (uint64_t id = 0; id < threads; id++) {
      uint64_t begin = items * id / threads, end = items * (id + 1) / threads;
      shares_[id].range.store(begin << 32 | end, std::memory_order_release);
    }
    announce();
    work(0);
    for (int spins = 0; unfinished_.load(std::memory_order_acquire); spins++) relax(spins);
  }

  // Longer than the Python between two steps, so that a busy engine never waits for a wake-up.
  static constexpr auto SPIN_TIME = std::chrono::milliseconds(3);

  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};  // begin << 32 | end
  };

  static void relax(int spins) {
    if (spins > 256) return std::this_thread::yield();
#if defined(__x86_64__)
    _mm_pause();
#endif
  }

  static int claim(Share& share, bool from_front) {
    uint64_t range = share.range.load(std::memory_order_acquire);
    while (range >> 32 < uint32_t(range)) {
      uint64_t rest = from_front ? range + (uint64_t{1} << 32) : range - 1;
      if (share.range.compare_exchange_weak(range, rest))
        return from_front ? range >> 32 : uint32_t(rest);
    }
    return -1;
  }

  void announce() {
    epoch_++;
    if (sleepers_) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
  }

  void work(int id) {
    int threads = shares_.size(), finished = 0;
    for (int offset = 0; offset < threads; offset++) {
      Share& share = shares_[(id + offset) % threads];
      for (int item; (item = claim(share, offset == 0)) >= 0; finished++) call_(body_, item);
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  void serve(int id) {
    for (uint64_t seen = 0; !stopping_; work(id)) {
      auto sleep_at = std::chrono::steady_clock::now() + SPIN_TIME;
      for (int spins = 0; epoch_ == seen && !stopping_; spins++) {
        relax(spins);
        if (spins % 64 || std::chrono::steady_clock::now() < sleep_at) continue;
        std::unique_lock<std::mutex> lock(mutex_);
        sleepers_++;
        wake_.wait(lock, [&] { return epoch_ != seen || stopping_; });
        sleepers_--;
      }
      seen = epoch_;
    }
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* body_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  alignas(64) std::atomic<uint64_t> epoch_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Working memory that grows on demand, aligned to a cache line.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    size_t lines = count * sizeof(T) / sizeof(Line) + 2;
    if (lines_.size() < lines) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

// Sharing the numbers of tasks out among threads.
//
// Each thread starts with one stretch of consecutive tasks. It can then reuse the input that it
// prepared, and read the weights as one stream, which is the only way to reach the speed of memory.
// A thread that runs out takes half of the longest stretch that is left, so all finish together.
#pragma once

#include <atomic>
#include <cstdint>
#include <new>
#include <vector>

namespace hfq {

class Supply {
 public:
  Supply(int64_t tasks, int threads) : stretches_(threads) {
    if (tasks > INT32_MAX) throw std::bad_alloc();  // their results would not fit in memory
    for (int i = 0; i < threads; ++i) {
      stretches_[i].left.store(pack(tasks * i / threads, tasks * (i + 1) / threads),
                               std::memory_order_relaxed);
    }
  }

  // Calls f(task) until no task is left. A thread beyond the first `threads` gets none.
  template <class F>
  void drain(F&& f) {
    const size_t seat = arrived_++;
    if (seat >= stretches_.size()) return;
    std::atomic<uint64_t>& own = stretches_[seat].left;
    do {
      for (uint64_t left = own; length(left) > 0; left = own) {
        if (own.compare_exchange_weak(left, left + 1)) f(first(left));
      }
    } while (refill(own));
  }

 private:
  // The first task that nobody has taken, and the end, share one word so that they change together.
  struct alignas(64) Stretch {
    std::atomic<uint64_t> left;
  };

  static uint64_t pack(int64_t first, int64_t end) { return uint64_t(end) << 32 | first; }
  static int64_t first(uint64_t left) { return uint32_t(left); }
  static int64_t end(uint64_t left) { return left >> 32; }
  static int64_t length(uint64_t left) { return end(left) - first(left); }

  // Moves the later half of the longest stretch to `own`, which is empty. False if all are empty.
  bool refill(std::atomic<uint64_t>& own) {
    for (;;) {
      Stretch* longest = nullptr;
      uint64_t left = 0;
      for (Stretch& stretch : stretches_) {
        if (const uint64_t each = stretch.left; length(each) > length(left))
          longest = &stretch, left = each;
      }
      if (!longest) return false;
      const int64_t middle = first(left) + length(left) / 2;
      if (longest->left.compare_exchange_strong(left, pack(first(left), middle))) {
        own = pack(middle, end(left));
        return true;
      }
    }
  }

  std::vector<Stretch> stretches_;
  std::atomic<size_t> arrived_{0};
};

}  // namespace hfq

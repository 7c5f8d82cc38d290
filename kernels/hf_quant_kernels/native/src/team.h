// Putting several threads on one piece of work.
//
// A single product opens an OpenMP region of its own. A stack of layers has hundreds of steps of a
// few microseconds, each of which would pay for a region's system calls. So it opens one region, in
// which one thread leads and the others wait for each step by spinning.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <thread>

namespace hfq {

class Team {
 public:
  // The team that the calling thread leads, if any.
  static inline thread_local Team* led = nullptr;

  // Runs `body` on the calling thread, with up to `threads - 1` others ready to help it.
  static void lead(int threads, const std::function<void()>& body) {
    if (threads <= 1) return body();
    Team team;
    std::exception_ptr failure;
    const std::thread::id leader = std::this_thread::get_id();
#pragma omp parallel num_threads(threads)
    if (std::this_thread::get_id() == leader) {
      led = &team;
      try {
        body();
      } catch (...) {
        failure = std::current_exception();  // an exception must not leave an OpenMP region
      }
      led = nullptr;
      team.state_ = kDismissed;
    } else {
      team.help();
    }
    if (failure) std::rethrow_exception(failure);
  }

  // The leader runs `work`, and so does each helper that arrives before the leader has finished.
  // A helper that the system has put to sleep between two steps therefore delays nothing.
  void share(const std::function<void()>& work) {
    work_ = &work;
    state_.store(++steps_ * kStep | kOpen, std::memory_order_release);
    work();
    state_.fetch_and(~kOpen);
    for (int spins = 0; state_.load(std::memory_order_acquire) & kHelpers; ++spins) pause(spins);
  }

 private:
  // `state_` holds the number of helpers at work, whether more may join, and the step's number.
  static constexpr uint64_t kHelpers = (1 << 20) - 1, kOpen = 1 << 20, kStep = 1 << 21;
  static constexpr uint64_t kDismissed = ~uint64_t(0);

  void help() {
    uint64_t last_step = 0;
    for (int spins = 0;; ++spins) {
      uint64_t state = state_.load(std::memory_order_acquire);
      if (state == kDismissed) return;
      if (!(state & kOpen) || state / kStep == last_step) {
        pause(spins);
      } else if (state_.compare_exchange_weak(state, state + 1)) {
        (*work_)();
        state_.fetch_sub(1, std::memory_order_release);
        last_step = state / kStep;
        spins = 0;
      }
    }
  }

  // A long wait means that there are more threads than cores, so it gives the core away.
  static void pause(int& spins) {
    if (spins > 1000) {
      spins = 0;
      std::this_thread::yield();
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  alignas(64) std::atomic<uint64_t> state_{0};
  const std::function<void()>* work_ = nullptr;
  uint64_t steps_ = 0;
};

// Runs `work` on up to `threads` threads at once. It must throw nothing, and each call of it must
// take from a shared supply of work until none is left.
inline void run_together(int threads, const std::function<void()>& work) {
  if (threads <= 1) return work();
  if (Team::led) return Team::led->share(work);
#pragma omp parallel num_threads(threads)
  work();
}

}  // namespace hfq

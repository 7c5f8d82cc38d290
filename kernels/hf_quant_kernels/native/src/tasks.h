// Running tasks on threads, each with private scratch memory.
//
// One task computes each of its results whole, in a fixed order, so results do not depend on the
// number of threads.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "api.h"
#include "simd.h"
#include "supply.h"
#include "team.h"

namespace hfq {

// An expert's tokens lie all over a large buffer, each on a page of its own. With small pages,
// mapping and finding them takes longer than the writes do. The system is free to refuse.
inline void ask_for_huge_pages(const char* memory, int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (uintptr_t(memory) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (uintptr_t(memory) + bytes) & ~(kHugePage - 1);
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Uninitialised memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : memory_(new char[count * sizeof(T) + 64]) {
    ask_for_huge_pages(memory_.get(), count * sizeof(T));
  }
  T* data() const { return reinterpret_cast<T*>((uintptr_t(memory_.get()) + 63) & ~uintptr_t(63)); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  std::unique_ptr<char[]> memory_;
};

// Independent tasks of several jobs, which the threads share out with no wait between the jobs.
class Tasks {
 public:
  // A thread that comes to this job calls `make_worker()` once, then calls that worker with the
  // numbers of its tasks.
  template <class MakeWorker>
  void add(int64_t count, MakeWorker make_worker) {
    if (count <= 0) return;
    total_ += count;
    jobs_.push_back({total_ - count, total_,
                     [make_worker = std::move(make_worker)]() -> std::unique_ptr<Worker> {
                       return std::make_unique<WorkerFrom<MakeWorker>>(make_worker);
                     }});
  }

  void run(int threads) const {
    if (total_ == 0) return;
    threads = int(std::clamp<int64_t>(threads, 1, total_));
    Supply supply(total_, threads);
    std::atomic<bool> out_of_memory{false};
    const auto work = [&] {
      try {
        const Job* job = nullptr;
        std::unique_ptr<Worker> worker;
        supply.drain([&](int64_t task) {
          if (!job || task < job->first || task >= job->end) {
            for (job = jobs_.data(); task >= job->end;) ++job;
            // The next worker may need this one's matrix unit (see amx.h), and reuses its memory.
            worker.reset();
            worker = job->make_worker();
          }
          worker->run(task - job->first);
        });
      } catch (const std::bad_alloc&) {
        out_of_memory = true;  // an exception must not leave an OpenMP region
      }
    };
    run_together(threads, std::cref(work));
    if (out_of_memory) throw std::bad_alloc();
  }

 private:
  struct Worker {
    virtual ~Worker() = default;
    virtual void run(int64_t task) = 0;
  };

  template <class MakeWorker>
  struct WorkerFrom : Worker {
    explicit WorkerFrom(const MakeWorker& make_worker) : call(make_worker()) {}
    void run(int64_t task) override { call(task); }
    std::invoke_result_t<const MakeWorker&> call;
  };

  struct Job {
    int64_t first, end;  // of its tasks' numbers among those of all jobs
    std::function<std::unique_ptr<Worker>()> make_worker;
  };

  std::vector<Job> jobs_;
  int64_t total_ = 0;
};

// Runs a single job.
template <class MakeWorker>
void run_tasks(int64_t count, int threads, MakeWorker make_worker) {
  Tasks tasks;
  tasks.add(count, std::move(make_worker));
  tasks.run(threads);
}

// Calls f(row) for each row of a cheap step. A few rows take less time than sharing them out does.
template <class F>
void for_rows(int64_t rows, int threads, F f) {
  if (rows >= 8) return run_tasks(rows, threads, [&] { return f; });
  for (int64_t row = 0; row < rows; ++row) f(row);
}

// Runs the body of an entry point, which no exception may leave.
template <class F>
Status guarded(F&& f) {
  try {
    return f() ? kOk : kBadArgument;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  } catch (const std::invalid_argument&) {
    return kBadArgument;
  }
}

}  // namespace hfq

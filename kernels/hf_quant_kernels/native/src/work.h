// Cutting a product into tasks, and running them on threads with private scratch memory.
//
// One task computes each of its results whole, in a fixed order, so results do not depend on the
// number of threads.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "api.h"
#include "simd.h"

namespace hfq {

// Uninitialised memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : memory_(new char[count * sizeof(T) + 64]) {}
  T* data() const { return reinterpret_cast<T*>((uintptr_t(memory_.get()) + 63) & ~uintptr_t(63)); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  std::unique_ptr<char[]> memory_;
};

// Each thread calls `make_worker()` once, then calls that worker on runs of consecutive tasks. The
// first runs are long, so that a worker can reuse the input that it prepared. Later ones shrink, so
// that the threads finish together.
template <class MakeWorker>
void run_tasks(int64_t tasks, int threads, MakeWorker&& make_worker) {
  threads = int(std::min<int64_t>(threads, tasks));
  std::atomic<int64_t> next{0};
  std::atomic<bool> out_of_memory{false};
  auto work = [&] {
    try {
      auto worker = make_worker();
      for (int64_t first = next; first < tasks; first = next) {
        const int64_t end = first + ceil_div(tasks - first, 2 * threads);
        if (!next.compare_exchange_weak(first, end)) continue;
        for (int64_t task = first; task < end; ++task) worker(task);
      }
    } catch (const std::bad_alloc&) {
      out_of_memory = true;  // an exception must not leave an OpenMP region
    }
  };
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    work();
  } else if (tasks > 0) {
    work();
  }
  if (out_of_memory) throw std::bad_alloc();
}

// Runs the body of an entry point, which no exception may leave.
template <class F>
Status guarded(F&& f) {
  try {
    return f() ? kOk : kBadArgument;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

// Some of the tokens that go to one expert: positions first .. first + count - 1 of the caller's
// order of the tokens.
struct Batch {
  int64_t expert, first, count;
  // The number of tokens in all of this expert's batches. The kernel is picked by this number, so
  // that the rounding of a token's result does not depend on which batch it fell into.
  int64_t expert_tokens;
};

// The most tokens in a batch: few enough that their activations stay in cache while the weights
// are streamed.
constexpr int kBatchTokens = kHasWideKernels ? 192 : 96;
constexpr int kTaskRows = 48;  // a multiple of every kernel's tile

inline void add_batches(std::vector<Batch>& batches, int64_t expert, int64_t first, int64_t count) {
  if (count == 0) return;
  const int64_t even = ceil_div(count, ceil_div(count, kBatchTokens));
  const int64_t size = std::min(round_up(even, kHasWideKernels ? kLanes : 12), count);
  for (int64_t done = 0; done < count; done += size) {
    batches.push_back({expert, first + done, std::min(size, count - done), count});
  }
}

// A task's results, before they are scaled and stored.
template <class T>
using Tile = T[kBatchTokens][kTaskRows];

// Each thread makes a `Kernel(problem, longest batch)`. It runs `kernel.prepare(batch)` when it
// comes to a batch, then `kernel.compute(batch, first_row, rows)` for slices of the weight's rows.
template <class Kernel, class Problem>
void run_kernel(const Problem& problem, const std::vector<Batch>& batches, int64_t rows,
                int threads) {
  const int64_t slices = ceil_div(rows, kTaskRows);
  int64_t longest = 0;
  for (const Batch& batch : batches) longest = std::max(longest, batch.count);
  run_tasks(int64_t(batches.size()) * slices, threads, [&] {
    return [&, kernel = Kernel(problem, longest), prepared = int64_t(-1)](int64_t task) mutable {
      const Batch& batch = batches[task / slices];
      if (std::exchange(prepared, task / slices) != task / slices) kernel.prepare(batch);
      const int64_t first_row = task % slices * kTaskRows;
      kernel.compute(batch, first_row, std::min<int64_t>(kTaskRows, rows - first_row));
    };
  });
}

// Gives the experts with many tokens to the Wide kernel, where the build has one.
template <class Narrow, class Wide, class Problem>
void run_batches(const Problem& problem, const std::vector<Batch>& batches, int64_t rows,
                 int threads) {
  if constexpr (kHasWideKernels) {
    std::vector<Batch> few, many;
    for (const Batch& batch : batches)
      (batch.expert_tokens < Wide::kLeastTokens ? few : many).push_back(batch);
    run_kernel<Wide>(problem, many, rows, threads);
    run_kernel<Narrow>(problem, few, rows, threads);
  } else {
    run_kernel<Narrow>(problem, batches, rows, threads);
  }
}

// Calls f with `count`, which is 1 to Most, as a compile-time constant.
template <int Most, class F>
HFQ_INLINE void with_count(int64_t count, F&& f) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, f);
  }
  f(std::integral_constant<int, Most>{});
}

}  // namespace hfq

// Cutting a product into tasks: batches of tokens by slices of the weight's rows.
#pragma once

#include "tasks.h"

namespace hfq {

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

inline std::vector<Batch> take_batches(std::vector<Batch>& batches, int64_t least_expert_tokens) {
  std::vector<Batch> taken;
  size_t kept = 0;
  for (const Batch& batch : batches) {
    if (batch.expert_tokens < least_expert_tokens)
      batches[kept++] = batch;
    else
      taken.push_back(batch);
  }
  batches.resize(kept);
  return taken;
}

// A task's results, before they are scaled and stored.
template <class T>
using Tile = T[kBatchTokens][kTaskRows];

// The rows of one task. A kernel that needs another number specializes this.
template <class Kernel>
inline constexpr int kSliceRows = kTaskRows;

// Each thread makes a `Kernel(problem, longest batch)`. It runs `kernel.prepare(batch)` when it
// comes to a batch, then `kernel.compute(batch, first_row, rows)` for slices of the weight's rows.
template <class Kernel, class Problem>
void add_kernel(Tasks& tasks, const Problem& problem, std::vector<Batch> batches, int64_t rows) {
  constexpr int64_t kRows = kSliceRows<Kernel>;
  const int64_t slices = ceil_div(rows, kRows), count = int64_t(batches.size()) * slices;
  int64_t longest = 0;
  for (const Batch& batch : batches) longest = std::max(longest, batch.count);
  tasks.add(count, [=, batches = std::move(batches)] {
    return [&, kernel = Kernel(problem, longest), prepared = int64_t(-1)](int64_t task) mutable {
      const Batch& batch = batches[task / slices];
      if (std::exchange(prepared, task / slices) != task / slices) kernel.prepare(batch);
      const int64_t first_row = task % slices * kRows;
      kernel.compute(batch, first_row, std::min<int64_t>(kRows, rows - first_row));
    };
  });
}

// Takes the experts that have at least Kernel::kLeastTokens out of `batches`, and adds their tasks.
template <class Kernel, class Problem>
void add_kernel_for_many(Tasks& tasks, const Problem& problem, std::vector<Batch>& batches,
                         int64_t rows) {
  add_kernel<Kernel>(tasks, problem, take_batches(batches, Kernel::kLeastTokens), rows);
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

// See coded_queries.h.
#include "coded_queries.h"

#include "code_product.h"
#include "few_queries.h"

namespace hfq {
namespace {

class CodedQueriesKernel {
 public:
  CodedQueriesKernel(const Attention& a, const Visibility& visibility)
      : a_(a),
        visibility_(visibility),
        queries_(a.tokens * (a.heads.query_heads / a.heads.key_heads)),
        length_(round_up(std::max(a.heads.size, kCodeBlock), kLanes)),
        inputs_(queries_ * length_),
        product_(a, length_, 4 * a.cache.coded.block_stride) {}

  // Writes one partial result for each query of the group.
  void compute(int64_t group_index, int64_t run, float* partials) {
    const QueryGroup group(a_, group_index);
    if (std::exchange(prepared_, group_index) != group_index)
      read_scaled_queries(a_, group, queries_, inputs_.data(), length_);
    for (int64_t query = 0; query < queries_; query += kQueries) {
      attend(group, query, std::min<int64_t>(kQueries, queries_ - query), run,
             partials + query * partial_size(a_));
    }
  }

 private:
  static constexpr int kQueries = CodeProduct::kQueries;
  static constexpr int64_t kScoresStride = kRunKeys + kLanes;

  void attend(const QueryGroup& group, int64_t query, int64_t count, int64_t run, float* partials) {
    const CodedSpan& span = a_.cache.coded;
    const int64_t stride = partial_size(a_), start = run * kRunKeys;
    std::fill_n(partials, count * stride, 0.f);
    // `first` and `end` count from the run's start, and `Visibility` from the span's first key.
    const Visible reach = group.reach(visibility_, query, count);
    const int64_t skipped = start - span.first;
    const int64_t first = std::max<int64_t>(std::min(reach.first, span.end) - skipped, 0);
    const int64_t end = std::min({reach.end - skipped, span.end - start, kRunKeys});
    if (first >= end) {
      for (int64_t q = 0; q < count; ++q) partials[q * stride] = -INFINITY;
      return;
    }
    const int64_t first_block = first / kCodeBlock, end_block = ceil_div(end, kCodeBlock);
    const auto block = [&](int64_t i) {
      return CodeBlock(a_, group.batch, group.key_head, run * kRunBlocks + i);
    };
    alignas(64) float scores[kQueries * kScoresStride];
    std::fill_n(scores, count * kScoresStride, 0.f);
    for (int64_t i = first_block; i < end_block; ++i)
      product_.add(block(i).keys, count, &inputs_[query * length_], length_,
                   scores + i * kCodeBlock, kScoresStride);
    for (int64_t q = 0; q < count; ++q) {
      float* own = scores + q * kScoresStride;
      weigh_scores(a_, visibility_, group, query + q, first + skipped, end - first, own + first,
                   partials + q * stride);
      std::fill(own + first_block * kCodeBlock, own + first, 0.f);
      std::fill(own + end, own + end_block * kCodeBlock, 0.f);
    }
    for (int64_t i = first_block; i < end_block; ++i)
      product_.add(block(i).values, count, scores + i * kCodeBlock, kScoresStride,
                   partials + kPartialHeader, stride);
  }

  const Attention& a_;
  const Visibility& visibility_;
  const int64_t queries_, length_;
  Buffer<float> inputs_;
  CodeProduct product_;
  int64_t prepared_ = -1;
};

}  // namespace

void add_coded_runs(Tasks& tasks, const Attention& a, const Visibility& visibility, float* partials,
                    int64_t group_stride, int64_t run_stride) {
  const int64_t runs = coded_runs(a.cache.coded);
  tasks.add(a.batch * a.heads.key_heads * runs, [=, &a, &visibility] {
    return [=, kernel = CodedQueriesKernel(a, visibility)](int64_t task) mutable {
      const int64_t group = task / runs, run = task % runs;
      kernel.compute(group, run, partials + group * group_stride + run * run_stride);
    };
  });
}

}  // namespace hfq

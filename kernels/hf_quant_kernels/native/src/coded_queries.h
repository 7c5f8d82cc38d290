// Attention of a few tokens over the codes of a quantized cache, which are never decoded to memory.
// As in few_queries.h, a task takes a fixed run of one key head's cache and leaves a partial
// softmax.
#pragma once

#include "code_blocks.h"
#include "scores.h"

namespace hfq {

constexpr int64_t kRunBlocks = 4, kRunKeys = kRunBlocks * kCodeBlock;

// The runs that hold a visible position.
inline int64_t coded_runs(const CodedSpan& span) {
  return span.first < span.end ? ceil_div(span.end, kRunKeys) : 0;
}

// Adds a task for each run of each group of queries, which writes their partial results.
void add_coded_runs(Tasks& tasks, const Attention& a, const Visibility& visibility, float* partials,
                    int64_t group_stride, int64_t run_stride);

}  // namespace hfq

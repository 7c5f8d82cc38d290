// Attention of a few tokens, which is bound by reading the cache. A task takes one block of one key
// head's cache, reads it once for all the queries that share it, and leaves a partial softmax.
// The blocks have a fixed size, so the result does not depend on the number of threads.
#pragma once

#include "projection.h"
#include "scores.h"

namespace hfq {

constexpr int64_t kBlockKeys = 128;

// One query's result over one block: its largest score, the sum of its weights, and from
// kPartialHeader on the weighted values.
constexpr int64_t kPartialHeader = kLanes;
inline int64_t partial_size(const Attention& a) {
  return kPartialHeader + round_up(a.value_size, kLanes);
}

// Writes a group's queries times the scale, `length` floats apart, with zeros up to a whole vector.
inline void read_scaled_queries(const Attention& a, const QueryGroup& group, int64_t queries,
                                float* out, int64_t length) {
  const float scale = float(a.scoring.scale);
  for (int64_t query = 0; query < queries; ++query) {
    const Values input = group.input(a, query);
    for (int64_t i = 0; i < a.heads.size; i += kLanes)
      store(out + query * length + i, read(input, i, a.heads.size - i) * scale);
  }
}

// Turns one query's scores for `count` keys from `first` into weights in place, and writes the
// header of its partial result. It overwrites a vector beyond the scores too.
__attribute__((noinline)) inline void weigh_scores(const Attention& a, const Visibility& visibility,
                                                   const QueryGroup& group, int64_t query,
                                                   int64_t first, int64_t count, float* scores,
                                                   float* partial) {
  if (const float cap = float(a.scoring.soft_cap)) {
    std::fill_n(scores + count, kLanes, 0.f);
    for (int64_t i = 0; i < count; i += kLanes)
      store(scores + i, soft_capped(load<Floats>(scores + i), cap));
  }
  visibility.apply(group.batch, group.head(query), group.token(query), first, first + count, scores,
                   1);
  std::fill_n(scores + count, kLanes, -INFINITY);
  Floats largest = splat(-INFINITY), total{};
  for (int64_t i = 0; i < count; i += kLanes) largest = at_least(largest, load<Floats>(scores + i));
  largest = splat(largest_lane(largest));
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weights = softmax_weight(load<Floats>(scores + i), largest);
    store(scores + i, weights);
    total += weights;
  }
  partial[0] = largest[0], partial[1] = sum_lanes(total);
}

template <Type Stored>
class FewQueriesKernel {
 public:
  FewQueriesKernel(const Attention& a, const Visibility& visibility)
      : a_(a),
        visibility_(visibility),
        queries_(a.tokens * (a.heads.query_heads / a.heads.key_heads)),
        length_(round_up(a.heads.size, kLanes)),
        inputs_(queries_ * length_) {}

  // Writes one partial result for each query of the group.
  void compute(int64_t group_index, int64_t block, float* partials) {
    const QueryGroup group(a_, group_index);
    if (std::exchange(prepared_, group_index) != group_index)
      read_scaled_queries(a_, group, queries_, inputs_.data(), length_);
    for (int64_t query = 0; query < queries_; query += kQueries)
      attend(group, query, std::min<int64_t>(kQueries, queries_ - query), block,
             partials + query * partial_size(a_));
  }

 private:
  // The sums of this many queries with four keys, and their operands, just fill the registers.
  static constexpr int kQueries = kRegisters == 32 ? 6 : 3;
  using Scores = float[kBlockKeys + kLanes];

  void attend(const QueryGroup& group, int64_t query, int64_t queries, int64_t block,
              float* partials) const {
    const Visible reach = group.reach(visibility_, query, queries);
    const int64_t coded = coded_length(a_.cache), stride = partial_size(a_);
    const int64_t first = std::max(reach.first - coded, block * kBlockKeys);
    const int64_t end = std::min(reach.end - coded, (block + 1) * kBlockKeys);
    if (first >= end) {
      std::fill_n(partials, queries * stride, 0.f);
      for (int q = 0; q < queries; ++q) partials[q * stride] = -INFINITY;
      return;
    }
    const int64_t count = end - first;
    const Values keys = at(a_.cache.keys, group.batch, group.key_head, first);
    const Values values = at(a_.cache.values, group.batch, group.key_head, first);
    alignas(64) Scores scores[kQueries];
    with_count<kQueries>(queries, [&](auto each) HFQ_LAMBDA {
      score<each.value>(&inputs_[query * length_], keys, values, count, scores);
    });
    for (int q = 0; q < queries; ++q)
      weigh_scores(a_, visibility_, group, query + q, coded + first, count, scores[q],
                   partials + q * stride);
    with_count<kQueries>(queries, [&](auto each) HFQ_LAMBDA {
      int64_t i = 0;
      for (; i + 4 * kLanes <= a_.value_size; i += 4 * kLanes)
        weigh<each.value, 4>(scores, keys, values, count, i, kLanes, partials);
      for (; i < a_.value_size; i += kLanes)
        weigh<each.value, 1>(scores, keys, values, count, i, a_.value_size - i, partials);
    });
  }

  // This pass fetches the block's values, and the next fetches the next block's keys. Memory is
  // then never idle.
  template <int Queries>
  __attribute__((noinline)) void score(const float* inputs, Values keys, Values values,
                                       int64_t count, Scores* scores) const {
    const int64_t size = a_.heads.size, length = length_;
    const int64_t key_stride = a_.cache.keys.position_stride * size_of(Stored);
    const int64_t value_stride = a_.cache.values.position_stride * size_of(Stored);
    for (int64_t key = 0; key < count; key += 4) {
      const char* rows[4];  // past the last key, the tile repeats it
      for (int64_t r = 0; r < 4; ++r) {
        rows[r] = static_cast<const char*>(keys.data) + std::min(key + r, count - 1) * key_stride;
        for (int64_t line = 0; line < a_.value_size * size_of(Stored); line += 64)
          prefetch(values.data, (key + r) * value_stride + line);
      }
      Floats sums[Queries][4] = {};
      auto add = [&](int64_t i, int64_t left) HFQ_LAMBDA {
        Floats x[Queries];
        HFQ_UNROLLED(q, Queries) x[q] = in_register(load<Floats>(inputs + q * length + i));
        HFQ_UNROLLED(r, 4) {
          const Floats k = in_register(read(rows[r], Stored, i, left));
          HFQ_UNROLLED(q, Queries) sums[q][r] += k * x[q];
        }
      };
      int64_t i = 0;
      for (; i + kLanes <= size; i += kLanes) add(i, kLanes);
      if (i < size) add(i, size - i);
      HFQ_UNROLLED(q, Queries)
        store_four(scores[q] + key, sum_lanes(sums[q][0], sums[q][1], sums[q][2], sums[q][3]));
    }
  }

  // Sums Vectors vectors of the weighted values, from column `column`, of `lanes` lanes each.
  template <int Queries, int Vectors>
  __attribute__((noinline)) void weigh(const Scores* weights, Values keys, Values values,
                                       int64_t count, int64_t column, int64_t lanes,
                                       float* partials) const {
    const int64_t key_stride = a_.cache.keys.position_stride * size_of(Stored);
    const int64_t value_stride = a_.cache.values.position_stride * size_of(Stored);
    const char* row = static_cast<const char*>(from(values, column).data);
    int64_t next_key = count * key_stride + column * size_of(Stored);
    Floats sums[Queries][Vectors] = {};
    for (int64_t key = 0; key < count; ++key, row += value_stride, next_key += key_stride) {
      unroll<ceil_div(Vectors * kLanes * size_of(Stored), 64)>(
          [&](auto line) HFQ_LAMBDA { prefetch(keys.data, next_key + 64 * line); });
      Floats w[Queries];
      HFQ_UNROLLED(q, Queries) w[q] = in_register(splat(weights[q][key]));
      HFQ_UNROLLED(v, Vectors) {
        const Floats x = in_register(read(row, Stored, v * kLanes, Vectors > 1 ? kLanes : lanes));
        HFQ_UNROLLED(q, Queries) sums[q][v] += x * w[q];
      }
    }
    HFQ_UNROLLED(i, Queries * Vectors) {
      const int q = i / Vectors, v = i % Vectors;
      store(partials + q * partial_size(a_) + kPartialHeader + column + v * kLanes, sums[q][v]);
    }
  }

  const Attention& a_;
  const Visibility& visibility_;
  const int64_t queries_, length_;
  Buffer<float> inputs_;
  int64_t prepared_ = -1;
};

// Joins one query's partial results, which lie `stride` floats apart, and writes its output.
inline void join_partials(const Attention& a, float sink, float* partials, int64_t blocks,
                          int64_t stride, Values out) {
  float largest = sink;
  for (int64_t block = 0; block < blocks; ++block)
    largest = std::max(largest, partials[block * stride]);
  float total = softmax_weight(splat(sink), splat(largest))[0];
  for (float* partial = partials; partial < partials + blocks * stride; partial += stride) {
    partial[0] = softmax_weight(splat(partial[0]), splat(largest))[0];
    total += partial[0] * partial[1];
  }
  const float inverse = total == 0 ? 0 : 1 / total;
  for (int64_t i = 0; i < a.value_size; i += kLanes) {
    Floats sum{};
    for (int64_t block = 0; block < blocks; ++block)
      sum +=
          partials[block * stride] * load<Floats>(partials + block * stride + kPartialHeader + i);
    write(out, i, a.value_size - i, sum * inverse);
  }
}

}  // namespace hfq

// Attention of many tokens, which is bound by arithmetic. Each lane is a query, and each number of
// a key or a value is broadcast to all of them, so that no sum and no softmax crosses lanes. A task
// takes a tile of queries through the cache block by block, and rescales its sums as it goes.
#pragma once

#include "scores.h"

namespace hfq {

class ManyQueriesKernel {
  // One pass holds kPassRows by kPassVectors sums, which fill the registers.
  static constexpr int kPassRows = kLanes == 16 ? 8 : 4, kPassVectors = 3;
  static constexpr int kPassQueries = kPassVectors * kLanes, kPasses = 4, kKeys = 64;
  using Line = Floats[kPassVectors];  // one number for each query of a pass

 public:
  static constexpr int kTileQueries = kPasses * kPassQueries;

  ManyQueriesKernel(const Attention& a, const Visibility& visibility)
      : a_(a),
        visibility_(visibility),
        key_length_(round_up(a.heads.size, kLanes)),
        value_length_(round_up(a.value_size, kLanes)),
        keys_(kKeys * key_length_),
        values_(kKeys * value_length_),
        row_(std::max(key_length_, value_length_)),
        inputs_(kPasses * key_length_),
        sums_(kPasses * value_length_) {}

  void compute(const QueryGroup& group, int64_t first_query, int64_t count) {
    Pass passes[kPasses];
    const int64_t used = ceil_div(count, kPassQueries);
    for (int64_t i = 0; i < used; ++i) {
      const int64_t done = i * kPassQueries;
      passes[i] = {first_query + done, std::min<int64_t>(count - done, kPassQueries),
                   &inputs_[i * key_length_], &sums_[i * value_length_]};
      start(group, passes[i]);
    }
    const Visible reach = group.reach(visibility_, first_query, count);
    for (int64_t first = reach.first; first < reach.end; first += kKeys) {
      const int64_t keys = std::min<int64_t>(kKeys, reach.end - first);
      widen(a_.cache.keys, group, first, keys, a_.heads.size, keys_.data());
      widen(a_.cache.values, group, first, keys, a_.value_size, values_.data());
      for (int64_t i = 0; i < used; ++i) add_block(group, passes[i], first, keys);
    }
    for (int64_t i = 0; i < used; ++i) finish(group, passes[i]);
  }

 private:
  struct Pass {
    int64_t first, count;  // of its queries
    Line *inputs, *sums;
    Line largest, total;
    Visible reach, common;  // the keys that any of its queries sees, and that all see plainly
  };

  static float& lane(Line& line, int64_t query) { return reinterpret_cast<float*>(line)[query]; }

  void start(const QueryGroup& group, Pass& pass) {
    std::memset(pass.inputs, 0, key_length_ * sizeof(Line));
    std::memset(pass.sums, 0, value_length_ * sizeof(Line));
    pass.reach = group.reach(visibility_, pass.first, pass.count);
    pass.common = pass.reach;
    for (int64_t q = 0; q < pass.count; ++q) {
      const int64_t query = pass.first + q, head = group.head(query);
      copy(group.input(a_, query), floats(row_.data()), a_.heads.size);
      for (int64_t i = 0; i < a_.heads.size; ++i)
        lane(pass.inputs[i], q) = row_[i] * float(a_.scoring.scale);
      // A sink counts as a key that came first and has no value.
      const float sink = lane(pass.largest, q) = sink_of(a_.scoring, head);
      lane(pass.total, q) = sink == -INFINITY ? 0 : 1;
      const Visible seen = visibility_.of(group.batch, head, group.token(query));
      pass.common.first = std::max(pass.common.first, seen.first);
      pass.common.end = std::min(pass.common.end, seen.is_plain ? seen.end : 0);
    }
  }

  // Copies a block of the cache as float32, with zeros after each row and after the last.
  static void widen(const Strided& cache, const QueryGroup& group, int64_t first, int64_t count,
                    int64_t size, float* to) {
    const int64_t length = round_up(size, kLanes);
    for (int64_t key = 0; key < count; ++key) {
      const Values row = at(cache, group.batch, group.key_head, first + key);
      for (int64_t i = 0; i < size; i += kLanes)
        store(to + key * length + i, read(row, i, size - i));
    }
    std::fill(to + count * length, to + round_up(count, kPassRows) * length, 0.f);
  }

  // Adds to sums[r] the sum over k of numbers[r * row_stride + k * depth_stride] * lines[k].
  HFQ_INLINE static void multiply(const float* numbers, int64_t row_stride, int64_t depth_stride,
                                  const Line* lines, int64_t depth, Line (&sums)[kPassRows]) {
    for (int64_t k = 0; k < depth; ++k, numbers += depth_stride) {
      Line line;
      unroll<kPassVectors>([&](auto v) HFQ_LAMBDA { line[v] = in_register(lines[k][v]); });
      unroll<kPassRows>([&](auto r) HFQ_LAMBDA {
        const Floats number = in_register(splat(numbers[r * row_stride]));
        unroll<kPassVectors>([&](auto v) HFQ_LAMBDA { sums[r][v] += number * line[v]; });
      });
    }
  }

  template <class F>
  HFQ_INLINE static void for_sums(F&& f) {
    unroll<kPassRows * kPassVectors>([&](auto i)
                                         HFQ_LAMBDA { f(i / kPassVectors, i % kPassVectors); });
  }

  void add_block(const QueryGroup& group, Pass& pass, int64_t first, int64_t keys) {
    keys = std::min(keys, pass.reach.end - first);
    if (keys <= 0 || first + keys <= pass.reach.first) return;
    Line scores[kKeys], kept;
    score(pass, keys, scores);
    if (const float cap = float(a_.scoring.soft_cap)) {
      for (int64_t key = 0; key < keys; ++key) {
        for (Floats& each : scores[key]) each = soft_capped(each, cap);
      }
    }
    if (first < pass.common.first || first + keys > pass.common.end) {
      for (int64_t q = 0; q < pass.count; ++q) {
        visibility_.apply(group.batch, group.head(pass.first + q), group.token(pass.first + q),
                          first, first + keys, &lane(scores[0], q), kPassQueries);
      }
    }
    for (int v = 0; v < kPassVectors; ++v) {
      Floats largest = pass.largest[v], total{};
      for (int64_t key = 0; key < keys; ++key) largest = at_least(largest, scores[key][v]);
      for (int64_t key = 0; key < keys; ++key)
        total += scores[key][v] = softmax_weight(scores[key][v], largest);
      kept[v] = softmax_weight(pass.largest[v], largest);
      pass.largest[v] = largest, pass.total[v] = pass.total[v] * kept[v] + total;
    }
    weigh(pass, keys, scores, kept);
  }

  __attribute__((noinline)) void score(const Pass& pass, int64_t keys, Line* scores) const {
    for (int64_t key = 0; key < keys; key += kPassRows) {
      Line sums[kPassRows];
      for_sums([&](int r, int v) HFQ_LAMBDA { sums[r][v] = Floats{}; });
      multiply(&keys_[key * key_length_], key_length_, 1, pass.inputs, a_.heads.size, sums);
      for_sums([&](int r, int v) HFQ_LAMBDA { scores[key + r][v] = sums[r][v]; });
    }
  }

  __attribute__((noinline)) void weigh(const Pass& pass, int64_t keys, const Line* weights,
                                       const Line& kept) const {
    for (int64_t i = 0; i < a_.value_size; i += kPassRows) {
      Line sums[kPassRows], *stored = pass.sums + i;
      for_sums([&](int r, int v) HFQ_LAMBDA { sums[r][v] = stored[r][v] * kept[v]; });
      multiply(&values_[i], 1, value_length_, weights, keys, sums);
      for_sums([&](int r, int v) HFQ_LAMBDA { stored[r][v] = sums[r][v]; });
    }
  }

  void finish(const QueryGroup& group, Pass& pass) {
    for (int64_t q = 0; q < pass.count; ++q) {
      const float total = lane(pass.total, q), inverse = total == 0 ? 0 : 1 / total;
      for (int64_t i = 0; i < a_.value_size; ++i) row_[i] = lane(pass.sums[i], q) * inverse;
      copy(floats(row_.data()), group.output(a_, pass.first + q), a_.value_size);
    }
  }

  const Attention& a_;
  const Visibility& visibility_;
  const int64_t key_length_, value_length_;
  Buffer<float> keys_, values_, row_;
  Buffer<Line> inputs_, sums_;
};

}  // namespace hfq

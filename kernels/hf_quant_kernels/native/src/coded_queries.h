// Attention of a few tokens over the codes of a quantized cache, which are never decoded to memory.
// As in few_queries.h, a task takes a fixed run of one key head's cache and leaves a partial softmax.
//
// Scores and weighted values are the same product: a few rows of numbers times a CodeMatrix. Each
// lane is a column, so no sum crosses lanes, and the scales and zeros go into the rows of numbers.
#pragma once

#include "code_blocks.h"
#include "few_queries.h"

namespace hfq {

constexpr int64_t kRunBlocks = 4, kRunKeys = kRunBlocks * kCodeBlock;

// The runs that hold a visible position.
inline int64_t coded_runs(const CodedSpan& span) {
  return span.first < span.end ? ceil_div(span.end, kRunKeys) : 0;
}

class CodedQueriesKernel {
 public:
  CodedQueriesKernel(const Attention& a, const Visibility& visibility)
      : a_(a),
        visibility_(visibility),
        bits_(int(a.cache.coded.bits)),
        queries_(a.tokens * (a.heads.query_heads / a.heads.key_heads)),
        length_(round_up(std::max(a.heads.size, kCodeBlock), kLanes)),
        ahead_(4 * kRunBlocks * a.cache.coded.block_stride),
        inputs_(queries_ * length_),
        factors_(kQueries * length_) {
    for (int row = 0; row < kPeriod; ++row) {
      const int shift = row * bits_ % 32;
      places_[row] = shift + bits_ == 32 ? 1.f : 1.f / float(1 << shift);
      masks_[row] = ((1u << bits_) - 1) << shift;
    }
  }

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
  static constexpr int kQueries = kRegisters == 32 ? 4 : 3;
  static constexpr int kPeriod = 16;  // rows that fill whole words and whole vectors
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
      add_product(block(i).keys, count, &inputs_[query * length_], length_, scores + i * kCodeBlock,
                  kScoresStride);
    for (int64_t q = 0; q < count; ++q) {
      float* own = scores + q * kScoresStride;
      weigh_scores(a_, visibility_, group, query + q, first + skipped, end - first, own + first,
                   partials + q * stride);
      std::fill(own + first_block * kCodeBlock, own + first, 0.f);
      std::fill(own + end, own + end_block * kCodeBlock, 0.f);
    }
    for (int64_t i = first_block; i < end_block; ++i)
      add_product(block(i).values, count, scores + i * kCodeBlock, kScoresStride,
                  partials + kPartialHeader, stride);
  }

  // Adds `count` rows of x, times the matrix, to as many rows of `out`, in whole vectors.
  __attribute__((noinline)) void add_product(const CodeMatrix& m, int64_t count, const float* x,
                                             int64_t x_stride, float* out, int64_t out_stride) {
    with_float_type(Type(m.scales.type),
                    [&](auto type) { apply_grids<type.value>(m, count, x, x_stride); });
    with_count<kQueries>(count, [&](auto queries) {
      int64_t column = 0;
      if constexpr (queries.value == 1) {  // one query needs this many sums to keep the units busy
        for (; column + 8 * kLanes <= m.columns; column += 8 * kLanes)
          add_columns<1, 8>(m, column, out, out_stride);
      }
      for (; column + 4 * kLanes <= m.columns; column += 4 * kLanes)
        add_columns<queries.value, 4>(m, column, out, out_stride);
      for (; column < m.columns; column += kLanes)
        add_columns<queries.value, 1>(m, column, out, out_stride);
    });
  }

  // Works out the factor of each row's codes, and the sum that the zeros add to every column.
  template <Type Stored>
  void apply_grids(const CodeMatrix& m, int64_t count, const float* x, int64_t x_stride) {
    const void *scales = m.scales.data, *zeros = m.zeros.data;
    const int64_t rows = m.rows;
    for (int64_t line = 0; line < 2 * rows * size_of(Stored); line += 64)
      prefetch(scales, ahead_ + line);
    float* factors = factors_.data();
    for (int64_t q = 0; q < count; ++q, x += x_stride, factors += length_) {
      Floats offset{};
      for (int64_t row = 0; row < rows; row += kLanes) {
        // Rows come in eights, so only a wider vector can be partial.
        const int64_t lanes = kLanes > 8 ? rows - row : kLanes;
        const Floats numbers = load<Floats>(x + row);
        const Floats places = load<Floats>(places_ + (row & (kPeriod - 1)));
        offset += numbers * read(zeros, Stored, row, lanes);
        store(factors + row, numbers * places * read(scales, Stored, row, lanes));
      }
      offsets_[q] = sum_lanes(offset);
    }
  }

  // A code is masked where it lies in its word, and `places_` has divided its factor to match.
  // Only a word's last code is shifted down, as its top bit would read as a sign.
  template <int Queries, int Vectors>
  void add_columns(const CodeMatrix& m, int64_t column, float* out, int64_t out_stride) const {
    const int64_t lanes = Vectors > 1 ? kLanes : m.columns - column, length = length_;
    const int last = 32 - bits_, masked = bits_ == 4 ? 7 : 3;
    const uint32_t* words = m.words + column;
    const float *factors = factors_.data(), *end = factors + m.rows;
    Floats sums[Queries][Vectors] = {};
    const auto add_row = [&](auto codes_of) HFQ_LAMBDA {
      const uint32_t* row = reloaded(words);
      Floats x[Queries];
      unroll<Queries>([&](auto q) HFQ_LAMBDA { x[q] = in_register(splat(factors[q * length])); });
      unroll<Vectors>([&](auto v) HFQ_LAMBDA {
        const Floats codes = to_floats(codes_of(load_some<Words>(row + v * kLanes, lanes)));
        unroll<Queries>([&](auto q) HFQ_LAMBDA { sums[q][v] += codes * x[q]; });
      });
      ++factors;
    };
    for (; factors < end; words += m.columns) {
      unroll<ceil_div(Vectors * kLanes, 16)>(
          [&](auto line) HFQ_LAMBDA { prefetch(words, ahead_ + 64 * line); });
      for (const uint32_t* field = masks_; field < masks_ + masked; ++field) {
        const Words mask = Words{} + *field;
        add_row([&](Words w) HFQ_LAMBDA { return w & mask; });
      }
      add_row([&](Words w) HFQ_LAMBDA { return w >> last; });
    }
    unroll<Queries * Vectors>([&](auto i) HFQ_LAMBDA {
      constexpr int q = i.value / Vectors, v = i.value % Vectors;
      float* target = out + q * out_stride + column + v * kLanes;
      store(target, load<Floats>(target) + (sums[q][v] + offsets_[q]));
    });
  }

  const Attention& a_;
  const Visibility& visibility_;
  const int bits_;
  const int64_t queries_, length_;
  const int64_t ahead_;  // the bytes to the same place in the next run, which is fetched meanwhile
  Buffer<float> inputs_, factors_;
  float places_[kPeriod], offsets_[kQueries];
  uint32_t masks_[kPeriod];
  int64_t prepared_ = -1;
};

}  // namespace hfq

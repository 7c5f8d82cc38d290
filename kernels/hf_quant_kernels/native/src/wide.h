// The core of the *wide* kernels, which multiply many tokens in builds with 16 lanes. Each lane is
// a token, and each 32-bit word of weights is broadcast to all lanes, so no sum crosses lanes. A
// dot product along the row would need twice the loads, more than the second-level cache can
// deliver at this width.
#pragma once

#include "rows.h"

namespace hfq {

constexpr int kWideRows = 2 * kTileRows, kWideVectors = 3;  // their sums fill the registers
constexpr int kPanelWords = 512;

// Decoded weights. The padding keeps the rows from fighting over cache sets.
using PanelRow = uint32_t[kPanelWords + kLanes];

// Where a task's packed rows lie.
struct PackedRows {
  const uint8_t* codes;
  int64_t stride, bits_per_word;  // the bits that decode to one word of a panel

  PackedRows from(int64_t row, int64_t word) const {
    const int64_t offset = row * stride + word * bits_per_word / 8;
    return {reinterpret_cast<const uint8_t*>(uintptr_t(codes) + offset), stride, bits_per_word};
  }
};

// Words first .. end - 1 of kWideRows decoded rows.
struct Panel {
  const PanelRow* rows;
  int64_t first, end;
  PackedRows next;  // the next panel's codes, which are prefetched while this one is multiplied
};

// One row's results for a batch, a vector of tokens at a time.
template <class V>
using WideRow = V[kBatchTokens / kLanes];

// A batch's activations: for each kLanes tokens, one vector for each word of their rows.
class WideInputs {
 public:
  // `words` is a multiple of kLanes.
  WideInputs(int64_t words, int64_t longest_batch)
      : words_(words),
        rows_(kLanes * row_stride()),
        vectors_(ceil_div(longest_batch, kLanes) * stride()) {}

  int64_t stride() const { return words_ + 1; }
  Words* at(int64_t vector, int64_t word) const { return &vectors_[vector * stride() + word]; }

  // Calls write(token, to) for each token's words.
  template <class F>
  void set(int64_t tokens, F&& write) {
    for (int64_t first = 0; first < tokens; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        uint32_t* row = &rows_[lane * row_stride()];
        if (first + lane < tokens)
          write(first + lane, row);
        else
          std::fill_n(row, words_, 0);
      }
      for (int64_t word = 0; word < words_; word += kLanes)
        transpose_words(&rows_[word], row_stride(), at(first / kLanes, word), kLanes);
    }
  }

 private:
  int64_t row_stride() const { return words_ + kLanes; }

  const int64_t words_;
  Buffer<uint32_t> rows_;
  Buffer<Words> vectors_;
};

// Calls f(row, vector) for each sum that the registers hold.
template <int Vectors, class F>
HFQ_INLINE void for_sums(F&& f) {
  HFQ_UNROLLED(i, kWideRows * Vectors) f(i / Vectors, i % Vectors);
}

// Adds the products of words first .. end - 1, which the panel holds, for the tokens from `vector`
// on. Operands::add(sum, weights, inputs) says what a word holds.
template <class Operands, class V, int Vectors>
HFQ_INLINE void add_products(const Panel panel, const WideInputs& tokens, int64_t vector,
                             int64_t first, int64_t end, V (&sums)[kWideRows][Vectors]) {
  const Words* x = tokens.at(vector, panel.first);
  const int64_t x_stride = tokens.stride();
  for (uint64_t word = first - panel.first; word < uint64_t(end - panel.first); ++word) {
    prefetch(panel.next.codes,
             word % kWideRows * panel.next.stride + word * panel.next.bits_per_word / 8);
    Words inputs[Vectors];
    HFQ_UNROLLED(v, Vectors) inputs[v] = in_register(x[v * x_stride + word]);
    HFQ_UNROLLED(r, kWideRows) {
      const Words weights = in_register(Words{} + panel.rows[r][word]);
      HFQ_UNROLLED(v, Vectors) sums[r][v] = Operands::add(sums[r][v], weights, inputs[v]);
    }
  }
}

// Calls f(first vector, count as a constant) for runs that cover the tokens.
template <class F>
HFQ_INLINE void for_vector_runs(int64_t tokens, F&& f) {
  const int64_t vectors = ceil_div(tokens, kLanes);
  for (int64_t first = 0, count; first < vectors; first += count) {
    const int64_t left = vectors - first;
    count = ceil_div(left, ceil_div(left, kWideVectors));  // even runs are faster
    with_count<kWideVectors>(count, [&](auto constant) HFQ_LAMBDA { f(first, constant); });
  }
}

// Adds a panel's products to `out`.
template <class Operands, class V>
__attribute__((noinline)) void add_panel(const Panel& panel, const WideInputs& inputs,
                                         int64_t tokens, WideRow<V>* out) {
  for_vector_runs(tokens, [&](int64_t vector, auto count) HFQ_LAMBDA {
    V sums[kWideRows][count.value];
    for_sums<count.value>([&](int r, int v) HFQ_LAMBDA { sums[r][v] = out[r][vector + v]; });
    add_products<Operands>(panel, inputs, vector, panel.first, panel.end, sums);
    for_sums<count.value>([&](int r, int v) HFQ_LAMBDA { out[r][vector + v] = sums[r][v]; });
  });
}

// Computes a task. For each panel, decode(row, first word, end, to) writes kTileRows rows at a
// time, and then multiply(panel, out) adds their products to the results.
template <class V, class T, class Decode, class Multiply>
HFQ_INLINE void multiply_wide(const PackedRows& packed, int64_t tokens, int64_t rows, int64_t words,
                              Tile<T>& tile, Decode&& decode, Multiply&& multiply) {
  alignas(64) PanelRow panel[kWideRows];
  WideRow<V> results[kTaskRows];
  for (int64_t vector = 0; vector * kLanes < tokens; ++vector) {
    for (auto& row : results) row[vector] = V{};
  }
  for (int64_t first = 0; first < words; first += kPanelWords) {
    const int64_t end = std::min(first + kPanelWords, words);
    for (int64_t row = 0; row < rows; row += kWideRows) {
      decode(row, first, end, panel);
      if (row + kTileRows < rows)
        decode(row + kTileRows, first, end, panel + kTileRows);
      else
        std::memset(panel + kTileRows, 0, kTileRows * sizeof panel[0]);
      const PackedRows next = row + kWideRows < rows ? packed.from(row + kWideRows, first)
                              : end < words          ? packed.from(0, end)
                                                     : packed.from(rows, 0);
      multiply(Panel{panel, first, end, next}, results + row);
    }
  }
  for (int64_t token = 0; token < tokens; token += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes)
      transpose_words(&results[row][token / kLanes], kBatchTokens, &tile[token][row], kTaskRows);
  }
}

}  // namespace hfq

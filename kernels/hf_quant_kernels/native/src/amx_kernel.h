// Products of many bfloat16 tokens on Intel's matrix unit. The operands are prepared and rounded as
// for the processor's other bfloat16 instructions.
#pragma once

#include "amx.h"
#include "wide_float_kernel.h"

namespace hfq {

class AmxKernel : public WideFloatKernel<Bfloat16Operands> {
 public:
  // Long rows' activations do not fit the second-level cache. Each part of them that is fetched
  // must therefore serve several panels.
  static constexpr int kRows = 4 * kAmxRows;

  using WideFloatKernel::WideFloatKernel;

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    const int64_t start = batch.expert * p_.weight.layout->rows + first_row;
    const int64_t chunks = reader_.spans.chunks,
                  step = ceil_div(chunks, ceil_div(chunks, chunk_of(kLongestRow)));
    for (int64_t first = 0; first < chunks; first += step) {
      const int64_t end = std::min(first + step, chunks);
      for (int64_t row = 0; row < rows; row += kAmxRows) {
        decode_panel(start + row, rows - row, first, end);
        const bool is_last = row + kAmxRows >= rows;
        const int64_t next_row = !is_last ? row + kAmxRows : end < chunks ? 0 : rows;
        const int64_t next_chunk = !is_last ? first : end < chunks ? end : 0;
        multiply_panel(batch.count, row, first, end,
                       (start + next_row) * reader_.stride() + next_chunk * decoder_.chunk_bytes());
      }
    }
    write_results(batch, first_row, rows);
  }

 private:
  // A panel fills most of the first-level cache. Padding keeps its rows in different cache sets.
  static constexpr int kLongestRow = 320, kRowWords = kLongestRow + kLanes;
  static constexpr int kVectors = kBatchTokens / kLanes + 1;  // in a row of results, also padded

  void decode_panel(int64_t first_row, int64_t rows, int64_t first, int64_t end) {
    for (int64_t row = 0; row < kAmxRows; row += kTileRows) {
      if (row < rows)
        decode(first_row + row, first, end, &panel_[row]);
      else
        std::memset(panel_[row], 0, kTileRows * sizeof panel_[0]);
    }
  }

  // `next` is the offset of the next panel's codes, which are prefetched while the unit works.
  void multiply_panel(int64_t tokens, int64_t row, int64_t first, int64_t end, int64_t next) {
    const int64_t vectors = ceil_div(tokens, kLanes), words = (end - first) * chunk_words_;
    const int64_t rows_per_call = ceil_div(kAmxRows, ceil_div(vectors, 2) * words / kSquare);
    const int64_t stride = reader_.stride(), bytes = (end - first) * decoder_.chunk_bytes();
    const uint8_t* codes = p_.weight.codes;
    int64_t fetched = 0;
    const auto fetch_next = [&]() HFQ_LAMBDA {
      for (int64_t i = 0; i < rows_per_call && fetched < kAmxRows; ++i, ++fetched) {
        for (int64_t byte = 0; byte < bytes + 63; byte += 64)
          prefetch(codes, next + fetched * stride + byte);
      }
    };
    for (int64_t vector = 0; vector < vectors; vector += 2) {
      const AmxProduct product{
          panel_[0],        kRowWords, inputs_.at(vector, first * chunk_words_),
          inputs_.stride(), 1,         &results_[row * kVectors + vector],
          kVectors};
      with_count<2>(vectors - vector, [&](auto count) HFQ_LAMBDA {
        amx_.multiply<count.value>(product, words, first > 0, fetch_next);
      });
    }
  }

  void write_results(const Batch& batch, int64_t first_row, int64_t rows) const {
    alignas(64) float by_token[kLanes][kRows];
    for (int64_t token = 0; token < batch.count; token += kLanes) {
      for (int64_t row = 0; row < rows; row += kLanes) {
        transpose_words(&results_[row * kVectors + token / kLanes], kVectors * kLanes,
                        &by_token[0][row], kRows);
      }
      for (int64_t t = 0; t < std::min<int64_t>(kLanes, batch.count - token); ++t)
        p_.write_output(batch, token + t, first_row, rows, by_token[t], token_scales_[token + t]);
    }
  }

  Buffer<uint32_t[kRowWords]> panel_{kAmxRows};
  Buffer<Floats> results_{kRows * kVectors};
  Amx amx_;
};

template <>
inline constexpr int kSliceRows<AmxKernel> = AmxKernel::kRows;

}  // namespace hfq

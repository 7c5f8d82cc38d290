// The matrix products inside many_queries.h, on vector registers. Those on Intel's matrix unit are
// in attention_bfloat16.cpp.
//
// A `Line` holds one number for each of a pass's queries. `multiply` sets sums[r] to the sum over k
// of rows[r * row_stride + k] * lines[k], for `count` rows. If `kept` is not null, it adds the
// earlier sums[r] times *kept. `words` is a multiple of kWords. `rows` and `sums` have room for
// `count` rounded up to kRows.
#pragma once

#include "operands.h"

namespace hfq {

template <class Operands>
struct VectorMultiplier {
  static constexpr int kPerWord = Operands::kPerWord, kWords = 1;
  static constexpr int kRows = kLanes == 16 ? 8 : 4, kVectors = 3;  // their sums fill the registers
  using Line = Floats[kVectors];

  __attribute__((noinline)) static void multiply(const uint32_t* rows, int64_t row_stride,
                                                 int64_t count, const Line* lines, int64_t words,
                                                 Line* sums, const Line* kept) {
    for (int64_t row = 0; row < count; row += kRows, rows += kRows * row_stride, sums += kRows) {
      Line each[kRows];
      for_sums([&](int r, int v)
                   HFQ_LAMBDA { each[r][v] = kept ? sums[r][v] * (*kept)[v] : Floats{}; });
      for (int64_t k = 0; k < words; ++k) {
        Words line[kVectors];
        HFQ_UNROLLED(v, kVectors) line[v] = in_register((Words)lines[k][v]);
        HFQ_UNROLLED(r, kRows) {
          const Words word = in_register(Words{} + rows[r * row_stride + k]);
          HFQ_UNROLLED(v, kVectors) each[r][v] = Operands::add(each[r][v], word, line[v]);
        }
      }
      for_sums([&](int r, int v) HFQ_LAMBDA { sums[r][v] = each[r][v]; });
    }
  }

 private:
  template <class F>
  HFQ_INLINE static void for_sums(F&& f) {
    HFQ_UNROLLED(i, kRows * kVectors) f(i / kVectors, i % kVectors);
  }
};

}  // namespace hfq

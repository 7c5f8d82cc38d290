// A few rows of numbers times a CodeMatrix, which gives both the scores and the weighted values.
//
// Each lane is a column, so no sum crosses lanes. A row's scale goes into the *factor* by which its
// codes are multiplied, and the zeros add one number to every column. For a 16-bit model on x86,
// the factors are rounded to 16-bit integers, so that one instruction takes two rows. That adds at
// most a few hundredths of the error that 8-bit codes have already.
#pragma once

#include "code_blocks.h"
#include "integer_dots.h"
#include "projection.h"

namespace hfq {

class CodeProduct {
 public:
  static constexpr int kQueries = 4;

  // No matrix has over `length` rows. What lies `ahead` bytes past a matrix is fetched meanwhile.
  CodeProduct(const Attention& a, int64_t length, int64_t ahead)
      : bits_(int(a.cache.coded.bits)),
        takes_pairs_(kHasPairDots && a.precision != kFloat32),
        length_(length),
        ahead_(ahead),
        factors_(kQueries * length) {
    for (int row = 0; row < kPeriod; ++row) {
      const int shift = row * bits_ % 32;
      places_[row] = takes_pairs_ || shift + bits_ == 32 ? 1.f : 1.f / float(1 << shift);
      shifts_[row] = shift, masks_[row] = ((1u << bits_) - 1) << shift;
    }
  }

  // Adds `count` rows of x, times the matrix, to as many rows of `out`, in whole vectors.
  __attribute__((noinline)) void add(const CodeMatrix& m, int64_t count, const float* x,
                                     int64_t x_stride, float* out, int64_t out_stride) {
    with_float_type(Type(m.scales.type),
                    [&](auto type) { apply_grids<type.value>(m, count, x, x_stride); });
    if constexpr (kHasPairDots) {
      if (takes_pairs_) {
        for (int64_t q = 0; q < count; ++q) pack_pairs(q, m.rows);
        return add_all<true>(m, count, out, out_stride);
      }
    }
    add_all<false>(m, count, out, out_stride);
  }

 private:
  struct AnyCodec {  // `PairDot::add` asks nothing of a weight's codec
    static constexpr int kPairs = 1;
  };
  using Dot = PairDot<AnyCodec>;
  static constexpr int kPeriod = 16;  // rows that fill whole words and whole vectors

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

  // Rounds one query's factors. Each row in the low half of a word of codes then has its own factor
  // beside that of the row 16 bits above it.
  void pack_pairs(int64_t q, int64_t rows) {
    float* factors = &factors_[q * length_];
    const int32_t bits = largest_bits(factors, round_up(rows, kLanes));
    const float most = rows <= 256 ? 32767 : 32767 * 256 / rows;  // so that sums fit 32 bits
    const float largest = std::max(load<float>(&bits), 1e-30f), inverse = most / largest;
    units_[q] = largest / most;
    for (int64_t row = 0; row < rows; row += kLanes) {
      const Words own = (Words)(load<Floats>(factors + row) * inverse + 0x1.8p23f);
      const Words above =
          bits_ == 4 ? shuffle<Swap<4 % kLanes>>(own, own) : shuffle<Swap<2>>(own, own);
      store(factors + row, (own & 0xFFFF) | above << 16);
    }
  }

  // Each tile has eight sums, which is enough to keep the units busy and leaves registers free.
  template <bool Pairs>
  void add_all(const CodeMatrix& m, int64_t count, float* out, int64_t out_stride) const {
    with_count<kQueries>(count, [&](auto queries) {
      constexpr int kWidest = queries.value == 1 ? 64 / std::max(kLanes, 8) : 8 / queries.value;
      int64_t column = 0;
      for (; column + kWidest * kLanes <= m.columns; column += kWidest * kLanes)
        add_tile<Pairs, queries.value, kWidest>(m, column, 0, out, out_stride);
      for (; column < m.columns; column += kLanes) {
        for (int64_t q = 0; q < count; ++q) add_tile<Pairs, 1, 1>(m, column, q, out, out_stride);
      }
    });
  }

  template <bool Pairs, int Queries, int Vectors>
  __attribute__((noinline)) void add_tile(const CodeMatrix& m, int64_t column, int64_t first_query,
                                          float* out, int64_t out_stride) const {
    const int64_t lanes = Vectors > 1 ? kLanes : m.columns - column, length = length_;
    const int fields = bits_ == 4 ? 8 : 4;
    const Words pair_mask = Words{} + masks_[0] * 0x10001;
    const uint32_t* words = m.words + column;
    const float *factors = &factors_[first_query * length], *end = factors + m.rows;
    std::conditional_t<Pairs, Words, Floats> sums[Queries][Vectors] = {};
    const auto add_row = [&](int field, auto codes_of) HFQ_LAMBDA {
      const uint32_t* row = reloaded(words);
      Words x[Queries];
      HFQ_UNROLLED(q, Queries)
        x[q] = in_register(Words{} + load<uint32_t>(factors + q * length + field));
      HFQ_UNROLLED(v, Vectors) {
        const Words codes = codes_of(load_some<Words>(row + v * kLanes, lanes));
        HFQ_UNROLLED(q, Queries) {
          if constexpr (Pairs)
            sums[q][v] = Dot::add(sums[q][v], codes, x[q]);
          else
            sums[q][v] += to_floats(codes) * (Floats)x[q];
        }
      }
    };
    for (; factors < end; words += m.columns, factors += fields) {
      unroll<ceil_div(Vectors * kLanes, 16)>(
          [&](auto line) HFQ_LAMBDA { prefetch(words, ahead_ + 64 * line); });
      if constexpr (Pairs) {
        add_row(0, [&](Words w) HFQ_LAMBDA { return w & pair_mask; });
        for (int field = 1; field < fields / 2; ++field) {
          const Words shift = in_register(Words{} + shifts_[field]);
          add_row(field, [&](Words w) HFQ_LAMBDA { return w >> shift & pair_mask; });
        }
      } else {
        // A code is masked where it lies in its word, and `places_` has divided its factor to
        // match. Only a word's last code is shifted down, as its top bit would read as a sign.
        for (int field = 0; field < fields - 1; ++field) {
          const Words mask = Words{} + masks_[field];
          add_row(field, [&](Words w) HFQ_LAMBDA { return w & mask; });
        }
        add_row(fields - 1, [&](Words w) HFQ_LAMBDA { return w >> (32 - bits_); });
      }
    }
    HFQ_UNROLLED(i, Queries * Vectors) {
      const int q = i / Vectors, v = i % Vectors;
      float* target = out + (first_query + q) * out_stride + column + v * kLanes;
      const Floats sum =
          Pairs ? to_floats(sums[q][v]) * units_[first_query + q] : (Floats)sums[q][v];
      store(target, load<Floats>(target) + (sum + offsets_[first_query + q]));
    }
  }

  const int bits_;
  const bool takes_pairs_;
  const int64_t length_, ahead_;
  Buffer<float> factors_;
  float places_[kPeriod], offsets_[kQueries], units_[kQueries];
  uint32_t shifts_[kPeriod], masks_[kPeriod];
};

}  // namespace hfq

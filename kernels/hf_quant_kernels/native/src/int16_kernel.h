// Products of a bfloat16 model's activations with integer weights, on 16-bit integer instructions.
// Those do twice the work of a float instruction, and the codes need no conversion.
//
// Each segment of a token's activations is scaled by a power of two, so that its largest fills 15
// bits, and is rounded. That adds several times less error to a result than rounding the same
// activations to bfloat16 does. docs/operators.md has the one exception, a huge activation that
// meets only tiny weights.
#pragma once

#include <optional>

#include "compact_tiles.h"
#include "projection.h"

namespace hfq {

constexpr int kSegmentColumns = 256;

// Multiplies the two signed 16-bit halves of each lane, and adds the two products.
HFQ_INLINE Ints multiply_pairs(Words a, Words b) {
#if defined(HFQ_AVX512)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(HFQ_AVX2)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  return ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

HFQ_INLINE Ints add_pair_products(Ints sum, Words a, Words b) {
#if defined(HFQ_AVX512)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#else
  return sum + multiply_pairs(a, b);
#endif
}

// Rounds `count` activations in place to multiples of a power of two, which it returns. No multiple
// exceeds 32,639, the most that two signed bytes can hold (see amx_int16_kernel.h). A NaN or an
// infinity gives a NaN scale, and so a NaN result.
inline float round_segment(float* x, int64_t count) {
  const int32_t largest = largest_bits(x, count);
  if (largest >= 0x7F7FFE00) {  // also the few floats that would round to infinity
    std::fill_n(x, count, 0.f);
    return __builtin_nanf("");
  }
  // The addition carries into the exponent where the largest would round to 32,640 or more.
  const int32_t exponent = std::max((largest + 0x10100) >> 23, 15);
  const int32_t step_bits = (exponent - 14) << 23, inverse_bits = (254 << 23) - step_bits;
  const float step = load<float>(&step_bits), inverse = load<float>(&inverse_bits);
  for (int64_t k = 0; k < count; k += kLanes)
    store(x + k, round_small(load<Floats>(x + k) * inverse) * step);
  return step;
}

// Writes a chunk of rounded activations as whole numbers, paired as `Codec::pairs` pairs the codes.
template <class C>
HFQ_INLINE void store_pairs(const float* from, float inverse_step, Words* to) {
  Floats steps[C::kSteps];
  load_steps(from, steps);
  auto whole = [&](Floats x)
                   HFQ_LAMBDA { return (Words) __builtin_convertvector(x * inverse_step, Ints); };
  unroll<C::kPairs>([&](auto j) HFQ_LAMBDA {
    to[j] = (whole(steps[j]) & 0xFFFF) | whole(steps[j + C::kPairs]) << 16;
  });
}

template <class C>
class Int16Kernel {
 public:
  Int16Kernel(const Projection& projection, int64_t longest_batch)
      : p_(projection),
        reader_(projection.weight, C::kChunkCodes, 0, kTaskRows),
        chunks_(reader_.spans.chunks),
        segments_(ceil_div(chunks_, kSegmentChunks)),
        row_(chunks_ * C::kChunkCodes),
        sums_(longest_batch * reader_.spans.stride),
        steps_(longest_batch * segments_),
        inputs_(longest_batch * chunks_ * C::kPairs),
        span_of_chunk_(chunks_) {
    reader_.spans.for_chunks(
        0, chunks_, [&](int64_t chunk, int64_t span, auto) { span_of_chunk_[chunk] = span; });
    if (CompactTiles::can_read(*p_.weight.layout, reader_.spans))
      compact_.emplace(p_.weight, reader_.spans);
  }

  // The tokens of one run are interleaved chunk by chunk, so that one pointer reaches them all.
  void prepare(const Batch& batch) {
    for (int64_t first = 0, run; first < batch.count; first += run) {
      run = run_length(batch.count - first);
      for (int64_t token = first; token < first + run; ++token) {
        p_.read_input(batch, token, row_.data(), chunks_ * C::kChunkCodes);
        Words* to = &inputs_[(first * chunks_ + token - first) * C::kPairs];
        for (int64_t segment = 0; segment < segments_; ++segment) {
          const int64_t begin = segment * kSegmentChunks, end = segment_end(begin);
          const float step =
              round_segment(&row_[begin * C::kChunkCodes], (end - begin) * C::kChunkCodes);
          steps_[first * segments_ + segment * run + token - first] = step;
          const float inverse = step == step ? 1 / step : 0;
          for (int64_t chunk = begin; chunk < end; ++chunk)
            store_pairs<C>(&row_[chunk * C::kChunkCodes], inverse, to + chunk * run * C::kPairs);
        }
        sum_spans(reader_.spans, row_.data(), &sums_[token * reader_.spans.stride]);
      }
    }
  }

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    alignas(64) float tile[kLongestRun][kTaskRows];
    const int64_t start = batch.expert * p_.weight.layout->rows + first_row;
    for (int64_t first = 0, run; first < batch.count; first += run) {
      run = run_length(batch.count - first);
      const auto multiply = reader_.spans.per_chunk == 1 ? pick<true>(run) : pick<false>(run);
      for (int64_t row = 0, count; row < rows; row += count) {
        count = seek(start + row, round_up(rows - row, kTileRows));
        (this->*multiply)(first, count, &tile[0][row]);
      }
      for (int64_t t = 0; t < run; ++t) p_.write_output(batch, first + t, first_row, rows, tile[t]);
    }
  }

 private:
  static constexpr int kSegmentChunks = kSegmentColumns / C::kChunkCodes;
  // A run of tokens shares each decoded chunk. Their integer and float sums take half the
  // registers.
  static constexpr int kLongestRun = kRegisters / 4;

  static int64_t run_length(int64_t left) {
    return left >= kLongestRun ? kLongestRun : left >= 4 ? 4 : left >= 2 ? 2 : 1;
  }

  template <bool OneSpan>
  static auto pick(int64_t run) {
    return run == 8   ? &Int16Kernel::multiply_rows<kLongestRun, OneSpan>
           : run == 4 ? &Int16Kernel::multiply_rows<4, OneSpan>
           : run == 2 ? &Int16Kernel::multiply_rows<2, OneSpan>
                      : &Int16Kernel::multiply_rows<1, OneSpan>;
  }

  int64_t segment_end(int64_t begin) const { return std::min(begin + kSegmentChunks, chunks_); }

  // Turns to as many of `rows` rows as there is room for, and returns their number.
  int64_t seek(int64_t first, int64_t rows) {
    if (!compact_) {
      rows = std::min(rows, reader_.most_rows());
      reader_.seek(first, rows);
      return rows;
    }
    // The tensor's last tile is copied (see SafeRows), and should not take other tiles with it.
    if (rows > kTileRows && first + rows >= reader_.stack_rows()) rows -= kTileRows;
    reader_.seek_codes(first, rows);
    compact_->seek(first, rows);
    return rows;
  }

  // Multiplies the run that starts at token `first` by the reader's rows. Every result is summed in
  // the same order whatever the run's length, so it does not depend on the size of the batch.
  template <int Tokens, bool OneSpan>
  void multiply_rows(int64_t first, int64_t rows, float* out) {
    constexpr int kRows = std::min(kTileRows, kLongestRun / Tokens);
    const ScaleSpans spans = reader_.spans;
    const int64_t stride = reader_.stride(), chunks = chunks_;
    const int64_t* span_of_chunk = span_of_chunk_.data();
    const int64_t scale_stride = compact_ ? compact_->table_stride() : spans.count;
    const Words* inputs = &inputs_[first * chunks * C::kPairs];
    const float *first_steps = &steps_[first * segments_], *sums = &sums_[first * spans.stride];
    for (int64_t tile = 0; tile < rows; tile += kTileRows) {
      const uint8_t* tile_codes = reader_.codes + tile * stride;
      const float* tile_scales = compact_ ? compact_->scales() : reader_.scales(tile);
      const float* steps = first_steps;
      Floats totals[Tokens][kTileRows];
      if (compact_) {
        compact_->start(tile, sums, totals);
      } else {
        unroll<Tokens>([&](auto t) HFQ_LAMBDA {
          reader_.start_totals(tile, sums + t * spans.stride, totals[t]);
        });
      }
      for (int64_t begin = 0; begin < chunks; begin += kSegmentChunks, steps += Tokens) {
        const int64_t end = std::min(begin + kSegmentChunks, chunks);
        auto add_rows = [&](auto row) HFQ_LAMBDA {
          Floats sums[Tokens][kRows] = {};
          for (int64_t chunk = begin; chunk < end; ++chunk) {
            if (row == 0) prefetch_ahead<C::kChunkBytes>(tile_codes, stride, chunk);
            add_chunk<OneSpan>(spans, tile_codes + row * stride, stride, chunk,
                               tile_scales + row * scale_stride + span_of_chunk[chunk],
                               scale_stride, reloaded(inputs + chunk * Tokens * C::kPairs), sums);
          }
          unroll<Tokens * kRows>([&](auto i) HFQ_LAMBDA {
            totals[i / kRows][row + i % kRows] += sums[i / kRows][i % kRows] * steps[i / kRows];
          });
        };
        if constexpr (kRows == kTileRows)
          add_rows(std::integral_constant<int, 0>{});
        else
          for (int row = 0; row < kTileRows; row += kRows) add_rows(row);
      }
      unroll<Tokens>([&](auto t) HFQ_LAMBDA {
        const Floats* each = totals[t];
        store_four(out + t * kTaskRows + tile, sum_lanes(each[0], each[1], each[2], each[3]));
      });
    }
  }

  // Each stage runs for all rows and tokens before the next begins. One sum's instructions wait for
  // each other, and a processor cannot look far enough ahead to find another sum's.
  template <bool OneSpan, int Tokens, int Rows>
  HFQ_INLINE static void add_chunk(const ScaleSpans& spans, const uint8_t* codes, int64_t stride,
                                   int64_t chunk, const float* scales, int64_t scale_stride,
                                   const Words* x, Floats (&sums)[Tokens][Rows]) {
    C words[Rows];
    unroll<Rows>([&](auto r) HFQ_LAMBDA {
      words[r] = C::at(codes + r * stride, chunk);
      words[r].low = in_register(words[r].low);
    });
    Ints dots[Tokens][Rows];
    unroll<C::kPairs>([&](auto j) HFQ_LAMBDA {
      Words pairs[Rows];
      unroll<Rows>([&](auto r) HFQ_LAMBDA { pairs[r] = words[r].template pairs<j.value>(); });
      unroll<Tokens>([&](auto t) HFQ_LAMBDA {
        const Words input = Rows > 1 ? in_register(x[t * C::kPairs + j]) : x[t * C::kPairs + j];
        unroll<Rows>([&](auto r) HFQ_LAMBDA {
          dots[t][r] = in_order(j == 0 ? multiply_pairs(pairs[r], input)
                                       : add_pair_products(dots[t][r], pairs[r], input));
        });
      });
    });
    unroll<Rows>([&](auto r) HFQ_LAMBDA {
      const Floats scale = spans.template spread<C, OneSpan>(scales + r * scale_stride);
      unroll<Tokens>([&](auto t) HFQ_LAMBDA { sums[t][r] += to_floats(dots[t][r]) * scale; });
    });
  }

  const Projection p_;
  RowReader reader_;
  std::optional<CompactTiles> compact_;  // reads the scales in place of reader_, where it can
  const int64_t chunks_, segments_;
  Buffer<float> row_, sums_, steps_;
  Buffer<Words> inputs_;
  Buffer<int64_t> span_of_chunk_;
};

}  // namespace hfq

// Products of a bfloat16 model's activations with integer weights, on 16-bit integer instructions.
// Those do twice the work of a float instruction, and the codes need no conversion.
//
// Each segment of a token's activations is scaled by a power of two, so that its largest fills 15
// bits, and is rounded. Even with one huge outlier in a segment, that adds several times less
// error to a result than rounding the same activations to bfloat16 does.
#pragma once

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

// Rounds `count` activations in place to multiples of a power of two, which it returns. The
// multiples fit in 16 bits. A NaN or an infinity gives a NaN scale, and so a NaN result.
inline float round_segment(float* x, int64_t count) {
  const int32_t exponent = std::max(largest_bits(x, count) >> 23, 15);
  if (exponent == 255) {
    std::fill_n(x, count, 0.f);
    return __builtin_nanf("");
  }
  const int32_t step_bits = (exponent - 14) << 23, inverse_bits = (254 << 23) - step_bits;
  const float step = load<float>(&step_bits), inverse = load<float>(&inverse_bits);
  for (int64_t k = 0; k < count; k += kLanes)
    store(x + k, at_most(round_small(load<Floats>(x + k) * inverse), splat(32767)) * step);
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
        reader_(projection.weight, C::kChunkCodes),
        chunks_(reader_.spans.chunks),
        segments_(ceil_div(chunks_, kSegmentChunks)),
        row_(chunks_ * C::kChunkCodes),
        sums_(longest_batch * reader_.spans.stride),
        steps_(longest_batch * segments_),
        inputs_(longest_batch * chunks_ * C::kPairs),
        span_of_chunk_(chunks_) {
    reader_.spans.for_chunks(
        0, chunks_, [&](int64_t chunk, int64_t span, auto) { span_of_chunk_[chunk] = span; });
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
    alignas(64) float tile[kLongestRun][kTaskRows] = {};
    const int64_t start = batch.expert * p_.weight.layout->rows + first_row;
    for (int64_t first = 0, run; first < batch.count; first += run) {
      run = run_length(batch.count - first);
      const auto multiply = reader_.spans.per_chunk == 1 ? pick<true>(run) : pick<false>(run);
      for (int64_t row = 0; row < rows; row += kTileRows) {
        reader_.seek(start + row);
        (this->*multiply)(first, &tile[0][row]);
      }
      for (int64_t t = 0; t < run; ++t) p_.write_output(batch, first + t, first_row, rows, tile[t]);
    }
  }

 private:
  static constexpr int kSegmentChunks = kSegmentColumns / C::kChunkCodes;
  // A run of tokens shares each decoded chunk. Their sums take half of AVX2's registers.
  static constexpr int kLongestRun = 8;

  static int64_t run_length(int64_t left) {
    return left >= 8 ? 8 : left >= 4 ? 4 : left >= 2 ? 2 : 1;
  }

  template <bool OneSpan>
  static auto pick(int64_t run) {
    return run == 8   ? &Int16Kernel::multiply_tile<8, OneSpan>
           : run == 4 ? &Int16Kernel::multiply_tile<4, OneSpan>
           : run == 2 ? &Int16Kernel::multiply_tile<2, OneSpan>
                      : &Int16Kernel::multiply_tile<1, OneSpan>;
  }

  int64_t segment_end(int64_t begin) const { return std::min(begin + kSegmentChunks, chunks_); }

  // Multiplies the run that starts at token `first` by the reader's rows. Every result is summed in
  // the same order whatever the run's length, so it does not depend on the size of the batch.
  template <int Tokens, bool OneSpan>
  void multiply_tile(int64_t first, float* out) const {
    constexpr int kRows = Tokens <= 2 ? kTileRows : kLongestRun / Tokens;
    const ScaleSpans spans = reader_.spans;
    const int64_t stride = reader_.stride();
    const int64_t* span_of_chunk = span_of_chunk_.data();
    const Words* inputs = &inputs_[first * chunks_ * C::kPairs];
    const float* steps = &steps_[first * segments_];
    Floats totals[Tokens][kTileRows];
    unroll<Tokens>([&](auto t) HFQ_LAMBDA {
      reader_.start_totals(0, &sums_[(first + t) * spans.stride], totals[t]);
    });
    for (int64_t begin = 0; begin < chunks_; begin += kSegmentChunks, steps += Tokens) {
      const int64_t end = segment_end(begin);
      for (int row = 0; row < kTileRows; row += kRows) {
        const uint8_t* codes = reader_.codes + row * stride;
        const float* scales = reader_.scales(row);
        Floats sums[Tokens][kRows] = {};
        for (int64_t chunk = begin; chunk < end; ++chunk) {
          if (row == 0) prefetch_ahead<C::kChunkBytes>(codes, stride, chunk);
          const float* chunk_scales = scales + span_of_chunk[chunk];
          unroll<kRows>([&](auto r) HFQ_LAMBDA {
            const C words = C::at(codes + r * stride, chunk);
            Words pairs[C::kPairs];
            unroll<C::kPairs>([&](auto j)
                                  HFQ_LAMBDA { pairs[j] = words.template pairs<j.value>(); });
            const Floats scale = spans.template spread<OneSpan>(chunk_scales + r * spans.count);
            const Words* x = reloaded(inputs + chunk * Tokens * C::kPairs);
            unroll<Tokens>([&](auto t) HFQ_LAMBDA {
              Ints dot{};
              unroll<C::kPairs>([&](auto j) HFQ_LAMBDA {
                dot += multiply_pairs(pairs[j], x[t * C::kPairs + j]);
              });
              sums[t][r] = in_order(sums[t][r] + to_floats(dot) * scale);
            });
          });
        }
        unroll<Tokens * kRows>([&](auto i) HFQ_LAMBDA {
          totals[i / kRows][row + i % kRows] += sums[i / kRows][i % kRows] * steps[i / kRows];
        });
      }
    }
    unroll<Tokens>([&](auto t) HFQ_LAMBDA {
      const Floats* rows = totals[t];
      store_four(out + t * kTaskRows, sum_lanes(rows[0], rows[1], rows[2], rows[3]));
    });
  }

  const Projection p_;
  RowReader reader_;
  const int64_t chunks_, segments_;
  Buffer<float> row_, sums_, steps_;
  Buffer<Words> inputs_;
  Buffer<int64_t> span_of_chunk_;
};

}  // namespace hfq

// Products of int8 activations with integer weights that have groups or zeros (W4A8 and its kin).
// Each chunk is summed in integers, then scaled. A zero point is applied by subtracting it times
// the sum of its span's activations. W8A8 rows that are too long for an int32 sum run here too.
#pragma once

#include "dot.h"
#include "projection.h"

namespace hfq {

template <class C>
class IntegerKernel {
 public:
  IntegerKernel(const Projection& projection, int64_t longest_batch)
      : p_(projection),
        reader_(projection.weight, C::kChunkCodes, Dot::kExcess),
        length_(reader_.spans.chunks * C::kChunkCodes),
        stride_(length_ + 64),  // rows a power of two apart would fight over cache sets
        row_(length_),
        sums_(longest_batch * reader_.spans.stride),
        inputs_(longest_batch * stride_) {}

  void prepare(const Batch& batch) {
    for (int64_t token = 0; token < batch.count; ++token) {
      p_.read_input(batch, token, row_.data(), length_);
      token_scales_[token] = quantize_row(row_.data(), length_);
      sum_spans(reader_.spans, row_.data(), &sums_[token * reader_.spans.stride]);
      Dot::arrange(row_.data(), length_, &inputs_[token * stride_]);
    }
  }

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    alignas(64) Tile<float> tile;
    std::memset(tile, 0, batch.count * sizeof tile[0]);
    for (int64_t row = 0; row < rows; row += kTileRows) {
      reader_.seek(batch.expert * p_.weight.layout->rows + first_row + row);
      for (int64_t token = 0; token < batch.count; token += kTokens) {
        with_count<kTokens>(batch.count - token, [&](auto count) HFQ_LAMBDA {
          // Every sum needs a register. With many tokens, take half the rows at a time rather than
          // fewer tokens, so that each row is still unpacked only once for them.
          constexpr int rows = count * kTileRows <= kSums ? kTileRows : kTileRows / 2;
          for (int first = 0; first < kTileRows; first += rows)
            multiply_tile<count.value, rows>(token, first, &tile[token][row + first]);
        });
      }
    }
    for (int64_t token = 0; token < batch.count; ++token) {
      p_.write_output(batch, token, first_row, rows, tile[token]);
    }
  }

 private:
  using Dot = IntegerDot<C>;
  static constexpr int kTokens = kRegisters == 32 ? 6 : 4, kSums = kRegisters == 32 ? 24 : 8;

  template <int Tokens, int Rows>
  __attribute__((noinline)) void multiply_tile(int64_t token, int first_row, float* out) const {
    const ScaleSpans spans = reader_.spans;
    const int64_t stride = reader_.stride(), x_stride = stride_;
    const uint8_t* codes = reader_.codes + first_row * stride;
    const float* scales = reader_.scales(first_row);
    const typename Dot::Input* x = &inputs_[token * x_stride];
    Floats totals[Tokens][Rows];
    unroll<Tokens>([&](auto t) HFQ_LAMBDA {
      reader_.start_totals(first_row, &sums_[(token + t) * spans.stride], totals[t]);
    });
    spans.for_chunks(0, spans.chunks, [&](int64_t chunk, int64_t span, auto one) HFQ_LAMBDA {
      if (Rows == kTileRows || token + first_row == 0)
        prefetch_ahead<C::kChunkBytes>(codes, stride, chunk);
      unroll<Rows>([&](auto r) HFQ_LAMBDA {
        const Dot dot = Dot::at(codes + r * stride, chunk);
        const Floats scale =
            spans.template spread<C, decltype(one)::value>(scales + r * spans.count + span);
        const typename Dot::Input* inputs = reloaded(x + chunk * C::kChunkCodes);
        unroll<Tokens>([&](auto t) HFQ_LAMBDA {
          totals[t][r] += to_floats(dot.add_to(Words{}, inputs + t * x_stride)) * scale;
        });
      });
    });
    unroll<Tokens>([&](auto t) HFQ_LAMBDA {
      const Floats sums =
          sum_lanes(totals[t][0], totals[t][1], totals[t][2 % Rows], totals[t][3 % Rows]) *
          token_scales_[token + t];
      std::memcpy(out + t * kTaskRows, &sums, Rows * sizeof(float));
    });
  }

  const Projection p_;
  RowReader reader_;
  const int64_t length_, stride_;
  Buffer<float> row_, sums_;
  Buffer<typename Dot::Input> inputs_;
  float token_scales_[kBatchTokens];
};

}  // namespace hfq

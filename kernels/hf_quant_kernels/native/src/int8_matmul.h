// Exact int8 by int8 products: the core of quant_gmm, and of W8A8 layers.
#pragma once

#include "dot.h"
#include "projection.h"

namespace hfq {

class Int8Matmul {
 public:
  Int8Matmul(int64_t columns, int64_t longest_batch)
      : length_(round_up(columns, Int8Codec::kChunkCodes)),
        stride_(length_ + 64),  // rows a power of two apart would fight over cache sets
        inputs_(longest_batch * stride_) {}

  // The length of a row of activations, with its padding of zeros.
  int64_t length() const { return length_; }

  template <class T>
  void set_input(int64_t token, const T* x) {
    Dot::arrange(x, length_, &inputs_[token * stride_]);
    uint32_t sum = 0;
    for (int64_t k = 0; Dot::kExcess && k < length_; ++k) sum += int32_t(x[k]);
    excess_[token] = sum * Dot::kExcess;
  }

  void multiply(SafeRows& weight, int64_t first_row, int64_t rows, int64_t tokens,
                Tile<int32_t>& tile) const {
    std::memset(tile, 0, tokens * sizeof tile[0]);
    for (int64_t token = 0; token < tokens; token += kCachedTokens) {
      const int64_t end = std::min<int64_t>(token + kCachedTokens, tokens);
      for (int64_t row = 0; row < rows; row += kTileRows) {
        const uint8_t* codes = weight.tile(first_row + row);
        for (int64_t t = token; t < end; t += kTokens) {
          with_count<kTokens>(end - t, [&](auto count) HFQ_LAMBDA {
            multiply_tile<count.value>(codes, weight.stride(), t, row, tile);
          });
        }
      }
    }
  }

 private:
  using Dot = IntegerDot<Int8Codec>;
  static constexpr int kTokens = kRegisters == 32 ? 6 : 3, kCachedTokens = 24;

  template <int Tokens>
  __attribute__((noinline)) void multiply_tile(const uint8_t* codes, int64_t stride, int64_t token,
                                               int64_t row, Tile<int32_t>& tile) const {
    const Dot::Input* x = &inputs_[token * stride_];
    const int64_t x_stride = stride_, chunks = length_ / Int8Codec::kChunkCodes;
    Words sums[Tokens][kTileRows] = {};
    for (int64_t chunk = 0; chunk < chunks; ++chunk, x += Int8Codec::kChunkCodes) {
      prefetch_ahead<Int8Codec::kChunkBytes>(codes, stride, chunk);
      unroll<kTileRows>([&](auto r) HFQ_LAMBDA {
        const Dot dot = Dot::at(codes + r * stride, chunk);
        const Dot::Input* inputs = reloaded(x);
        unroll<Tokens>(
            [&](auto t) HFQ_LAMBDA { sums[t][r] = dot.add_to(sums[t][r], inputs + t * x_stride); });
      });
    }
    unroll<Tokens>([&](auto t) HFQ_LAMBDA {
      store_four(&tile[token + t][row],
                 sum_lanes(sums[t][0], sums[t][1], sums[t][2], sums[t][3]) - excess_[token + t]);
    });
  }

  const int64_t length_, stride_;
  Buffer<Dot::Input> inputs_;
  uint32_t excess_[kBatchTokens];
};

// A packed weight of symmetric int8 rows, under int8 activations.
class W8A8Kernel {
 public:
  W8A8Kernel(const Projection& projection, int64_t longest_batch)
      : p_(projection),
        layout_(*projection.weight.layout),
        weight_(p_.weight.codes, layout_.experts * layout_.rows, 4 * layout_.words,
                4 * layout_.words),
        matmul_(layout_.columns, longest_batch),
        row_(matmul_.length()) {}

  void prepare(const Batch& batch) {
    for (int64_t token = 0; token < batch.count; ++token) {
      p_.read_input(batch, token, row_.data(), matmul_.length());
      token_scales_[token] = quantize_row(row_.data(), matmul_.length());
      matmul_.set_input(token, row_.data());
    }
  }

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    alignas(64) Tile<int32_t> tile;
    const int64_t first = batch.expert * layout_.rows + first_row;
    matmul_.multiply(weight_, first, rows, batch.count, tile);
    for (int64_t token = 0; token < batch.count; ++token) {
      float results[kTaskRows];
      for (int64_t n = 0; n < rows; n += kLanes) {
        const Floats scale = read(p_.weight.scales, layout_.scale_type, first + n, rows - n);
        store(results + n, to_floats(load<Ints>(&tile[token][n])) * scale * token_scales_[token]);
      }
      p_.write_output(batch, token, first_row, rows, results);
    }
  }

 private:
  const Projection p_;
  const Layout layout_;
  SafeRows weight_;
  Int8Matmul matmul_;
  Buffer<float> row_;
  float token_scales_[kBatchTokens];
};

}  // namespace hfq

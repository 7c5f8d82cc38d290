// Exact int8 by int8 products: the core of quant_gmm, and of W8A8 layers.
#pragma once

#include "activations.h"
#include "integer_dots.h"
#include "projection.h"
#include "wide.h"

namespace hfq {

using MatmulDot = Int8Dot<Int8Codec>;
using MatmulInput = std::conditional_t<MatmulDot::kPerWord == 2, int16_t, int8_t>;
constexpr int kPartInputs = kLanes * MatmulDot::kPerWord;

// Puts a token's activations in the order of the dot's parts. The dot may see each weight shifted
// by kExcess, so this returns the amount to subtract from each of the token's sums.
template <class T>
uint32_t arrange_int8(const T* x, int64_t length, MatmulInput* to) {
  for (int64_t k = 0; k < length; k += Int8Codec::kChunkCodes) {
    for (int i = 0; i < kPartInputs; ++i) {
      for (int p = 0; p < MatmulDot::kParts; ++p)
        to[k + p * kPartInputs + i] = MatmulInput(int32_t(x[k + i * MatmulDot::kParts + p]));
    }
  }
  uint32_t sum = 0;
  for (int64_t k = 0; MatmulDot::kExcess && k < length; ++k) sum += int32_t(x[k]);
  return sum * MatmulDot::kExcess;
}

class Int8Matmul {
 public:
  Int8Matmul(int64_t columns, int64_t longest_batch)
      : length_(round_up(columns, Int8Codec::kChunkCodes)),
        stride_(length_ + 64),  // rows a power of two apart would fight over cache sets
        inputs_(longest_batch * stride_) {}

  // The length of a row of activations, with its padding of zeros.
  int64_t length() const { return length_; }

  // `row_of(token)` gives a token's activations, as whole numbers of any type.
  template <class F>
  void set_inputs(int64_t tokens, F&& row_of) {
    for (int64_t token = 0; token < tokens; ++token)
      excess_[token] = arrange_int8(row_of(token), length_, &inputs_[token * stride_]);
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
  static constexpr int kTokens = kRegisters == 32 ? 6 : 3, kCachedTokens = 24;

  template <int Tokens>
  __attribute__((noinline)) void multiply_tile(const uint8_t* codes, int64_t stride, int64_t token,
                                               int64_t row, Tile<int32_t>& tile) const {
    const MatmulInput* x = &inputs_[token * stride_];
    const int64_t x_stride = stride_, chunks = length_ / Int8Codec::kChunkCodes;
    Words sums[Tokens][kTileRows] = {};
    for (int64_t chunk = 0; chunk < chunks; ++chunk, x += Int8Codec::kChunkCodes) {
      prefetch_ahead<Int8Codec::kChunkBytes>(codes, stride, chunk);
      HFQ_UNROLLED(r, kTileRows) {
        const Int8Codec words = Int8Codec::at(codes + r * stride, chunk);
        const MatmulInput* inputs = reloaded(x);
        unroll<MatmulDot::kParts>([&](auto part) HFQ_LAMBDA {
          const Words weights = MatmulDot::part<part.value>(words);
          HFQ_UNROLLED(t, Tokens) {
            sums[t][r] = MatmulDot::add(sums[t][r], weights,
                                        load<Words>(inputs + t * x_stride + part * kPartInputs));
          }
        });
      }
    }
    HFQ_UNROLLED(t, Tokens) {
      store_four(&tile[token + t][row],
                 sum_lanes(sums[t][0], sums[t][1], sums[t][2], sums[t][3]) - excess_[token + t]);
    }
  }

  const int64_t length_, stride_;
  Buffer<MatmulInput> inputs_;
  uint32_t excess_[kBatchTokens];
};

// Int8Matmul's counterpart for many tokens, in builds with 16 lanes and VNNI; see wide.h.
class WideInt8Matmul {
 public:
  static constexpr int kLeastTokens = 24;

  WideInt8Matmul(int64_t columns, int64_t longest_batch)
      : length_(round_up(columns, Int8Codec::kChunkCodes)), inputs_(length_ / 4, longest_batch) {}

  int64_t length() const { return length_; }

  template <class F>
  void set_inputs(int64_t tokens, F&& row_of) {
    inputs_.set(tokens, [&](int64_t token, uint32_t* to) {
      excess_[token] = arrange_int8(row_of(token), length_, reinterpret_cast<MatmulInput*>(to));
    });
  }

  void multiply(SafeRows& weight, int64_t first_row, int64_t rows, int64_t tokens,
                Tile<int32_t>& tile) const {
    multiply_wide<Words>(
        PackedRows{weight.data(), weight.stride(), 32}.from(first_row, 0), tokens, rows,
        length_ / 4, tile,
        [&](int64_t row, int64_t first, int64_t end, PanelRow* to) {
          const int64_t stride = weight.stride();
          const uint8_t* codes = weight.tile(first_row + row);
          for (int r = 0; r < kTileRows; ++r, codes += stride) {
            for (int64_t chunk = first / kLanes; chunk < end / kLanes; ++chunk) {
              store(to[r] + chunk * kLanes - first,
                    MatmulDot::part<0>(Int8Codec::at(codes, chunk)));
            }
          }
        },
        [&](const Panel& panel, WideRow<Words>* out) {
          add_panel<ByteOperands>(panel, inputs_, tokens, out);
        });
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t n = 0; n < rows; n += kLanes)
        store(&tile[token][n], load<Words>(&tile[token][n]) - excess_[token]);
    }
  }

 private:
  const int64_t length_;
  WideInputs inputs_;
  uint32_t excess_[kBatchTokens];
};

}  // namespace hfq

// Products of int8 activations with symmetric int8 rows, summed exactly.
#pragma once

#include "int8_matmul.h"

namespace hfq {

template <class Matmul>
class W8A8Kernel {
 public:
  static constexpr int kLeastTokens = WideInt8Matmul::kLeastTokens;

  W8A8Kernel(const Projection& projection, int64_t longest_batch)
      : p_(projection),
        layout_(*projection.weight.layout),
        weight_(p_.weight.codes, layout_.experts * layout_.rows, 4 * layout_.words,
                4 * layout_.words),
        matmul_(layout_.columns, longest_batch),
        row_(matmul_.length()) {}

  void prepare(const Batch& batch) {
    matmul_.set_inputs(batch.count, [&](int64_t token) {
      p_.read_input(batch, token, row_.data(), matmul_.length());
      token_scales_[token] = quantize_row(row_.data(), matmul_.length());
      return row_.data();
    });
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
  Matmul matmul_;
  Buffer<float> row_;
  float token_scales_[kBatchTokens];
};

}  // namespace hfq

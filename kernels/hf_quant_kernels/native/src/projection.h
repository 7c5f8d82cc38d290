// One grouped product with a packed weight: where its activations come from and its results go.
#pragma once

#include "gates.h"
#include "rows.h"

namespace hfq {

struct Projection {
  Weight weight;
  Type model_type;  // the dtype that the model computes in
  const void* x;
  Type x_type;
  Gate gate;  // if any, a row of x is twice as long: its first half gates its second
  const void* bias;
  Type bias_type;
  void* out;
  Type out_type;
  const int64_t* order;  // maps a position in the batches to a row of `out`; null if they are equal
  int64_t repeat;        // how many rows of `out` each row of `x` gives
  int64_t out_stride = weight.layout->rows;  // longer where other products fill the rest of a row

  int64_t assignment(const Batch& batch, int64_t token) const {
    return order ? order[batch.first + token] : batch.first + token;
  }

  // Writes a token's activations times the column scale to `to`, then zeros up to `length`.
  void read_input(const Batch& batch, int64_t token, float* to, int64_t length,
                  bool with_column_scale = true) const {
    const int64_t columns = weight.layout->columns;
    const int64_t start = assignment(batch, token) / repeat * columns * (gate ? 2 : 1);
    int64_t k = 0;
    for (; k < columns; k += kLanes) {
      Floats values = read(x, x_type, start + k, columns - k);
      if (gate)
        values = apply_gate(gate, values) * read(x, x_type, start + columns + k, columns - k);
      if (weight.column_scale && with_column_scale) {
        values *= read(weight.column_scale, kFloat16, batch.expert * columns + k, columns - k);
      }
      store(to + k, values);
    }
    std::fill(to + k, to + length, 0.f);
  }

  // Stores a token's results for `count` rows from `first_row`, times `scale` and plus the bias.
  HFQ_INLINE void write_output(const Batch& batch, int64_t token, int64_t first_row, int64_t count,
                               const float* results, float scale = 1) const {
    const int64_t rows = weight.layout->rows,
                  start = assignment(batch, token) * out_stride + first_row;
    for (int64_t n = 0; n < count; n += kLanes) {
      Floats values = load<Floats>(results + n) * scale;
      if (bias) values += read(bias, bias_type, batch.expert * rows + first_row + n, count - n);
      write(out, out_type, start + n, count - n, values);
    }
  }
};

template <class V, class T>
HFQ_INLINE void store_four(T* to, V sums) {
  std::memcpy(to, &sums, 4 * sizeof(T));
}

}  // namespace hfq

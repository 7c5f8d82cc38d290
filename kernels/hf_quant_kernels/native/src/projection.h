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
                  bool with_column_scale = true) const;

  // Stores a token's results for `count` rows from `first_row`, times `scale` and plus the bias.
  void write_output(const Batch& batch, int64_t token, int64_t first_row, int64_t count,
                    const float* results, float scale = 1) const;

  // Fetches the memory that `write_output` will write. An expert's tokens lie all over `out`, in
  // pieces too short for the processor to foresee.
  void fetch_output(const Batch& batch, int64_t token, int64_t first_row, int64_t count) const {
    const int64_t size = size_of(out_type),
                  start = assignment(batch, token) * out_stride + first_row;
    for (int64_t byte = 0; byte < count * size; byte += 64)
      prefetch_for_writing(out, start * size + byte);
  }
};

template <class V, class T>
HFQ_INLINE void store_four(T* to, V sums) {
  std::memcpy(to, &sums, 4 * sizeof(T));
}

}  // namespace hfq

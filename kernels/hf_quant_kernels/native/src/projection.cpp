// A product's input and output. These run once for each token and task, which shows with small
// matrices, so each loop knows its type and keeps what it needs in local variables.
#include "projection.h"

namespace hfq {

void Projection::read_input(const Batch& batch, int64_t token, float* to, int64_t length,
                            bool with_column_scale) const {
  const int64_t columns = weight.layout->columns, row = assignment(batch, token) / repeat;
  with_float_type(x_type, [&](auto type) HFQ_LAMBDA {
    const Gate own_gate = gate;
    const int64_t row_bytes = columns * (gate ? 2 : 1) * size_of(type);
    const char* from = static_cast<const char*>(x) + row * row_bytes;
    if (order && token + 1 < batch.count) {  // the processor cannot foresee an expert's next token
      const int64_t next = assignment(batch, token + 1) / repeat * row_bytes;
      for (int64_t byte = 0; byte < row_bytes; byte += 64) prefetch(x, next + byte);
    }
    if (own_gate) {
      for (int64_t k = 0; k < columns; k += kLanes) {
        store(to + k, apply_gate(own_gate, read(from, type, k, columns - k)) *
                          read(from, type, columns + k, columns - k));
      }
    } else {
      for (int64_t k = 0; k < columns; k += kLanes) store(to + k, read(from, type, k, columns - k));
    }
  });
  if (weight.column_scale && with_column_scale) {
    const uint8_t* scales = weight.column_scale + batch.expert * columns * size_of(kFloat16);
    for (int64_t k = 0; k < columns; k += kLanes)
      store(to + k, load<Floats>(to + k) * read(scales, kFloat16, k, columns - k));
  }
  std::fill(to + round_up(columns, kLanes), to + length, 0.f);
}

void Projection::write_output(const Batch& batch, int64_t token, int64_t first_row, int64_t count,
                              const float* results, float scale) const {
  const int64_t start = assignment(batch, token) * out_stride + first_row;
  const int64_t first_bias = batch.expert * weight.layout->rows + first_row;
  const void* own_bias = bias;
  with_float_type(out_type, [&](auto type) HFQ_LAMBDA {
    void* to = static_cast<char*>(out) + start * size_of(type);
    for (int64_t n = 0; n < count; n += kLanes) {
      Floats values = load<Floats>(results + n) * scale;
      if (own_bias) values += read(own_bias, bias_type, first_bias + n, count - n);
      write(to, type, n, count - n, values);
    }
  });
}

}  // namespace hfq

// Products with a weight that is not packed: an output head, a router, or a layer left float.
// The weight is widened in registers as it is read, and sums are float32.
#include "project.h"

namespace hfq {
namespace {

template <Type Stored>
class UnpackedKernel {
 public:
  UnpackedKernel(const Projection& projection, int64_t longest_batch)
      : p_(projection),
        layout_(*projection.weight.layout),
        length_(round_up(layout_.columns, kLanes)),
        inputs_(longest_batch * length_) {}

  void prepare(const Batch& batch) {
    for (int64_t token = 0; token < batch.count; ++token)
      p_.read_input(batch, token, &inputs_[token * length_], length_);
  }

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    alignas(64) float tile[kTokens][kTaskRows] = {};
    const int64_t start = batch.expert * layout_.rows + first_row;
    for (int64_t token = 0; token < batch.count; token += kTokens) {
      with_count<kTokens>(batch.count - token, [&](auto count) {
        for (int64_t row = 0; row < rows; row += kTileRows)
          multiply_tile<count.value>(token, start + row, rows - row, &tile[0][row]);
        for (int t = 0; t < count; ++t) p_.write_output(batch, token + t, first_row, rows, tile[t]);
      });
    }
  }

 private:
  // The sums of this many tokens with kTileRows rows, and their operands, just fill the registers.
  static constexpr int kTokens = kRegisters == 32 ? 6 : 3;

  template <int Tokens>
  void multiply_tile(int64_t token, int64_t first_row, int64_t rows_left, float* out) const {
    const int64_t columns = layout_.columns, stride = columns * size_of(Stored), length = length_;
    const float* x = &inputs_[token * length];
    // Past the last row the tile repeats it, so that no read leaves the tensor.
    const uint8_t* rows[kTileRows];
    for (int64_t r = 0; r < kTileRows; ++r)
      rows[r] = p_.weight.codes + (first_row + std::min(r, rows_left - 1)) * stride;
    Floats sums[Tokens][kTileRows] = {};
    auto add = [&](int64_t k, int64_t count) HFQ_LAMBDA {
      Floats inputs[Tokens];
      HFQ_UNROLLED(t, Tokens) inputs[t] = in_register(load<Floats>(x + t * length + k));
      HFQ_UNROLLED(r, kTileRows) {
        const Floats weights = in_register(read(rows[r], Stored, k, count));
        HFQ_UNROLLED(t, Tokens) sums[t][r] += weights * inputs[t];
      }
    };
    int64_t k = 0;
    for (; k + kLanes <= columns; k += kLanes) {
      prefetch_ahead<kLanes * size_of(Stored)>(rows[0], stride, k / kLanes);
      add(k, kLanes);
    }
    if (k < columns) add(k, columns - k);
    HFQ_UNROLLED(t, Tokens)
      store_four(out + t * kTaskRows, sum_lanes(sums[t][0], sums[t][1], sums[t][2], sums[t][3]));
  }

  const Projection p_;
  const Layout layout_;
  const int64_t length_;
  Buffer<float> inputs_;
};

}  // namespace

void add_unpacked_projection(Tasks& tasks, const Projection& p, std::vector<Batch> batches) {
  const Layout& layout = *p.weight.layout;
  with_float_type(layout.float_type, [&](auto type) {
    add_kernel<UnpackedKernel<type.value>>(tasks, p, std::move(batches), layout.rows);
  });
}

}  // namespace hfq

// Rows of a packed weight as floats: for panels, embedding lookup and dequantization.
#include "activations.h"
#include "decoder.h"

namespace hfq {
namespace {

template <class C>
void decode_floats(const RowReader& reader, int row, int64_t first, int64_t end, float* to,
                   int64_t stride) {
  decode_chunks<C>(reader, row, first, end, [&](int64_t, const Floats* values) HFQ_LAMBDA {
    HFQ_UNROLLED(j, C::kSteps) store(to + j * stride, values[j]);
    to += C::kSteps * stride;
  });
}

// Calls f(vectors) for each chunk of `x`, and stores what it leaves in them.
template <class F>
HFQ_INLINE void change_chunks(float* x, int64_t length, int steps, F&& f) {
  with_steps(steps, [&](auto count) HFQ_LAMBDA {
    for (float* chunk = x; chunk < x + length; chunk += count * kLanes) {
      Floats vectors[count.value];
      HFQ_UNROLLED(j, count.value) vectors[j] = load<Floats>(chunk + j * kLanes);
      f(vectors);
      HFQ_UNROLLED(j, count.value) store(chunk + j * kLanes, vectors[j]);
    }
  });
}

class RowWriter {
 public:
  RowWriter(const Weight& weight, const Decoder& decoder)
      : weight_(weight),
        decoder_(decoder),
        reader_(weight, decoder.chunk_codes()),
        row_(reader_.spans.chunks * decoder.chunk_codes()) {}

  void write_row(int64_t row, void* out, Type out_type, int64_t out_row) {
    const int64_t columns = weight_.layout->columns, expert = row / weight_.layout->rows;
    const uint8_t* column_scale = weight_.column_scale;
    float* decoded = row_.data();
    reader_.seek(row, 1);
    decoder_.decode(reader_, 0, 0, reader_.spans.chunks, decoded, kLanes);
    change_chunks(decoded, columns, decoder_.steps,
                  [](auto& vectors) HFQ_LAMBDA { interleave(vectors); });
    with_float_type(out_type, [&](auto type) {
      constexpr float largest = largest_of(type.value);
      for (int64_t k = 0; k < columns; k += kLanes) {
        Floats values = load<Floats>(decoded + k);
        if (column_scale) values *= read(column_scale, kFloat16, expert * columns + k, columns - k);
        write(out, type, out_row * columns + k, columns - k, clamp(values, -largest, largest));
      }
    });
  }

 private:
  const Weight weight_;
  const Decoder decoder_;
  RowReader reader_;
  Buffer<float> row_;
};

}  // namespace

Decoder::Decoder(const Layout& layout) {
  with_codec(layout, [&](auto codec) {
    using C = decltype(codec);
    bits = C::kBits, steps = C::kSteps, decode = decode_floats<C>;
  });
}

void to_step_order(float* x, int64_t length, int steps) {
  change_chunks(x, length, steps, [](auto& vectors) HFQ_LAMBDA { deinterleave(vectors); });
}

}  // namespace hfq

using namespace hfq;

Status hfq_decode(const Weight* weight, const int64_t* ids, int64_t count, void* out, Type type,
                  int32_t threads) {
  return guarded([&] {
    const Layout& layout = *weight->layout;
    const Decoder decoder(layout);
    if (!weight->codes || !weight->scales || !out || !decoder.decode) return false;
    std::atomic<bool> in_range{true};
    run_tasks(count, count < 16 ? 1 : threads, [&] {
      return [&, writer = RowWriter(*weight, decoder)](int64_t i) mutable {
        const int64_t row = ids ? ids[i] : i;
        if (row < 0 || row >= layout.experts * layout.rows)
          in_range = false;
        else
          writer.write_row(row, out, type, i);
      };
    });
    return in_range.load();
  });
}
